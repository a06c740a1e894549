"""A model that stays loaded. The fake engine's answer is a hash of the prompt, so a record of another call shows."""

import gc
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from infer.engine.engine import Engine
from infer.jobs import api
from infer.jobs.api import service, task
from infer.jobs.requests import model_tokenizer
from infer.jobs.runtime import launch
from infer.jobs.workers import serve
from support.command import PATIENCE, wait_for
from support.fake_runner import FakeRunner
from support.fakes import FAKE_MACHINERY, Crash
from support.models import TOKENIZER
from support.openai import chat

OPTIONS = {"max_tokens": 4, "ignore_eos": True, "seed": 1, "temperature": 1}
ROWS = [{"prompt": f"Row {n}", "max_tokens": 9 - n} for n in range(6)]
QUICK = {"prompt": "Quick", "max_tokens": 1}


@pytest.fixture
def seen(monkeypatch):
    """The fake engines that were started. `on_step` runs in theirs, and may wait or raise."""
    seen, forward = SimpleNamespace(engines=[], on_step=lambda: None), FakeRunner.forward

    def engine(*arguments):
        seen.engines.append(Engine(*arguments))
        return seen.engines[-1]

    monkeypatch.setattr(launch, "Machinery", lambda: FAKE_MACHINERY)
    monkeypatch.setattr(serve, "Engine", engine)
    monkeypatch.setattr(FakeRunner, "forward", lambda runner, batch: (seen.on_step(), forward(runner, batch)))
    return seen


@pytest.fixture
def llm(seen, tiny):
    with api.LLM(tiny) as llm:
        yield llm


def on_a_file(job, rows, **options):
    job.write(rows)
    return job.fake_run(output=f"{time.monotonic_ns()}.jsonl", **options)


def test_each_call_gives_a_jobs_records_in_order_and_loads_nothing(llm, seen, job, monkeypatch):
    template = job.put("other.jinja", "{% for m in messages %}{{ mark }}{{ m.content }}{% endfor %}")
    calls = [
        {},
        {"system": "Be brief.", "n": 2, "token_ids": True, "logprobs": 1, "keep": "prompt"},
        {"chat_template": template, "chat_template_kwargs": {"mark": "!"}, "seed": 2},
        {"chat_template": template, "chat_template_kwargs": {"mark": "?"}, "seed": 2},
        {"template": "Say {{ prompt }}", "raw": True, "n": 3, "vote": "text"},
        {"messages": [{"role": "user", "content": "Shot {{ prompt }}"}]},
        {},
    ]
    rows = [*ROWS, chat()]
    expected = [on_a_file(job, ROWS, **OPTIONS | options) for options in calls]
    del seen.engines[:]
    monkeypatch.setattr(model_tokenizer, "load_vocabulary", None)
    monkeypatch.setattr("infer.engine.weights.hub.locate", None)
    assert [llm.generate(ROWS, **OPTIONS | options) for options in calls] == expected
    monkeypatch.setattr(model_tokenizer, "ChatTemplate", None)
    assert [llm.generate(ROWS, **OPTIONS | options) for options in calls] == expected
    assert "response" in llm.generate(rows, **OPTIONS)[-1]
    assert not seen.engines


def test_the_first_call_with_a_schema_does_not_wait_for_the_grammars_vocabulary(llm, seen):
    assert "matchers" in vars(seen.engines[0]._structured)


