"""Tells whether a command still describes the job that a checkpoint holds."""

import dataclasses
from pathlib import Path
from typing import Any

from infer.engine.core.settings import option_name
from infer.engine.weights import files
from infer.jobs.checkpoint.manifest import Manifest, as_stored, folder_named
from infer.jobs.core.errors import Conflict
from infer.jobs.core.options import PINNED_GROUPS, JobSpec, real_path


def require_same_job(manifest: Manifest, spec: JobSpec | None, output: str) -> None:
    """Also follows a model's or an adapter's folder to where the command says it now is."""
    lora = spec.options.get("lora") if spec else None
    if manifest.adapter_folder and manifest.pinned and (moved := folder_named(lora)):
        manifest.adapter_folder, manifest.options["lora"] = moved, lora
    changes = _changed_options(manifest, as_stored(spec.options)) if spec else []
    if _adapter_files_changed(manifest):
        changes.append(f"the files in {manifest.adapter_folder} are not those of the job's adapter (--lora)")
    if spec and manifest.model_folder and manifest.pinned and (folder := real_path(Path(spec.model))).is_dir():
        manifest.model_folder = str(folder)
    elif spec and spec.model != manifest.model:
        changes.append(f"--model was {manifest.model} and is now {spec.model}")
    if _model_files_changed(manifest):
        same_name = spec is None or spec.model == manifest.model
        changes.append(
            f"the model's files in {manifest.model_folder} have changed"
            if same_name or not spec
            else f"--model was {manifest.model} and is now {spec.model}"
        )
    if changes:
        raise Conflict(f"{output} belongs to a job with other settings: {'; '.join(changes)}")


def _model_files_changed(manifest: Manifest) -> bool:
    folder, pinned = manifest.model_folder and Path(manifest.model_folder), manifest.pinned
    if not folder or not pinned or not folder.is_dir():
        return False
    if pinned.code_fingerprint and files.code_fingerprint(folder) != pinned.code_fingerprint:
        return True
    return files.stamp(folder) != pinned.stamp and files.fingerprint(folder) != pinned.fingerprint


def _adapter_files_changed(manifest: Manifest) -> bool:
    folder, pinned = manifest.adapter_folder and Path(manifest.adapter_folder), manifest.pinned
    if not folder or not pinned or not folder.is_dir() or files.stamp(folder, adapter=True) == pinned.adapter_stamp:
        return False
    return files.fingerprint(folder, adapter=True) != pinned.adapter_fingerprint


def _changed_options(manifest: Manifest, given: dict[str, Any]) -> list[str]:
    pinned = manifest.pinned
    defaults = as_stored({field.name: field.default for group in PINNED_GROUPS for field in dataclasses.fields(group)})
    defaults |= pinned.defaults if pinned else {}
    # What the job settled for itself stays so when the option is left out, and may also be spelled out.
    settled = {
        "seed": manifest.seed,
        "dtype": manifest.dtype,
        "max_model_len": pinned and pinned.context,
        "revision": pinned and pinned.commit,
        "lora_revision": pinned and pinned.adapter_commit,
    }
    changes = []
    for name, default in defaults.items():
        was, now = manifest.options.get(name, default), given.get(name, default)
        may_be_the_slip = manifest.is_draft and name != "seed"  # for which the job's first command was refused
        if name in settled and (not may_be_the_slip if now == default else now == settled[name]):
            continue
        if name == "trust_remote_code" and now and not may_be_the_slip:  # a job that began without it goes on so
            continue
        if was != now and name in ("chat_template", "template"):
            changes.append(f"the {name.replace('_', ' ')} ({option_name(name)}) is not the same")
        elif was != now:
            changes.append(f"{option_name(name)} was {_shown(settled.get(name) or was)} and is now {_shown(now)}")
    return changes


def _shown(value: Any) -> str:
    return "unset" if value in (None, []) else repr(value)[:80]
