"""Copying a model to a node that has no file system in common with the job."""

import pickle
import shutil

import pytest

from infer.engine.core.options import EngineOptions
from infer.engine.loading import ModelLoader
from infer.jobs.workers.ray import model_transfer
from infer.jobs.workers.ray.model_transfer import Transfer
from support.models import random_model


@pytest.fixture
def packed(tmp_path, monkeypatch):
    """A model with its training state, and an adapter."""
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path / "node"))
    monkeypatch.setattr(model_transfer, "PIECE", 10_000)
    (tmp_path / "job/model").mkdir(parents=True)
    model, adapter = random_model(tmp_path / "job/model", shards=2), tmp_path / "job/adapter"
    adapter.mkdir()
    for path in (model / "optimizer.pt", adapter / "adapter_config.json", adapter / "adapter_model.safetensors"):
        path.write_text(path.name)
    (model / "__init__.py").touch()
    return model_transfer.pack(ModelLoader(model, "auto", 64, EngineOptions(), adapter=adapter))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def on_another_node(files):
    """The files as they are seen by a node that lacks their original folder."""
    return files._replace(origin="/nowhere")


def copy(transfer, files, pieces=10**6):
    piece = b""
    while (gap := transfer.accept(piece)) and (pieces := pieces - 1):
        piece = files.piece_at(gap.done)


def test_a_node_loads_its_own_copies_of_what_loading_reads(packed, tmp_path):
    loader, needed = packed
    model, adapter = contents(tmp_path / "job/model"), contents(tmp_path / "job/adapter")
    for files in needed:
        copy(Transfer(on_another_node(files)), files)
    shutil.rmtree(tmp_path / "job")
    theirs = pickle.loads(loader)
    del model["optimizer.pt"]
    assert (contents(theirs.folder), contents(theirs.adapter)) == (model, adapter)
    assert [Transfer(files).accept(b"") for files in needed] == [None, None]


def test_a_folder_that_the_node_has_is_used_unless_it_differs(packed, tmp_path):
    loader, (model, _) = packed
    assert Transfer(model).accept(b"") is None
    assert pickle.loads(loader).folder == tmp_path / "job/model"
    (tmp_path / "job/model/config.json").write_text("{}")
    assert Transfer(model).accept(b"") == (0, True)


def test_one_worker_of_a_node_receives_and_another_takes_over_if_it_dies(packed):
    files = packed[1][0]
    first, second = Transfer(on_another_node(files)), Transfer(on_another_node(files))
    copy(first, files, pieces=3)
    gap = second.accept(b"")
    assert (gap.done > 0, gap.is_ours, files.copy.exists()) == (True, False, False)
    first._lock.close()
    copy(second, files)
    assert {name: len(data) for name, data in contents(files.copy).items()} == dict(files.sizes)


def test_a_model_that_changes_under_the_job_is_not_copied(packed, tmp_path):
    files, config = packed[1][0], tmp_path / "job/model/config.json"
    config.write_text(config.read_text().upper())
    with pytest.raises(OSError, match="changed since the job started"):
        copy(Transfer(on_another_node(files)), files)
    assert not files.copy.exists()
