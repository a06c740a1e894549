"""The benchmarks' own logic, at a tiny size. Nothing here is timed."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from infer.engine.model.config import read_config

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_the_floor_is_what_a_plain_count_gives(load, tiny):
    config = read_config(tiny)
    layer = 2 * config.parameters // config.layers
    keys_and_values, per_key, head = 4 * 32 * 32, 4 * 64, 2 * 32 * config.vocabulary
    undrawn = [layer + per_key * (position + 1) + keys_and_values for position in (0, 1)]
    drawn = [2 * (layer + per_key * (position + 1)) + head for position in (2, 2, 3, 4, 3, 4)]
    assert load("floor").floor_of(config, [([1, 2, 3], 2, 3), ([1, 2, 4], 1, 1)]) == (sum(undrawn + drawn), 4)


def test_workloads_follow_their_seed_and_scale(load, tmp_path):
    workloads = load("workloads")
    for shape in workloads.SHAPES:
        texts = [workloads.write(shape, tmp_path, *each).read_text() for each in ((1, 0), (1, 0), (1, 1), (2, 0))]
        assert texts[0] == texts[1] != texts[2]
        assert texts[3].count("\n") == 2 * texts[0].count("\n")


def test_a_peer_that_does_other_work_is_caught(load):
    compare = load("compare")
    rows, ours = [{"max_tokens": 2}], compare.Run(1.0, [5], [[[7, 8]]])
    compare.require_same_work("peer", ours, rows, ours)
    for other in ({"answers": [[[7]]]}, {"answers": [[[7, 9]]]}, {"prompt_tokens": [6]}):
        with pytest.raises(SystemExit, match="peer"):
            compare.require_same_work("peer", ours._replace(**other), rows, ours)


@pytest.mark.slow
def test_the_comparison_runs_beside_transformers(tmp_path, tiny):
    rows = [{"prompt": "the " * i + "end", "max_tokens": i + 1, "ignore_eos": True} for i in range(5)]
    rows.append(rows[2] | {"n": 3, "temperature": 0.8})
    (tmp_path / "few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [BENCHMARKS / "compare.py", "few.jsonl", "--model", tiny, "--peer", "transformers", "--chart", "c.svg"]
    printed = subprocess.check_output([sys.executable, *command], cwd=tmp_path, text=True)
    assert "as fast as transformers" in printed
    assert "| 1.000 |" in printed
    assert len(ElementTree.parse(tmp_path / "c.svg").findall("{*}rect")) == 4


@pytest.mark.slow
def test_the_job_layers_benchmark_runs(smollm):
    assert "| 3,000 |" in subprocess.check_output([sys.executable, BENCHMARKS / "job_layer.py", "3000"], text=True)
