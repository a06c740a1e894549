"""Servers and the Hub that fail for a while or for good, are slow, or want a login. All are mocks on loopback."""

import base64
import gzip
import io
import json
import random
import shutil
import signal
import socket
import time
import zipfile
from email.utils import formatdate

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from infer.engine.core import backoff
from infer.jobs.core import monitor, network, watchdog
from infer.jobs.formats import remote, streams, web
from support.fakes import FAKE_MACHINERY
from support.hub import serving_models
from support.web import HANG_UP, at_first, serving

NAME = "org/tiny"
SECRET = "s3cr3t"


def lines(*prompts):
    return "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts).encode()


def parquet(*prompts):
    pq.write_table(pa.table({"prompt": prompts}), sink := io.BytesIO(), row_group_size=1, compression="none")
    return sink.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return sink.getvalue()


def run(job, *arguments, **options):
    """Gives all that it printed."""
    command = "run", *arguments, "--model", job.model, "-o", job.output.name, "--max-tokens", 2
    done = job.infer_inline(*command, machinery=FAKE_MACHINERY, **options)
    return done.stdout + done.stderr


def resume(job, *arguments, **options):
    return job.infer_inline("resume", job.output.name, *arguments, machinery=FAKE_MACHINERY, **options).stderr


def prompts_of(job):
    return [record["input"]["prompt"] for record in job.records()]


@pytest.fixture
def server():
    with serving({"in.jsonl": lines("a", "b")}) as server:
        server.input = f"{server.url}/in.jsonl"
        yield server


@pytest.fixture
def hub(tmp_path_factory, monkeypatch, job):
    with serving_models(tmp_path_factory.mktemp("hub"), monkeypatch) as hub:
        hub.publish(NAME, job.model)
        job.model = NAME
        job.write([{"prompt": "a"}])
        yield hub


@pytest.fixture
def pauses(monkeypatch):
    """The back-off's pauses. They pass at once, on a clock of its own."""
    taken, wait = [], network.wait

    class Clock:
        def monotonic(self):
            return 1 + sum(taken)

    def noting(seconds, why):
        taken.append(seconds)
        wait(0, why)

    monkeypatch.setattr(backoff, "time", Clock())
    monkeypatch.setattr(network, "wait", noting)
    return taken


@pytest.mark.parametrize("fault", [500, 408, HANG_UP])
def test_a_failing_server_never_makes_a_job_with_new_rows_finished(job, server, pauses, fault):
    run(job, server.input)
    server.files["in.jsonl"] += lines("c")
    server.fault = lambda method, path: fault
    for again in (lambda **ending: run(job, server.input, **ending), lambda **ending: resume(job, **ending)):
        pauses.clear()
        assert "Try again later" in again(expect=75)
        assert 30 <= sum(pauses) <= 40
        assert pauses[0] < pauses[1] < pauses[2] < pauses[3]
    assert "Try again later" in run(job, server.input, "--quiet", expect=75)
    server.fault = at_first()
    run(job, server.input)
    assert prompts_of(job) == list("abc")


def test_a_server_that_is_down_stops_the_job(job, pauses):
    with serving({"in.jsonl": lines("a")}) as server:
        run(job, url := f"{server.url}/in.jsonl")
    assert f"{url} cannot be reached (the connection was refused)" in run(job, url, expect=75)


