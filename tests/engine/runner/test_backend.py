"""The choice of device and kernels."""

import pytest
import torch

from infer.engine.core.errors import Refusal
from infer.engine.runner import backend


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
