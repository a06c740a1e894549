"""The job loop by itself, on the fake engine."""

from contextlib import closing

import pytest

from infer.engine.core.options import EngineOptions
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import JobSpec, RunOptions
from infer.jobs.core.signals import Interrupts
from infer.jobs.inputs.python_rows import PythonRows
from infer.jobs.runtime.launch import Launch
from infer.jobs.runtime.loop import InlineFeeder, job_loop
from infer.jobs.runtime.window import Window
from support.fakes import FAKE_MACHINERY, Listener
from support.openai import completions

OPTIONS = {"max_tokens": 4, "ignore_eos": True, "seed": 1, "temperature": 1.0}


@pytest.fixture
def records_of(tiny, tmp_path):
    """Each call is a loop of its own, on one engine that is loaded once."""
    config, monitor = (
        JobConfig.of(JobSpec([], str(tiny), OPTIONS)),
        Monitor.without_checkpoint("", Listener(), Interrupts(), 600),
    )
    with closing(Launch(RunOptions(), EngineOptions(), tmp_path / "log", monitor, FAKE_MACHINERY)) as launch:
        engines = launch.start(launch.find_model(config, ()))

        def run(rows):
            source, window = PythonRows(iter(rows), config, monitor.observer), Window(engines.samples, 1)
            loop = job_loop(InlineFeeder(source, source.draw(), engines.rows), window, engines.coordinator, monitor)
            records = sorted((record for finished in loop for _, record in finished), key=lambda each: each["index"])
            assert (window.rows, window.requests) == ({}, {})
            return records

        yield run
        assert engines.coordinator.workers[0].restarts == 0
    assert (config.pinned, config.dtype) == (None, None)


def test_engines_that_are_already_loaded_serve_one_loop_after_another(job, records_of):
    rows = [{"prompt": f"Row {n}" if n % 5 else "", "n": 1 + n % 2} for n in range(12)]
    job.write(rows)
    expected = job.fake_run(**OPTIONS)
    for _ in range(2):
        assert [(each["text"], each.get("samples")) for each in records_of(rows)] == [
            (each["text"], each.get("samples")) for each in expected
        ]


def test_the_samples_of_a_row_with_several_prompts_come_back_to_that_row_in_order(records_of):
    greedy = {"temperature": 0, "n": 2}
    both, first, second = records_of([completions(prompt=each, **greedy) for each in (["a", "bc"], "a", "bc")])
    assert both["samples"] == first["samples"] + second["samples"]
    assert first["text"] != second["text"]
