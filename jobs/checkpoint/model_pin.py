"""Whether the files in a model's or an adapter's folder are still those that a job has pinned."""

from pathlib import Path
from typing import TYPE_CHECKING

from infer.engine.weights import files

if TYPE_CHECKING:
    from infer.jobs.checkpoint.config import JobConfig


def model_files_changed(config: "JobConfig") -> bool:
    folder, pinned = config.model_folder and Path(config.model_folder), config.pinned
    if not folder or not pinned or not folder.is_dir():
        return False
    if pinned.code_fingerprint and files.code_fingerprint(folder) != pinned.code_fingerprint:
        return True
    return files.stamp(folder) != pinned.stamp and files.fingerprint(folder) != pinned.fingerprint


def adapter_files_changed(config: "JobConfig") -> bool:
    folder, pinned = config.adapter_folder and Path(config.adapter_folder), config.pinned
    if not folder or not pinned or not folder.is_dir() or files.stamp(folder, adapter=True) == pinned.adapter_stamp:
        return False
    return files.fingerprint(folder, adapter=True) != pinned.adapter_fingerprint
