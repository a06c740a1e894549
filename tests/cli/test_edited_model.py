"""Any edit to a model's or an adapter's folder is noticed, and a folder that is only touched is read once."""

import hashlib
import os
import shutil
from dataclasses import replace

import pytest

from infer.engine.weights import checksums, files
from infer.jobs.checkpoint import model_pin
from support.fakes import FAKE_MACHINERY


@pytest.fixture(autouse=True)
def small_files_count_as_large(monkeypatch):
    monkeypatch.setattr(files, "_STRIPES", 4)
    monkeypatch.setattr(files, "_STRIPE_BYTES", 64)
    monkeypatch.setattr(checksums, "_CHUNK", 1 << 14)
    monkeypatch.setattr(checksums, "_WORTH_CACHING", 0)


@pytest.fixture
def begun(job):
    job.model = shutil.copytree(job.model, job.folder / "model")
    job.write([{"prompt": "a"}, {"prompt": "b"}])
    run(job, "--limit", 1)
    return job


def run(job, *arguments, expect=0):
    return job.run_inline("--max-tokens", 1, *arguments, expect=expect, machinery=FAKE_MACHINERY)


def flip_a_bit(path):
    """Between the stripes of a sampled fingerprint, and keeping the size and the modification time."""
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_one_changed_bit_of_the_weights_is_refused_until_it_is_put_back(begun):
    flip_a_bit(begun.model / files.SINGLE)
    assert "have changed" in run(begun, expect=2).stderr
    flip_a_bit(begun.model / files.SINGLE)
    run(begun)
    assert len(begun.records()) == 2


def test_weights_that_were_only_touched_are_read_once(begun, monkeypatch):
    run(begun)
    (begun.model / files.SINGLE).chmod(0o600)
    read, computed = [], checksums._computed
    monkeypatch.setattr(checksums, "_computed", lambda path, *rest: read.append(path.name) or computed(path, *rest))
    run(begun)
    run(begun)
    assert read == [files.SINGLE]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_sampled_fingerprint_still_holds_and_is_made_whole(tmp_path, adapter):
    path = tmp_path / (files.ADAPTER_WEIGHTS if adapter else files.SINGLE)
    path.write_bytes(content := bytes(range(256)) * 400)
    stripes = b"".join(content[at : at + 64] for at in range(0, len(content), len(content) // 4))
    sampled = hashlib.sha256(f"{path.name} {len(content)}".encode() + stripes).hexdigest()[:32]
    pin = model_pin.ModelPin(None, sampled, "old", 1, None, {}, adapter_fingerprint=sampled, adapter_stamp="old")
    changed = model_pin.adapter_files_changed if adapter else model_pin.model_files_changed
    folder = str(tmp_path)
    assert not changed(folder, pin)
    assert changed(folder, replace(pin, fingerprint="other", adapter_fingerprint="other"))
    reports = []
    pin = model_pin.refreshed(pin, *((None, folder) if adapter else (folder, None)), lambda *at: reports.append(at))
    assert reports[-1] == (len(content), len(content))
    assert not changed(folder, pin)
    flip_a_bit(path)
    assert changed(folder, pin)