def test_a_server_that_falls_silent_is_asked_again(job, server, pauses, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT", 0.1)
    delays = at_first(0.5)
    server.fault = lambda method, path: time.sleep(delays() or 0)
    assert "it timed out" in run(job, server.input)
    assert prompts_of(job) == list("ab")


@pytest.mark.parametrize("status", [404, 410])
def test_a_finished_input_may_be_definitely_gone(job, server, pauses, status):
    run(job, server.input)
    server.fault = lambda method, path: status
    assert "already finished" in run(job, server.input)
    assert f"Check the URL (HTTP {status})" in run(job, f"{server.url}/other.jsonl", expect=2)
    assert not pauses


def test_a_login_that_has_expired_is_refused_until_the_url_is_renewed(job, server, pauses):
    run(job, f"{server.input}?signature=old")
    server.files["in.jsonl"] += lines("c")
    server.fault = lambda method, path: 403
    assert "HTTP 403. Check the URL and your login" in run(job, f"{server.input}?signature=old", expect=2)
    assert "HTTP 403" in resume(job, expect=2)
    server.fault = lambda method, path: method == "HEAD" and 403  # as a URL that was signed for GET does
    run(job, f"{server.input}?signature=new")
    assert (prompts_of(job), pauses) == (list("abc"), [])


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_heeded_and_said(job, server, pauses, form):
    value = {"seconds": "50", "date": formatdate(time.time() + 55, usegmt=True)}[form]
    server.fault = at_first((503, {"Retry-After": value}))
    assert f"{server.input} answered 503, and asks for a wait of" in run(job, server.input)
    assert prompts_of(job) == list("ab")
    assert len(pauses) == 1
    assert 20 < pauses[0] <= 56


@pytest.mark.parametrize(
    ("seconds", "said"), [("3600", "3,600 s"), ("9" * 400, "more than a day")], ids=["hour", "inf"]
)
def test_a_long_retry_after_stops_the_job_at_once(job, server, pauses, seconds, said):
    server.fault = at_first((429, {"Retry-After": seconds}))
    assert f"asks for a wait of {said}." in run(job, server.input, expect=75)
    assert (len(server.requests), pauses) == (1, [])


@pytest.mark.parametrize("chain", ["", "zip://a.jsonl::"])
def test_a_loop_of_redirects_is_named(job, server, chain):
    server.fault = lambda method, path: (302, {"Location": "/in.jsonl"})
    assert f"{server.input}: it redirects again and again" in run(job, chain + server.input, expect=2)


def test_urls_that_differ_only_in_their_query_are_numbered_for_good(job, server):
    server.files["in.txt"] = b"key,a\n"
    first, second, third = (f"{server.url}/in.txt?page={page}&key={SECRET}" for page in "123")
    run(job, first, second)
    run(job, f"{first}-renewed", f"{second}-renewed")
    said = run(job, third, f"{second}-renewed", f"{first}-renewed")
    names = [record["source"]["file"] for record in job.records()]
    assert names == [f"{server.url}/in.txt{number}" for number in ("", "#2", "#3")]
    assert "is read as" not in said  # its extension still counts


def noise(rows):
    rng = random.Random(0)
    return [rng.randbytes(60).hex() for _ in range(rows)]


FILES = {
    "in.jsonl.gz": gzip.compress(lines(*noise(3)), mtime=0),
    "in.parquet": parquet(*noise(3)),
    "in.zip": zipped("in.jsonl", lines(*noise(3))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_an_outage_at_any_request_is_waited_out_or_stops_the_job(job, server, pauses, monkeypatch, name):
    """It is never taken for damage or for the file's end, whether it meets detecting, counting or generating."""
    monkeypatch.setattr(remote, "BLOCK_BYTES", len(FILES[name]) // 2)
    monkeypatch.setattr(streams, "BUFFER", 64)
    server.files[name] = FILES[name]
    url = f"{'zip://in.jsonl::' * name.endswith('zip')}{server.url}/{name}"
    run(job, url)
    count = len(server.requests)
    for healthy in range(count):
        for lasts, code in ((3, 0), (1000, 75)):
            shutil.rmtree(job.checkpoint, ignore_errors=True)
            job.output.unlink(missing_ok=True)
            server.fault = at_first(*[None] * healthy, *[503] * lasts)
            run(job, url, expect=code)
            assert code or prompts_of(job) == noise(3)
    server.fault = at_first()
    run(job, url)
    assert prompts_of(job) == noise(3)


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl.gz"])
def test_an_outage_deep_in_a_file_is_no_damage(job, server, pauses, monkeypatch, name):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(streams, "BUFFER", 64)
    prompts = ["".join(noise(1500))] * 3
    server.files[name] = parquet(*prompts) if name == "in.parquet" else gzip.compress(lines(*prompts), 1)
    server.fails = lambda start: start == 2**17
    assert "answered 503" in run(job, f"{server.url}/{name}", expect=75)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_body_that_is_cut_short_is_fetched_again(job, server, pauses, ranges):
    cuts, server.ranges = at_first(len(lines("a")), 1), ranges
    server.pieces = lambda body: [body[: cuts()]]
    run(job, server.input)
    assert prompts_of(job) == list("ab")


def test_a_signal_ends_a_wait(job, server):
    def busy(method, path):
        signal.raise_signal(signal.SIGTERM)
        return 503, {"Retry-After": "100"}

    server.fault = busy
    assert "received SIGTERM" in run(job, server.input, expect=75)


@pytest.fixture
def short_stalls(monkeypatch):
    """Counting, and no other phase, stalls after this many seconds."""
    enter = monitor.Monitor.enter

    def entering(self, phase, unit=""):
        enter(self, phase, unit)
        monkeypatch.setattr(watchdog, "_LEAST_TIMEOUT_BETWEEN_STEPS", 0 if phase == "counting rows" else 120)

    monkeypatch.setattr(monitor.Monitor, "enter", entering)
    return 2


def dripping(seconds):
    def pieces(body):
        for start in range(len(body)):
            time.sleep(seconds / len(body))
            yield body[start : start + 1]

    return pieces


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["slow download", "slow range", "busy"])
def test_a_slow_or_busy_server_is_no_stall(job, server, short_stalls, trouble):
    server.ranges = trouble != "slow download"
    if trouble == "busy":
        faults = at_first((503, {"Retry-After": short_stalls + 1}))
        server.fault = lambda method, path: method == "GET" and faults()
    else:
        paces = at_first(short_stalls + 1)
        server.pieces = lambda body: dripping(paces() or 0)(body)
    assert "stalled" not in run(job, server.input, "--stall-timeout", short_stalls)
    assert prompts_of(job) == list("ab")


def test_a_download_shows_its_bytes(job, server):
    def pieces(body):
        yield body[:10]
        seen.append(job.wait_for_status(lambda status: status.phase_done == 10))
        server.pieces = lambda body: [body]
        yield body[10:]

    run(job, server.input)
    server.files["in.jsonl"] += lines("c")
    seen, server.ranges, server.pieces = [], False, pieces
    run(job, server.input)
    assert [(each.phase, each.phase_total, each.phase_unit) for each in seen] == [
        (f"downloading {server.input}", len(lines("a", "b", "c")), "bytes")
    ]


@pytest.mark.parametrize("login", [SECRET, f"me:{SECRET}@{SECRET}"])
def test_a_login_reaches_the_server_and_only_the_manifest(job, server, pauses, login):
    job.write([{"prompt": "local"}])
    server.files["in.jsonl"] += b"{bad\n"
    server.files["in.zip"] = zipped("z.jsonl", lines("z"))
    top = server.url.replace("//", f"//{login}@")
    inputs = f"{top}/in.jsonl?key={SECRET}#{SECRET}", f"zip://*.jsonl::{top}/in.zip", job.input.name
    server.fault = at_first(503, HANG_UP, HANG_UP)
    said = run(job, *inputs, "--max-errors", 1)
    assert [record["source"]["file"] for record in job.records()][2:] == [
        server.input,
        f"zip://z.jsonl::{server.url}/in.zip",
        "in.jsonl",
    ]
    assert server.logins == {f"Basic {base64.b64encode((login + ':' * (':' not in login)).encode()).decode()}"}
    for path, fault, code in (("/in.jsonl", 401, 2), ("/in.zip", 500, 75), ("/in.zip", 403, 2)):
        server.fault = lambda method, asked, path=path, fault=fault: asked == path and fault
        said += run(job, *inputs, expect=code)
    assert SECRET not in said + json.dumps(job.status())
    holders = [path for path, content in job.files().items() if SECRET.encode() in content]
    assert [path for path in holders if "manifest" not in path.name and path.parent.name != "revisions"] == []


def test_a_password_that_breaks_its_url_is_not_shown_and_the_advice_works(job, server):
    said = run(job, server.input.replace("//", f"//me:{SECRET}/{SECRET}@"), expect=2)
    assert SECRET not in said
    assert "write / as %2F" in said
    run(job, server.input.replace("//", f"//me:{SECRET}%2F{SECRET}@"))
    assert server.logins == {f"Basic {base64.b64encode(f'me:{SECRET}/{SECRET}'.encode()).decode()}"}


def test_a_token_whose_start_is_taken_for_the_host_is_not_shown(job, pauses, monkeypatch):
    def unknown_host(*request):
        raise socket.gaierror

    monkeypatch.setattr(web, "_Response", unknown_host)
    said = run(job, f"http://{SECRET}/{SECRET}@127.0.0.1:1/in.jsonl", expect=75)
    assert (SECRET in said, "write / as %2F" in said) == (False, True)


def test_a_download_with_no_room_names_a_remedy_that_works(job, server, monkeypatch):
    server.ranges = False
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
        assert "No space left on device. Set TMPDIR" in run(job, server.input, expect=2)
    run(job, server.input)
    assert prompts_of(job) == list("ab")


def test_a_data_set_on_the_hub_outlasts_a_fault_and_never_looks_empty(job, server, pauses, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    faults = at_first((429, {"Retry-After": 20}))
    server.fault = lambda method, path: "/resolve/" in path and faults()
    run(job, pattern := "hf://datasets/org/rows/*.jsonl")
    assert (prompts_of(job), pauses) == (list("ab"), [20])
    server.files["more.jsonl"] = lines("c")
    server.fault = lambda method, path: "/tree/" in path and 500
    run(job, pattern, expect=75)


@pytest.mark.parametrize("request_", ["/revision/", "/tree/", "config.json", "model.safetensors"])
def test_one_429_from_the_hub_is_waited_out(job, hub, pauses, request_):
    faults = at_first((429, {"RateLimit": '"api";r=0;t=55'}))
    hub.status_for = lambda path: request_ in path and faults()
    assert f"{hub.url} answered 429" in run(job, job.input.name)
    assert (prompts_of(job), pauses) == (["a"], [55])


@pytest.mark.parametrize("request_", ["/revision/", "model.safetensors"])
def test_a_hub_that_stays_down_stops_the_job_until_it_is_back(job, hub, pauses, request_):
    hub.status_for = lambda path: request_ in path and 502
    assert "answered 502. Try again later" in run(job, job.input.name, expect=75)
    hub.status_for = at_first()
    run(job, job.input.name)
    assert prompts_of(job) == ["a"]


def test_nothing_is_waited_for_that_is_cached_mistyped_or_offline(job, hub, pauses, monkeypatch):
    job.infer_inline("fetch", "org/tinny", expect=2)
    job.infer_inline("fetch", NAME)
    hub.reachable = False
    run(job, job.input.name)
    assert "did not confirm" in job.infer_inline("fetch", NAME).stderr
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    job.infer_inline("fetch", "org/other", expect=2)
    assert not pauses