def test_a_calls_chat_template_decides_which_tokens_end_an_answer(llm, job):
    closer = TOKENIZER.token_to_id("<|end|>")
    plain = {"chat_template": job.put("plain.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}")}
    options = {"max_tokens": 3, "ignore_eos": False, "token_ids": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.fake_runner.fake_token", lambda *_: closer)
        for own, tokens in (({}, 1), (plain, 3), ({}, 1)):
            (record,) = llm.generate(["a"], **options | own)
            assert record["completion_tokens"] == tokens
            assert [record] == on_a_file(job, [{"prompt": "a"}], **options | own)


def test_a_prefix_is_not_computed_again_in_the_next_call(llm, seen):
    first, *_ = llm.generate(["a"], system="Some long instructions. " * 9, **OPTIONS)
    counters = seen.engines[0].scheduler.counters
    before = counters.computed_prompt_tokens
    llm.generate(["b"], system="Some long instructions. " * 9, **OPTIONS)
    again = counters.computed_prompt_tokens - before
    assert 0 < again < 10 < first["prompt_tokens"] / 5


@pytest.mark.parametrize("workers", [1, 2])
def test_a_dropped_stream_is_withdrawn(seen, tiny, job, workers):
    expected = on_a_file(job, ROWS, **OPTIONS)
    seen.engines, seen.on_step = [], lambda: time.sleep(0.001)
    with api.LLM(tiny, workers=workers) as llm:
        stream = llm.stream(["", *({"prompt": f"Long {n}", "max_tokens": 2000} for n in range(60))], **OPTIONS)
        assert next(stream)["error"]
        wait_for(lambda: any(engine.scheduler.running for engine in seen.engines))
        del stream
        assert llm.generate(ROWS, **OPTIONS) == expected
        wait_for(lambda: not any(engine.busy for engine in seen.engines))
        assert sum(engine.scheduler.counters.drawn_tokens for engine in seen.engines) < 20_000  # of 120,000
    assert len(seen.engines) == workers


def test_a_suspended_stream_makes_way_and_can_be_read_on(llm, seen, job, monkeypatch):
    monkeypatch.setattr(task, "_FIRST_PATIENCE", 0)
    monkeypatch.setattr(serve, "REPORT_EVERY", 0)
    rows = [QUICK, *({"prompt": f"Row {n}", "max_tokens": 60, "n": 2, "logprobs": 1} for n in range(6))]
    expected, other = on_a_file(job, rows, **OPTIONS), on_a_file(job, ROWS, **OPTIONS)
    engine, abort, aborted = seen.engines[0], seen.engines[0].abort, threading.Event()
    engine.abort, seen.on_step = lambda ids: aborted.set() or abort(ids), lambda: aborted.wait(0.05)
    stream = llm.stream(rows, **OPTIONS)
    records = [next(stream)]
    assert llm.generate(ROWS, **OPTIONS) == other
    wait_for(lambda: not engine.busy)
    assert engine.scheduler.counters.drawn_tokens < 12 * 60
    assert sorted([*records, *stream], key=lambda record: record["index"]) == expected


def test_a_call_whose_twin_is_dropped_still_gets_its_answer(llm, seen):
    """The engine runs only the first of equal requests."""
    rows, options = [QUICK, {"prompt": "Twin", "max_tokens": 150}], OPTIONS | {"temperature": 0}
    expected = llm.generate(rows, **options)[1]
    seen.on_step = lambda: time.sleep(0.002)
    first, second = llm.stream(rows, **options), llm.stream(rows, **options)
    next(first), next(second), first.close()
    assert list(second) == [expected]


def test_ctrl_c_may_land_on_any_line(llm, seen, job):
    expected, rng, lines = on_a_file(job, ROWS, **OPTIONS), random.Random(0), itertools.count()
    del seen.engines[1:]

    def interrupted_at(line):
        counter = itertools.count()

        def trace(frame, event, _):
            if "/jobs/api/" in frame.f_code.co_filename and next(lines) and next(counter) == line:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            return llm.generate(ROWS, **OPTIONS) and None
        except KeyboardInterrupt as interrupt:
            return interrupt  # a notebook keeps it, with all its frames
        finally:
            sys.settrace(None)

    interrupted_at(-1)
    kept = [interrupted_at(line) for line in rng.sample(range(next(lines)), 40)]
    assert sum(map(bool, kept)) > 20
    assert llm.generate(ROWS, **OPTIONS) == expected
    assert len(seen.engines) == 1


def test_mistakes_of_one_call_leave_the_next_unharmed(llm, seen):
    def rows():
        yield "a"
        raise ConnectionError

    expected = llm.generate(ROWS, **OPTIONS)
    with pytest.raises(ConnectionError):
        llm.generate(rows())
    with pytest.raises(ConnectionError):
        list(llm.stream(rows(), **OPTIONS))
    with pytest.raises(api.Refusal, match="--system needs a chat template"):
        llm.generate(ROWS, raw=True, system="Hi")
    with pytest.raises(api.Refusal, match="Its columns are: question"):
        llm.generate([{"question": "a"}])
    assert (llm.generate([]), llm.generate(ROWS, **OPTIONS), len(seen.engines)) == ([], expected, 1)


def test_a_crashed_engine_is_replaced_and_after_a_failure_the_next_call_loads_again(llm, seen):
    expected, crashes = llm.generate(ROWS, **OPTIONS), iter([True])

    def crash():
        if next(crashes, False):
            raise Crash("out of the blue")

    seen.on_step = crash
    assert (llm.generate(ROWS, **OPTIONS), len(seen.engines)) == (expected, 2)
    crashes = itertools.repeat(True)
    with pytest.raises(api.Failure, match="the device is at fault"):
        llm.generate(ROWS, **OPTIONS)
    crashes = iter([])
    assert llm.generate(ROWS, **OPTIONS) == expected


def test_idleness_is_no_stall_but_a_hang_is(seen, tiny, monkeypatch):
    monkeypatch.setattr(service, "_IDLE_TICK", 0.01)
    monkeypatch.setattr("infer.jobs.inputs.python_rows.BATCH_ROWS", 1)
    clock, over = itertools.count(), threading.Event()
    with api.LLM(tiny, stall_timeout=20) as llm:
        stream = llm.stream(itertools.repeat("a", 5), **OPTIONS)
        next(stream)
        # Each look at the watchdog's clock takes a second.
        monkeypatch.setattr("infer.jobs.core.watchdog.time", SimpleNamespace(monotonic=lambda: 1e9 + next(clock)))
        wait_for(lambda: next(clock) > 100)
        assert (len(list(stream)), len(seen.engines)) == (4, 1)
        seen.on_step = lambda: over.wait(PATIENCE)
        with pytest.raises(api.Failure, match="stalled"):
            llm.generate(ROWS)
        over.set()


def test_threads_share_it_even_beside_an_endless_stream(seen, tiny, job, monkeypatch):
    monkeypatch.setattr("infer.jobs.runtime.window.MOST_SEQUENCES", 20)
    expected = [on_a_file(job, ROWS, **OPTIONS | {"seed": seed}) for seed in range(4)]
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(api.LLM, tiny).result()
    with ThreadPoolExecutor(3) as pool, llm:
        endless = pool.submit(all, llm.stream(itertools.repeat("a"), **OPTIONS))
        assert list(pool.map(lambda seed: llm.generate(ROWS, **OPTIONS | {"seed": seed}), range(4))) == expected
    with pytest.raises(RuntimeError, match="closed"):
        endless.result()


def test_one_stream_may_feed_another(llm):
    first = llm.stream(ROWS, **OPTIONS)
    second = llm.stream(({"prompt": f"Was {record['index']}"} for record in first), **OPTIONS)
    assert sorted(record["input"]["prompt"] for record in second) == [f"Was {n}" for n in range(6)]


def test_it_is_freed_once_neither_it_nor_a_stream_is_held(seen, tiny):
    def is_loaded():
        gc.collect(0)
        return any(thread.name == "infer" for thread in threading.enumerate())

    stream = api.LLM(tiny).stream(ROWS, **OPTIONS)
    assert is_loaded()
    assert next(stream)["error"] is None
    del stream
    assert not is_loaded()
    with pytest.raises(api.Refusal) as kept:
        api.LLM(tiny).generate([{"question": "a"}])
    assert (bool(kept.tb), is_loaded()) == (True, False)


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("max_new_tokens", r"Did you mean 'max_tokens'\?$"),
        ("temprature", "'temperature'"),
        ("label", "'labels'"),
        ("schema", "'json_schema'"),
        ("system_prompt", "'system'"),
        ("sampling_params", "as keywords"),
        ("dtype", r"'dtype'. That goes to LLM\("),
        ("model", r"That goes to LLM\("),
        ("tensor_parallel", r"'tensor_parallel_size'\? That goes to LLM\("),
        ("output", r"That goes to run\("),
        ("xyzzy", "Its options are: .*max_tokens"),
    ],
)
def test_a_wrong_keyword_names_the_right_one(keyword, advice):
    from infer.jobs.api.keywords import checked_keywords

    with pytest.raises(TypeError, match=advice):
        checked_keywords("LLM.generate", {keyword: 1}, api.CallOptions)


