"""Finding a model, refusing one, and fitting the engine to the machine."""

import json
import os
import socket
from types import SimpleNamespace

import pytest
import torch

from infer.engine.core import machine
from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.engine.registry import read_config
from infer.engine.runner import backend, memory_profile
from infer.engine.weights import downloads, files, hub
from infer.kernels.interface import AttentionSpec
from infer.kernels.reference import ReferenceKernels
from support.engines import make_engine
from support.models import SMOLLM, change_config, random_model

GIB = 2**30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "no attention"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "no_such_family"}, "does not know its type"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"intermediate_size": 64}, "calls for floats"),
    ],
)
def test_a_model_that_cannot_be_run_rightly_is_refused(tmp_path, changes, message):
    change_config(random_model(tmp_path), **changes)
    with pytest.raises(Refusal, match=message):
        make_engine(tmp_path)


def test_damaged_weights_are_refused(tmp_path):
    os.truncate(random_model(tmp_path) / "model.safetensors", 5000)
    with pytest.raises(Refusal, match="copy it again"):
        make_engine(tmp_path)


@pytest.mark.parametrize(
    ("stored", "defaults"),
    [
        ({"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 7}, {"temperature": 0.6, "top_p": 0.9, "max_tokens": 7}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 0.6, "top_k": None}, {}),
    ],
)
def test_the_generation_config_gives_defaults_and_stop_tokens(tmp_path, stored, defaults):
    model = random_model(tmp_path, eos_token_id=3)
    (model / "generation_config.json").write_text(json.dumps(stored | {"eos_token_id": [4, 5]}))
    config = read_config(model)
    assert (config.generation_defaults, config.eos_tokens) == (defaults, {3, 4, 5})


def test_a_cached_model_is_found_without_the_network(smollm, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    monkeypatch.setattr(downloads, "download", lambda *arguments: attempts.append(arguments))
    for revision in (None, smollm.name):
        source = hub.locate(SMOLLM, revision)
        hub.fetch_weights(source, print)
        assert (source.folder, source.commit) == (smollm, smollm.name)
    assert attempts == []


def test_a_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    prints = [files.fingerprint(random_model(tmp_path / str(i), seed=seed)) for i, seed in enumerate([1, 1, 2])]
    assert prints[0] == prints[1] != prints[2]


def fake_root(root, contents):
    for name, content in {"proc/meminfo": f"MemAvailable: {64 * 2**20} kB", **contents}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def test_the_tightest_cgroup_above_the_process_sets_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    version_2 = {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        "sys/fs/cgroup/job/memory.max": str(8 * GIB),
        "sys/fs/cgroup/job/memory.current": str(5 * GIB),
        "sys/fs/cgroup/job/memory.stat": f"anon {3 * GIB}\ninactive_file {2 * GIB}",
        "sys/fs/cgroup/job/cpu.max": "250000 100000",
    }
    version_1 = {
        "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(4 * GIB),
        "sys/fs/cgroup/memory/job/memory.usage_in_bytes": str(GIB),
        "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
    }
    roots = [fake_root(tmp_path / str(i), each) for i, each in enumerate([version_2, version_1, {}])]
    assert [machine.free_memory(root) / GIB for root in roots] == [5, 3, 64]
    assert [machine.usable_cores(root) for root in roots] == [3, 64, 64]


def test_the_cache_and_the_host_pool_follow_free_memory(smollm, monkeypatch):
    def engine_limits(free, **options):
        monkeypatch.setattr(machine, "free_memory", lambda: free)
        model = SimpleNamespace(config=read_config(smollm), cached=[AttentionSpec(9, 3, 64)] * 30)
        return memory_profile.on_cpu(
            model, 8192, EngineOptions(**options), ReferenceKernels(torch.device("cpu"), torch.float32)
        )

    for free in (GIB // 2, 4 * GIB, 64 * GIB):
        sizes = engine_limits(free)
        assert free / 8 < (sizes.cache_tokens + sizes.swap_tokens) * 46080 < free * 0.7
    with pytest.raises(Refusal, match="no room"):
        engine_limits(2**20)
    with pytest.raises(Refusal, match="Lower it"):
        engine_limits(GIB, kv_cache_tokens=10**6)


def test_a_cuda_device_is_chosen_when_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert backend.choose_device("auto").place == torch.device("cuda", 0)
    with pytest.raises(Refusal, match="sees 1 CUDA"):
        backend.choose_device("cuda:1")


def test_without_a_compiler_the_run_says_so_and_uses_the_reference(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    kernels, (warning,) = backend.choose_kernels("auto", torch.device("cpu"), "float32")
    assert kernels.name == "reference"
    assert "no-such-compiler" in warning
    with pytest.raises(Refusal, match="C compiler"):
        backend.choose_kernels("cpu", torch.device("cpu"), "float32")
