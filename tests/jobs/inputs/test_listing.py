"""Folders, patterns and URLs."""

import gzip
import io
import json
import random
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.engine.core import backoff
from infer.engine.core.errors import Refusal
from infer.jobs import invocations
from infer.jobs.formats import remote
from support.web import serving


def lines(*prompts):
    return "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts).encode()


def put(job, files):
    for name, content in files.items():
        (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / name).write_bytes(content)


def sources(records):
    return [(*record["source"].values(), record["input"]["prompt"]) for record in records]


def test_a_folder_gives_its_data_files_in_natural_order_and_later_its_new_ones(job, prompts):
    put(job, {"d/part-10.jsonl": lines("c"), "d/part-2.CSV": b"prompt\na\nb\n", "d/sub/x.txt.gz": gzip.compress(b"d")})
    put(
        job,
        dict.fromkeys(
            ["d/README.txt", "d/a.png", "d/_SUCCESS", "d/~$part-2.CSV", "d/.hidden.jsonl", "d/.git/x.json"], b"no"
        ),
    )
    first = [
        ("d/part-2.CSV", 0, "a"),
        ("d/part-2.CSV", 1, "b"),
        ("d/part-10.jsonl", 0, "c"),
        ("d/sub/x.txt.gz", 0, "d"),
    ]
    assert sources(job.fake_run("d", output="d/out.jsonl")) == first
    assert "not taken for input: d/README.txt, d/a.png\n" in job.said()
    assert "d has files of several kinds, and all are input: d/part-2.CSV, d/part-10.jsonl, d/sub/x.txt" in job.said()
    put(job, {"d/part-1.jsonl": lines("e")})
    (job.folder / "d/part-10.jsonl").unlink()
    assert sources(job.fake_run("d/", output="d/out.jsonl")) == [*first, ("d/part-1.jsonl", 0, "e")]
    assert len(prompts) == 5
    assert len(job.fake_run("d", output="other.jsonl")) == 4
    assert "d/out.jsonl" in job.said()


def test_a_pattern_names_its_source_even_for_one_file_and_never_matches_the_jobs_own_files(job):
    put(job, {"a.jsonl": lines("a")})
    assert sources(job.fake_run("**/*.json*")) == [("a.jsonl", 0, "a")]
    (job.folder / "a.jsonl").unlink()
    job.fake_run("**/*.json*")
    assert "already finished" in job.said()
    put(job, {"new/b.jsonl": lines("b")})
    assert sources(job.fake_run("**/*.json*"))[1:] == [("new/b.jsonl", 0, "b")]


def test_files_that_move_are_known_by_their_rows(job, prompts):
    put(job, {"d/a.jsonl": lines("a", "b"), "d/b.jsonl": lines("a", "c", "d"), "d/c.csv": b"prompt\ne\n"})
    job.fake_run("d")
    shutil.rmtree(job.folder / "d")
    put(job, {"e/1.csv": b"prompt\ne\nf\n", "e/2.jsonl": lines("a", "c", "d"), "e/3.jsonl": lines("a", "g")})
    assert [record["input"]["prompt"] for record in job.fake_run("e")] == list("abacdefag")
    assert len(prompts) == 9
    assert "e/1.csv begins with the rows of d/c.csv" in job.said()


@pytest.mark.parametrize("new_folder", ["d", "moved"])
def test_files_that_a_limit_kept_a_job_from_may_be_removed_or_renamed(job, new_folder):
    put(job, {"d/a.jsonl": lines("a", "b"), "d/b.jsonl": lines("c"), "d/notes.txt": b"stray"})
    job.fake_run("d", limit=1)
    (job.folder / "d/notes.txt").unlink()
    (job.folder / "d/b.jsonl").rename(job.folder / "d/c.jsonl")
    (job.folder / "d").rename(job.folder / new_folder)
    assert [record["input"]["prompt"] for record in job.fake_run(new_folder)] == list("abc")
    assert "d/notes.txt is gone" in job.said()
    put(job, {f"{new_folder}/notes.txt": b"back"})
    assert job.fake_run(new_folder)[3]["input"] == {"prompt": "back"}


def test_a_folder_that_is_suddenly_empty_does_not_finish_a_job(job):
    put(job, {"d/a.jsonl": lines("a"), "d/b.jsonl": lines("b")})
    job.fake_run("d", limit=1)
    shutil.rmtree(job.folder / "d")
    (job.folder / "d").mkdir()
    with pytest.raises(Refusal, match=r"b\.jsonl is gone"):
        job.fake_run("d")


def test_a_file_whose_name_looks_like_a_pattern_is_that_file(job):
    put(job, {"a[1].jsonl": lines("meant"), "a1.jsonl": lines("other")})
    for name in ("a[1].jsonl", (job.folder / "a[1].jsonl").as_uri()):
        (record,) = job.fake_run(name)
        assert (record["input"], "source" in record) == ({"prompt": "meant"}, False)


