"""The exact model that a job runs, and whether the files in its folder and its adapter's are still the same."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer.engine.weights import files


@dataclass(frozen=True)
class ModelPin:
    """The exact model that a job runs, so that a resume cannot go on with another."""

    commit: str | None  # of a model from the Hub
    fingerprint: str | None  # of a model in a folder
    stamp: str | None  # its files' sizes and times. While they are unchanged, the fingerprint is not taken again
    context: int
    chat_template: str | None  # None until the tokenizer has been loaded
    defaults: dict[str, Any]  # every sampling parameter, as it is where neither a row nor an option gives it
    adapter_commit: str | None = None
    adapter_fingerprint: str | None = None
    adapter_stamp: str | None = None
    code_fingerprint: str | None = None  # of a folder's own Python files, if the job runs them


def model_files_changed(path: str | None, pinned: ModelPin | None) -> bool:
    folder = path and Path(path)
    if not folder or not pinned or not folder.is_dir():
        return False
    if pinned.code_fingerprint and files.code_fingerprint(folder) != pinned.code_fingerprint:
        return True
    return files.stamp(folder) != pinned.stamp and files.fingerprint(folder) != pinned.fingerprint


def adapter_files_changed(path: str | None, pinned: ModelPin | None) -> bool:
    folder = path and Path(path)
    if not folder or not pinned or not folder.is_dir() or files.stamp(folder, adapter=True) == pinned.adapter_stamp:
        return False
    return files.fingerprint(folder, adapter=True) != pinned.adapter_fingerprint
