"""A step that takes long is no stall while it comes through its layers. One that does not is, however busy."""

import time

import pytest

from infer.engine.models.layers.dense import Dense
from support import models
from support.command import PATIENCE

OPTIONS = ("--max-tokens", 1, "--device", "cpu")


@pytest.fixture(autouse=True)
def _one_row(job):
    job.write([{"prompt": "a"}])


@pytest.mark.slow
def test_a_first_step_that_outlasts_the_stall_timeout_is_no_stall(job, monkeypatch, tmp_path):
    mlp = Dense.__call__

    def slowly(self, *inputs):
        time.sleep(0.15)
        return mlp(self, *inputs)

    job.model = models.random_model(tmp_path / "deep", num_hidden_layers=32)
    monkeypatch.setattr(Dense, "__call__", slowly)
    assert "stalled for" not in job.run_inline(*OPTIONS, "--stall-timeout", 4).stderr
    assert job.records()[0]["completion_tokens"] == 1


@pytest.mark.slow
def test_an_engine_that_spins_inside_a_layer_is_stalled(job, monkeypatch):
    mlp, deadline = Dense.__call__, time.monotonic() + PATIENCE

    def spinning(self, *inputs):
        while not (job.checkpoint / "stacks.txt").exists() and time.monotonic() < deadline:
            pass
        return mlp(self, *inputs)

    monkeypatch.setattr(Dense, "__call__", spinning)
    assert "stalled for 1 s while generating" in job.run_inline(*OPTIONS, "--stall-timeout", 1, expect=75).stderr