@pytest.mark.parametrize(("name", "message"), [("*.csv", r"no input file in \*.csv"), ("d", "passed over: d/a.png")])
def test_a_folder_or_pattern_with_nothing_in_it_is_refused(job, name, message):
    put(job, {"d/a.png": b""})
    with pytest.raises(Refusal, match=message):
        job.fake_run(name)


def test_only_one_local_file_has_a_default_output(tmp_path):
    assert str(invocations.for_run(["data/a.v2.CSV.gz"], "m", None, {}).output) == "data/a.v2.results.jsonl"
    for name in ("-", "*.jsonl", str(tmp_path), "memory://a.jsonl"):
        with pytest.raises(Refusal, match="say where the results go"):
            invocations.for_run([name], "m", None, {})
    with pytest.raises(Refusal, match="must be a local file"):
        invocations.for_run(["a.jsonl"], "m", "memory://out.jsonl", {})


def wide_parquet(rows):
    rng, sink = random.Random(0), io.BytesIO()
    columns = {name: [rng.randbytes(500).hex() for _ in range(rows)] for name in "abc"}
    table = pa.table(columns | {"prompt": list(map(str, range(rows)))})
    pq.write_table(table, sink, compression="none", use_dictionary=False, data_page_size=2**14, write_batch_size=16)
    return sink.getvalue()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_url_is_read_resumed_and_followed_as_it_grows(job, prompts, ranges):
    with serving({"a.jsonl": lines("a", "b"), "b.parquet": wide_parquet(2)}, ranges=ranges) as server:
        urls = [f"{server.url}/a.jsonl?signature=secret", f"{server.url}/b.parquet"]
        assert len(job.fake_run(*urls, limit=1)) == 1
        assert len(job.fake_run(*urls)) == 4
        job.fake_run(*urls)
        assert "already finished" in job.said()
        server.files["a.jsonl"] += lines("c")
        records = job.fake_run(urls[0].replace("secret", "renewed"), urls[1])
        assert [record["input"]["prompt"] for record in records] == ["a", "b", "0", "1", "c"]
        assert (records[0]["source"]["file"], len(prompts)) == (f"{server.url}/a.jsonl", 5)
        server.files["b.parquet"] = wide_parquet(1)
        with pytest.raises(Refusal, match="the input has changed"):
            job.fake_run(*urls)


def test_a_remote_parquet_file_is_fetched_about_once_for_each_reading(job, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 2**17)
    monkeypatch.setattr("infer.jobs.formats.streams.BUFFER", 2**17)
    with serving({"a.parquet": (content := wide_parquet(800))}) as server:
        assert len(job.fake_run(f"{server.url}/a.parquet", keep="none")) == 800
    assert max(end - start for start, end in server.requested) == 2**17
    assert 2 * len(content) <= sum(end - start for start, end in server.requested) < 3 * len(content)


def test_a_server_that_compresses_responses_is_asked_for_the_plain_file(job, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 100)
    prompts = list(map(str, range(30)))
    with serving({"a.jsonl": lines(*prompts)}, compresses=True) as server:
        assert [record["input"]["prompt"] for record in job.fake_run(f"{server.url}/a.jsonl")] == prompts


def test_a_range_that_fails_is_tried_again_and_a_dead_server_is_named(job, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 20)
    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0)
    with serving({"a.jsonl": lines("a", "b", "c")}) as server:
        server.fails = lambda start: start == 20
        with monkeypatch.context() as patch:
            patch.setattr(backoff, "PATIENCE", 0)
            job.fake_run(f"{server.url}/a.jsonl")
        assert job.ended.state == "stopped"
        assert job.ended.message.startswith(f"{server.url}/a.jsonl answered 503")
        server.fails = lambda start: start == 20 and server.requested.count((20, 40)) % 2
        assert len(job.fake_run(f"{server.url}/a.jsonl")) == 3
        with pytest.raises(Refusal, match=r"no input file http.*b\.jsonl.*HTTP 404"):
            job.fake_run(f"{server.url}/b.jsonl", output="other.jsonl")


def test_any_file_system_of_fsspecs_can_hold_a_folder_or_a_pattern(job):
    with zipfile.ZipFile(job.folder / "all.zip", "w") as archive:
        for name, content in {"d/a.jsonl": lines("a"), "d/b.csv": b"prompt\nb\n", "d/README.md": b"no"}.items():
            archive.writestr(name, content)
    for number, (inner, expected) in enumerate({"d": "ab", "d/*.csv": "b", "d/a.jsonl": "a"}.items()):
        records = job.fake_run(f"zip://{inner}::{job.folder}/all.zip", output=f"{number}.jsonl")
        assert [record["input"]["prompt"] for record in records] == list(expected)
    with pytest.raises(Refusal, match=r"cannot reach nosuch://a\.jsonl: .*not known"):
        job.fake_run("nosuch://a.jsonl")
