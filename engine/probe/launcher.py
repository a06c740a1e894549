"""Has a model examined by a process of its own, so that the job's stays free of torch, and remembers the result."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from infer.engine.core.errors import Refusal
from infer.engine.models.hf.config import Code, ModelSpec, Unsupported
from infer.kernels.cache_folder import cache_folder


def model_spec_of(code: Code) -> ModelSpec:
    note = _note_for(code)
    with suppress(OSError, ValueError, TypeError):
        if note:
            return ModelSpec.from_json(json.loads(note.read_bytes()))
    model_spec = _examine_here(code) if "torch" in sys.modules else _examine_elsewhere(code)
    with suppress(OSError):
        if note:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(model_spec))  # a torn one does not parse
    return model_spec


def _note_for(code: Code) -> Path | None:
    """It is named for all that the result depends on. A model's own code may depend on anything."""
    if code.trusted or not (folder := cache_folder()):
        return None
    digest = hashlib.sha256(metadata.version("transformers").encode())
    root = Path(__file__).parents[2]
    folders = ("engine/probe", "engine/models/hf", "kernels")  # the kernels lay out heads and states
    sources = [path for name in folders for path in sorted((root / name).glob("*.py"))]
    for path in (code.folder / "config.json", *sources):
        digest.update(path.read_bytes())
    return folder / "models" / f"{digest.hexdigest()[:32]}.json"


def _examine_here(code: Code) -> ModelSpec:
    from infer.engine.probe.probe import examine

    return examine(code)


def _examine_elsewhere(code: Code) -> ModelSpec:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-P", "-m", __name__, str(code.folder), str(code.trusted), str(answer.fileno())]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[answer.fileno()],
            process_group=0,  # Ctrl-C is for the job to handle
        ) as process:
            status = process.wait()
        answer.seek(0)
        output.seek(0)
        if status:
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
            raise Refusal(f"the model's trial run ended with status {status}. Is memory short? {last_line}".strip())
        found = json.load(answer)
    if isinstance(found, str):
        raise Unsupported(found)
    return ModelSpec.from_json(found)


def _answer(folder: str, trusted: str, descriptor: str) -> None:
    def end_with_the_job() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_the_job, daemon=True).start()
    with open(int(descriptor), "w") as answer:
        try:
            json.dump(_examine_here(Code(Path(folder), trusted == "True")), answer)
        except Refusal as refusal:
            json.dump(str(refusal), answer)
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    _answer(*sys.argv[1:])
