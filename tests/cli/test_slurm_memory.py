"""SLURM's grant of memory is heeded in each of its forms, where no cgroup enforces it."""

import pytest

from infer.engine.core import machine

GIB = 2**30


@pytest.mark.parametrize(
    ("variables", "gibibytes"),
    [
        ({"MEM_PER_NODE": "3072"}, 3),
        ({"MEM_PER_NODE": "0"}, 64),
        ({"MEM_PER_CPU": "1024", "CPUS_PER_TASK": "2"}, 2),
        ({"MEM_PER_CPU": "1024", "CPUS_PER_TASK": "2", "CPUS_ON_NODE": "8"}, 8),
        ({"MEM_PER_CPU": "1024", "CPUS_PER_TASK": "2", "CPUS_ON_NODE": "8", "STEP_ID": "0"}, 2),
        ({"MEM_PER_CPU": "2G", "JOB_CPUS_PER_NODE": "3(x2)"}, 6),
        ({"MEM_PER_GPU": "4096", "GPUS_ON_NODE": "2"}, 8),
        ({"MEM_PER_GPU": "4G", "JOB_GPUS": "0,2,3"}, 12),
        ({"MEM_PER_GPU": "4096"}, 4),
    ],
)
def test_the_grant_is_the_amount_times_what_it_is_given_for(tmp_path, monkeypatch, variables, gibibytes):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(f"MemAvailable: {64 * 2**20} kB")
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert machine.free_memory(tmp_path) == gibibytes * GIB


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"])
def test_a_model_that_outgrows_the_grant_is_refused(job, variable):
    job.write([{"prompt": "a"}])
    assert "memory" in job.run_inline("--max-tokens", 1, env={variable: "1"}, expect=2).stderr
