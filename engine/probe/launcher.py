"""Probes a model in a child process, so that the job's own stays free of torch, and caches the result on disk."""

import hashlib
import json
import os
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from infer.engine.core.child_process import Channel, ChildProcess
from infer.engine.core.errors import Refusal
from infer.engine.models.hf.config import Code, ModelSpec, Unsupported
from infer.kernels.cache_folder import cache_folder


def model_spec_of(code: Code) -> ModelSpec:
    cached = _cache_file(code)
    with suppress(OSError, ValueError, TypeError):
        if cached:
            return ModelSpec.from_json(json.loads(cached.read_bytes()))
    model_spec = _probe_here(code) if "torch" in sys.modules else _probe_in_a_child(code)
    with suppress(OSError):
        if cached:
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.write_text(json.dumps(model_spec))  # need not be atomic: a partial file does not parse
    return model_spec


def _cache_file(code: Code) -> Path | None:
    """Its name hashes all that the result depends on. Remote code may depend on anything, so it is not cached."""
    if code.trusted or not (folder := cache_folder()):
        return None
    digest = hashlib.sha256(metadata.version("transformers").encode())
    root = Path(__file__).parents[2]
    folders = ("engine/probe", "engine/models/hf", "kernels")  # the kernels lay out heads and states
    sources = [path for name in folders for path in sorted((root / name).glob("*.py"))]
    for path in (code.folder / "config.json", *sources):
        digest.update(path.read_bytes())
    return folder / "models" / f"{digest.hexdigest()[:32]}.json"


def _probe_here(code: Code) -> ModelSpec:
    from infer.engine.probe.probe import probe_model

    return probe_model(code)


def _probe_in_a_child(code: Code) -> ModelSpec:
    with tempfile.TemporaryFile() as output:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        child = ChildProcess(f"{__name__}:run_probe", output=output, environment=environment)
        try:
            child.channel.send(code)
            answer = child.channel.receive()
        except (EOFError, OSError):
            status = child.wait()
            output.seek(0)
            printed = output.read().decode(errors="replace").partition("Fatal Python error")[0]  # less the stacks
            last_line = printed.strip().rpartition("\n")[2][:200]
            problem = f"the model's trial run ended with status {status}. Is memory short? {last_line}"
            raise Refusal(problem.strip()) from None
        finally:
            child.kill()
            child.channel.close()
    if isinstance(answer, Unsupported):
        raise answer
    return ModelSpec.from_json(json.loads(answer))


def run_probe(job: Channel) -> None:
    """The probe's process. It answers in JSON, since unpickling a class of the model's could import torch."""
    try:
        job.send(json.dumps(_probe_here(job.receive_in_background().get())))
    except Refusal as refusal:
        job.send(Unsupported(str(refusal)))
