"""Turns the inputs as typed into the files that they stand for."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.checkpoint import RunSummary
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core.options import JobSpec, in_a_new_job
from infer.jobs.formats import AS_DOCUMENTS, DOCUMENT, EXTENSIONS, MARKDOWN, OUTPUT_EXTENSIONS, WORKBOOKS, extension_of
from infer.jobs.formats.locations import base_name, is_url, numbered, shown_name
from infer.jobs.inputs import local_files
from infer.jobs.inputs.local_files import CHECKPOINT, UNSEEN, UNSEEN_DOCUMENTS, File, Gathered, Unreadable
from infer.jobs.inputs.pipes import STANDARD_INPUT, FramePipe, Pipe

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.(txt|json)", re.IGNORECASE)
_BESIDE_DOCUMENTS = re.compile(r"thumbs\.db|desktop\.ini|.*~", re.IGNORECASE)  # Windows' own, and editors' backups
_NUMBER = re.compile("([0-9]+)")


class Found(NamedTuple):
    name: str
    location: str
    missing: str | None = None  # why, if it is not there. That is no fault in a file whose rows are finished
    is_gathered_workbook: bool = False  # which a folder gave for its extension


@dataclass
class Listing:
    inputs: list[Found | Pipe] = field(default_factory=list)
    gathered: bool = False  # whether a folder or a pattern is among them
    empty: list[str] = field(default_factory=list)  # the folders and patterns that gave nothing
    passed_over: list[str] = field(default_factory=list)  # files in the folders
    mixed: dict[str, list[str]] = field(default_factory=dict)  # for a folder of several kinds, a file of each
    unreadable: list[str] = field(default_factory=list)  # a message for each subfolder or link that cannot be read
    unreached: list[str] = field(default_factory=list)  # their real paths
    is_open_to_documents: bool = False  # whether no --input-format has said what the files are

    def hides(self, location: str) -> bool:
        """Whether that file lies in something unreadable, so that the listing says nothing of it."""
        return any(location == path or location.startswith(os.path.join(path, "")) for path in self.unreached)

    @property
    def pipes(self) -> list[Pipe]:
        return [each for each in self.inputs if isinstance(each, Pipe)]

    def without_new_workbooks(self, known: set[str]) -> Self:
        """For a job that began when a folder's workbooks were passed over. They may be what its rows were made from."""
        found = [each for each in self.inputs if isinstance(each, Found)]
        kept = known | {each.location for each in found if not each.is_gathered_workbook}
        names = [each.name for each in found if each.location not in kept]
        mixed = {folder: [name for name in examples if name not in names] for folder, examples in self.mixed.items()}
        return replace(
            self,
            inputs=[each for each in self.inputs if isinstance(each, Pipe) or each.location in kept],
            passed_over=self.passed_over + names,
            mixed={folder: examples for folder, examples in mixed.items() if len(examples) > 1},
        )

    def why_empty(self) -> str:
        others = f" (passed over: {_some(self.passed_over)})" if self.passed_over else ""
        advice = "Check the path, or name the files"
        if self.passed_over and self.is_open_to_documents:
            advice = f"{AS_DOCUMENTS}. Otherwise {advice.lower()}"
        return f"there is no input file in {self.empty[0]}{others}. {advice}"

    def notes(self) -> list[str]:
        """What to tell the user: a stray file, such as notes or a packed copy, would otherwise run unnoticed."""
        has_markdown = self.is_open_to_documents and any(map(_is_a_markdown_document, self.passed_over))
        advice = f". {in_a_new_job(AS_DOCUMENTS)}" if has_markdown else ""
        left = [f"not taken for input: {_some(self.passed_over)}{advice}"] if self.passed_over else []
        return left + [
            f"{folder} has files of several kinds, and all are input: {_some(examples)}. A pattern chooses among them"
            for folder, examples in self.mixed.items()
        ]