def test_each_entry_point_checks_its_keywords_and_its_rows(llm):
    with pytest.raises(TypeError, match=r"llm.generate\(rows, max_tokens=...\)"):
        api.LLM("./none", max_tokens=1)
    for call in (llm.generate, llm.stream):
        with pytest.raises(TypeError, match="goes to LLM"):
            call(ROWS, workers=2)
    messages = [{"role": "user", "content": "Hi"}]
    for one, advice in (("Hi", "[prompt]"), (ROWS[0], "[row]"), (messages, "[messages]")):
        with pytest.raises(TypeError) as raised:
            llm.generate(one)
        assert advice in str(raised.value)
        assert llm.generate([one], **OPTIONS)[0]["error"] is None
    chats, texts = (llm.generate(rows, **OPTIONS) for rows in ([messages], ["Hi"]))
    assert (chats[0]["input"], chats[0]["text"]) == ({"messages": messages}, texts[0]["text"])


def test_a_row_with_a_column_named_role_is_no_message(llm):
    for prompt in ({"Prompt": "Hi"}, {"conversations": [{"from": "human", "value": "Hi"}]}):
        assert llm.generate([{"role": "nurse"} | prompt], **OPTIONS)[0]["error"] is None


SCRIPT = """
import os, signal, sys, threading
from pathlib import Path
from infer.jobs.api import LLM

children = lambda: [pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()]
os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
llm = LLM(sys.argv[1], device="cpu")
ask = lambda: llm.generate(["a", "b"], max_tokens=5, seed=1)
expected, (engine,) = ask(), children()
assert not {"torch", "pandas", "polars", "pyarrow", "datasets"} & sys.modules.keys()
try:
    threading.Timer(0.5, os.killpg, [0, signal.SIGINT]).start()
    llm.generate(map(str, range(5000)), max_tokens=2000, ignore_eos=True)
except KeyboardInterrupt:
    assert ask() == expected
if not (child := os.fork()):
    try:
        ask()
    except RuntimeError as error:
        sys.exit("forked child" not in str(error))
assert os.waitpid(child, 0)[1] == 0
assert ask() == expected and children() == [engine] and list(Path(os.environ["TMPDIR"]).glob("infer-*"))
print(engine)
"""


@pytest.mark.slow
def test_a_real_engine_outlives_ctrl_c_and_a_fork_and_not_the_script(tiny, tmp_path):
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-P", "-W", "ignore", "-c", SCRIPT, tiny]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert not os.path.exists(f"/proc/{int(done.stdout)}")
    assert not list(tmp_path.glob("infer-*"))
