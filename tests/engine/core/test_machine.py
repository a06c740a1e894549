"""The memory and the cores that a process may use."""

import os

from infer.engine.core import machine

GIB = 2**30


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


def test_the_most_that_a_new_process_could_hold_counts_swap_and_the_kernels_own_caches(tmp_path, monkeypatch):
    sizes = {"MemTotal": 64, "MemAvailable": 20, "AnonPages": 6, "Shmem": 2, "SwapFree": 4}  # and 36 in ZFS's cache
    meminfo = "\n".join(f"{name}: {gib * 2**20} kB" for name, gib in sizes.items())
    root = fake_root(tmp_path, {"proc/meminfo": meminfo, "proc/self/status": f"RssAnon: {5 * 2**20} kB"})
    assert (machine.free_memory(root), machine.most_memory(root)) == (20 * GIB, 60 * GIB)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8G")
    assert (machine.free_memory(root), machine.most_memory(root)) == (3 * GIB, 8 * GIB)