def list_inputs(spec: JobSpec, own: JobFolder | None) -> Listing:
    """`own` is the job that is to read them."""
    if spec.frame:
        return Listing([FramePipe(spec.frame)])
    format = spec.options.get("input_format")
    listing, unseen = Listing(is_open_to_documents=not format), UNSEEN_DOCUMENTS if format == DOCUMENT else UNSEEN
    is_output, outputs = _output_test(own), 0
    for name in dict.fromkeys(map(local_form, spec.inputs)):
        if name == "-" or _is_pipe(name):
            listing.inputs.append(Pipe(STANDARD_INPUT, None) if name == "-" else Pipe(shown_name(name), name))
            continue
        missing = folder = None
        try:
            gathered, folder = _gather(name, unseen)
        except FileNotFoundError as error:
            gathered, missing = None, f"Check the URL ({error})" if is_url(name) else "Check the path"
        if gathered is None:
            files = [File(name, name) if is_url(name) else local_files.named(name)]
        else:
            listing.gathered = True
            files = sorted((each for each in gathered.files if not CHECKPOINT.search(each.name)), key=_natural)
            if own and own.holds_a_job():
                files = [each for each in files if not is_output(each)]
            if folder is not None:
                files = _data_files(_seen(files, folder, unseen), format, own, listing.passed_over)
                if len(examples := _one_of_each_kind(files)) > 1:
                    listing.mixed[shown_name(name)] = examples
            _note_unreadable(gathered, listing, bool(format) or folder is None)
            is_a_stray_checkpoint = len(spec.inputs) > 1 and CHECKPOINT.search(f"{name}/")  # from a shell pattern
            listing.empty += [] if files or is_a_stray_checkpoint else [shown_name(name)]
        for file in files:
            if is_output(file):  # a shell pattern matches it from the job's second run on
                outputs += 1
                continue
            if (gathered or len(spec.inputs) > 1) and (_is_lock(file) or (own and _is_export(file, [own], own))):
                listing.passed_over.append(shown_name(file.name))
                continue
            if file.has_checkpoint:
                _require_finished(file)
            is_workbook = folder is not None and not format and _is_workbook(file)
            listing.inputs.append(Found(shown_name(file.name), file.location, missing, is_workbook))
    if own and outputs and not (listing.inputs and own.holds_a_job()):
        raise Refusal(f"{own.name} is the job's own output, and cannot be its input too. Choose another with -o")
    _number_namesakes(listing.inputs, own)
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


def _number_namesakes(inputs: list[Found | Pipe], own: JobFolder | None) -> None:
    """URLs such as ?page=1 and ?page=2 are shown alike. Those that the job knows keep their numbers."""
    urls = {each.location: each.name for each in inputs if isinstance(each, Found) and is_url(each.location)}
    shared = {name for name, times in Counter(urls.values()).items() if times > 1}
    names: dict[str, str] = {}
    with suppress(Refusal):  # it is left for the run to explain
        if shared and own and (manifest := Manifest.load(own)):
            names = {source.path: source.name for source in manifest.inputs.sources if source.path in urls}
    taken, numbers = set(names.values()), {name: count(1) for name in shared}
    for at, each in enumerate(inputs):
        if isinstance(each, Found) and each.name in shared:
            while each.location not in names:
                if (name := numbered(each.name, next(numbers[each.name]))) not in taken:
                    names[each.location] = name
            inputs[at] = each._replace(name=names[each.location])


def _is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def _gather(name: str, unseen: tuple[str, ...]) -> tuple[Gathered | None, str | None]:
    """The files of a folder or a pattern, and its path if it is a folder. A plain file gives neither."""
    if is_url(name):
        from infer.jobs.formats import remote

        urls, folder, closed = remote.files_at(name)
        if urls == [name] and folder is None:
            return None, None
        seen = (url for url in closed if not local_files.is_unseen(base_name(url), unseen))
        unreadable = [Unreadable(url, f"cannot list {shown_name(url)}: Permission denied") for url in seen]
        return Gathered([File(url, url) for url in urls], unreadable), folder
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return local_files.in_folder(path, unseen), path
    if os.path.exists(path):
        return None, None
    if not _is_pattern(name):
        raise FileNotFoundError
    return local_files.matching(path), None


def _seen(files: list[File], folder: str, unseen: tuple[str, ...]) -> list[File]:
    if not is_url(folder):  # a local folder's unseen files are not even listed
        return files
    paths = (file.name.removeprefix(folder).partition("::")[0].split("/") for file in files)
    return [file for file, path in zip(files, paths, strict=True) if not any(x.startswith(unseen) for x in path)]


