"""Turns the inputs as typed into the files that they stand for."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.checkpoint import RunSummary
from infer.jobs.checkpoint.folder import SUFFIX, JobFolder
from infer.jobs.core.options import JobSpec, real_path
from infer.jobs.formats import EXTENSIONS, extension_of
from infer.jobs.formats.locations import base_name, is_url, shown_name
from infer.jobs.inputs.pipes import STANDARD_INPUT, Pipe

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.(txt|json)", re.IGNORECASE)


class Found(NamedTuple):
    name: str
    location: str
    missing: str | None = None  # why, if it is not there. That is no fault in a file whose rows are finished


@dataclass
class Listing:
    inputs: list[Found | Pipe] = field(default_factory=list)
    gathered: bool = False  # whether a folder or a pattern is among them
    empty: list[str] = field(default_factory=list)  # the folders and patterns that gave nothing
    passed_over: list[str] = field(default_factory=list)  # files in the folders
    mixed: dict[str, list[str]] = field(default_factory=dict)  # for a folder of several kinds, a file of each

    @property
    def pipes(self) -> list[Pipe]:
        return [each for each in self.inputs if isinstance(each, Pipe)]

    def notes(self) -> list[str]:
        """What to tell the user: a stray file, such as notes or a packed copy, would otherwise run unnoticed."""
        left = [f"not taken for input: {_some(self.passed_over)}"] if self.passed_over else []
        return left + [
            f"{folder} has files of several kinds, and all are input: {_some(examples)}. A pattern chooses among them"
            for folder, examples in self.mixed.items()
        ]


def list_inputs(spec: JobSpec, own: JobFolder | None) -> Listing:
    """`own` is the job that is to read them."""
    listing, any_extension = Listing(), "input_format" in spec.options
    for name in dict.fromkeys(map(local_form, spec.inputs)):
        if name == "-" or _is_pipe(name):
            listing.inputs.append(Pipe(STANDARD_INPUT, None) if name == "-" else Pipe(shown_name(name), name))
            continue
        try:
            names, folder = _files_at(name)
        except FileNotFoundError as error:
            listing.inputs.append(_found(name, _why_missing(name, error)))
            continue
        if folder is not None or names != [name]:
            listing.gathered = True
            names = sorted(names, key=_natural)
            names = [each for each in names if not _is_bookkeeping(each, own)]
            if folder is not None:
                names = _data_files(names, folder, any_extension, listing.passed_over)
                if len(examples := _one_of_each_kind(names)) > 1:
                    listing.mixed[shown_name(name)] = examples
            listing.empty += [] if names else [shown_name(name)]
        listing.inputs += map(_found, names)
    _leave_out_results(listing, own)
    return listing


def local_form(typed: str | Path) -> str:
    name = os.fspath(typed)
    return unquote(name.removeprefix("file://")) if name.startswith("file://") else name


def is_one_local_file(name: str) -> bool:
    """Also true of a plain name that does not exist."""
    path = os.path.expanduser(name)
    if name == "-" or is_url(name) or _is_pipe(name) or os.path.isdir(path):
        return False
    return os.path.exists(path) or not _is_pattern(name)


def _is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def _files_at(name: str) -> tuple[list[str], str | None]:
    """The files that a name stands for, and its path if it is a folder."""
    if is_url(name):
        from infer.jobs.formats import remote

        return remote.files_at(name, shown_name(name))
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return list(_walk(path)), path
    if os.path.exists(path):
        return [name], None
    if not _is_pattern(name):
        raise FileNotFoundError
    return [each for each in glob.glob(path, recursive=True) if not os.path.isdir(each)], None


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise Refusal(f"cannot list {error.filename}: {error.strerror}")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [f for f in folders if f[0] != "." and os.path.realpath(os.path.join(parent, f)) not in seen]
        yield from (os.path.normpath(os.path.join(parent, name)) for name in files)


def _data_files(names: list[str], folder: str, any_extension: bool, passed_over: list[str]) -> list[str]:
    """Hidden files are left out in silence, and so are Spark's markers (`_`) and Excel's locks (`~$`)."""
    taken = []
    for name in names:
        inside = name.removeprefix(folder).partition("::")[0] if is_url(name) else os.path.relpath(name, folder)
        if any(part.startswith((".", "_", "~$")) for part in inside.split("/")):
            continue
        is_data = any_extension or extension_of(name) in EXTENSIONS
        is_result = not is_url(name) and JobFolder(Path(name)).path.exists()
        if is_data and not is_result and not _ABOUT_THE_DATA.fullmatch(base_name(name)):
            taken.append(name)
        else:
            passed_over.append(shown_name(name))
    return taken


def _one_of_each_kind(names: list[str]) -> list[str]:
    kinds: dict[tuple[str, str], str] = {}
    for name in names:
        kinds.setdefault((extension_of(name), Path(base_name(name)).suffix.lower()), shown_name(name))
    return list(kinds.values())


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _is_bookkeeping(name: str, own: JobFolder | None) -> bool:
    """Whether it is in a checkpoint, or is the output of this very job."""
    if any(part.endswith((".jsonl" + SUFFIX, ".parquet" + SUFFIX)) for part in name.lower().split("/")[:-1]):
        return True
    return own is not None and _is_output_of(own, name) and own.holds_a_job()


def _leave_out_results(listing: Listing, own: JobFolder | None) -> None:
    """A shell pattern matches the job's own output from its second run on."""
    if own and own.output.exists() and not own.output.is_file():
        raise Refusal(f"{own.name} is not a regular file. Name a file with -o")
    others = [each for each in listing.inputs if isinstance(each, Pipe) or not own or not _is_output_of(own, each[1])]
    if own and len(others) < len(listing.inputs) and not (others and own.holds_a_job()):
        raise Refusal(f"{own.name} is the job's own output, and cannot be its input too. Choose another with -o")
    listing.inputs = others
    for name, location, _ in (each for each in others if isinstance(each, Found) and not is_url(each.location)):
        job = JobFolder(Path(location))
        if job.holds_a_job() and not _has_finished(job):
            raise Refusal(
                f"{name} is the output of a job that has not finished. Finish it with `infer resume {name}`, or take "
                f"a copy of what it has with `infer export {name} COPY.jsonl`"
            )


def _has_finished(job: JobFolder) -> bool:
    last_run = RunSummary.read(job.summary)
    return last_run is not None and last_run.status.state == "finished"


def _is_output_of(job: JobFolder, name: str) -> bool:
    if is_url(name):
        return False
    if os.path.exists(name) and job.output.exists():
        return os.path.samefile(name, job.output)
    return real_path(Path(name)) == job.output


def _found(name: str, missing: str | None = None) -> Found:
    if is_url(name):
        return Found(shown_name(name), name, missing)
    return Found(shown_name(str(Path(name))), str(real_path(Path(name))), missing)


def _why_missing(name: str, error: FileNotFoundError) -> str:
    if not is_url(name):
        return "Check the path"
    from infer.jobs.formats import remote

    return f"Check the URL, the network and your login ({remote.why_missing(error)})"


def _is_pipe(name: str) -> bool:
    """/dev/stdin may also be a file that the shell has opened, under a name that means nothing to a later run."""
    if is_url(name) or not os.path.exists(name) or os.path.isdir(name):
        return False
    return not os.path.isfile(name) or name.startswith(("/dev/stdin", "/dev/fd/"))


def _natural(name: str) -> tuple[list[int | str], str]:
    """part-2 comes before part-10."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))], name