def _data_files(files: list[File], format: str | None, own: JobFolder | None, passed_over: list[str]) -> list[File]:
    """Of those in a folder. `format` is --input-format."""
    jobs = [JobFolder(Path(file.location)) for file in files if file.has_checkpoint] + ([own] if own else [])
    exporters, taken = [job for job in jobs if job.exports.is_dir()], []
    is_beside_the_data = (_BESIDE_DOCUMENTS if format == DOCUMENT else _ABOUT_THE_DATA).fullmatch
    for file in files:
        base = base_name(file.name)
        is_data = (format or _kind(base)[0] in EXTENSIONS) and not file.is_special and not is_beside_the_data(base)
        if is_data and not file.has_checkpoint and not _is_export(file, exporters, own):
            taken.append(file)
        else:
            passed_over.append(shown_name(file.name))
    return taken


def _is_workbook(file: File) -> bool:
    return EXTENSIONS.get(_kind(base_name(file.name))[0]) in WORKBOOKS


def _is_lock(file: File) -> bool:
    """Excel keeps one beside each workbook that is open."""
    return base_name(file.name).startswith("~$") and _is_workbook(file)


def _is_export(file: File, jobs: list[JobFolder], own: JobFolder | None) -> bool:
    """Of one of those jobs. One that the `own` job has taken for input stays so."""
    may_be = file.location.lower().endswith(OUTPUT_EXTENSIONS) and not is_url(file.location)
    if not (may_be and any(job.export_note(Path(file.location)).exists() for job in jobs)):
        return False
    with suppress(Refusal):  # it is left for the run to explain
        if own and (manifest := Manifest.load(own)):
            return all(source.path != file.location for source in manifest.inputs.sources)
    return True


def _is_a_markdown_document(name: str) -> bool:
    """A data set has its README.md too."""
    return extension_of(name) in MARKDOWN and not base_name(name).lower().startswith(("readme", "licen"))


def _note_unreadable(gathered: Gathered, listing: Listing, any_extension: bool) -> None:
    """A broken link matters if its name is that of data, or may be that of a folder."""
    for location, message, link in sorted(gathered.unreadable, key=lambda each: each.message):
        listing.unreached.append(location)
        if link is None or any_extension or extension_of(link) in (*EXTENSIONS, ""):
            listing.unreadable.append(shown_name(message))
        else:
            listing.passed_over.append(shown_name(link))


def _one_of_each_kind(files: list[File]) -> list[str]:
    kinds: dict[tuple[str, str], str] = {}
    for file in files:
        kinds.setdefault(_kind(base_name(file.name)), file.name)
    return list(map(shown_name, kinds.values()))


def _kind(base: str) -> tuple[str, str]:
    """Its format's extension, and its last one."""
    return _kind_by_ending(base.partition(".")[2])


@lru_cache(256)
def _kind_by_ending(ending: str) -> tuple[str, str]:
    return extension_of(f"name.{ending}"), Path(f"name.{ending}").suffix.lower()


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _output_test(own: JobFolder | None) -> Callable[[File], bool]:
    """Whether a file is the output of this very job, under any name."""
    if own is None:
        return lambda file: False
    if own.output.exists() and not own.output.is_file():
        raise Refusal(f"{own.name} is not a regular file. Name a file with -o")
    path, inode = str(own.output), own.output.stat().st_ino if own.output.exists() else -1
    return lambda file: file.location == path or (file.inode == inode and os.path.samefile(file.location, path))


def _require_finished(output: File) -> None:
    name, job = shown_name(output.name), JobFolder(Path(output.location))
    if job.holds_a_job() and not _has_finished(job):
        raise Refusal(
            f"{name} is the output of a job that has not finished. Finish it with `infer resume {name}`, or take "
            f"a copy of what it has with `infer export {name} COPY.jsonl`"
        )


def _has_finished(job: JobFolder) -> bool:
    last_run = RunSummary.read(job.summary)
    return last_run is not None and last_run.status.state == "finished"


def _is_pipe(name: str) -> bool:
    """/dev/stdin may also be a file that the shell has opened, under a name that means nothing to a later run."""
    if is_url(name) or not os.path.exists(name) or os.path.isdir(name):
        return False
    return not os.path.isfile(name) or name.startswith(("/dev/stdin", "/dev/fd/"))


def _natural(file: File) -> tuple[list[int | str], str]:
    """part-2 comes before part-10."""
    pieces: list[int | str] = list(_NUMBER.split(file.name))
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, file.name
