"""Points to --input-format document where files that would be read line by line look like documents."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

from infer.engine.core.errors import Refusal
from infer.jobs.core.options import in_a_new_job
from infer.jobs.core.status import Observer
from infer.jobs.formats import AS_DOCUMENTS, streams
from infer.jobs.formats.interface import InputFile
from infer.jobs.formats.prose import Likeness, likeness_of

_SEVERAL_FILES, _MOST_FILES = 3, 16
_HEAD = 1 << 14  # bytes of each


def tell_of_documents(files: Sequence[InputFile], observer: Observer, *, may_refuse: bool) -> None:
    """`files` are new to the job. A refusal advises --input-format text, so it is only for files that all are that."""
    texts = [file for file in files if file.format == "text"]
    sample = texts[:: len(texts) // _MOST_FILES + 1]
    heads = list(map(_head_of, sample))
    each = list(map(likeness_of, heads))
    if (likeness := _of_all(heads, each)) < Likeness.LIKELY:
        return
    problem = f"{sample[each.index(max(each))].name} looks like a document, but each of its lines is read as a prompt"
    if likeness is Likeness.PLAIN and may_refuse and len(texts) == len(files):
        raise Refusal(f"{problem}. {AS_DOCUMENTS}. For a row for each line, add --input-format text")
    observer.warning(f"{problem}. {in_a_new_job(AS_DOCUMENTS)}")


def _of_all(heads: list[str], each: list[Likeness]) -> Likeness:
    """Several files that agree are a sign in themselves. One document among lists of prompts makes nothing plain."""
    most, lines = max(each, default=Likeness.NONE), [head.count("\n") + 1 for head in heads]
    if 2 * sum(map(bool, each)) <= len(each) or 2 * sum(compress(lines, each)) <= sum(lines):
        return min(most, Likeness.LIKELY)
    if len(each) < _SEVERAL_FILES:
        return most
    are_all_likely = min(each) >= Likeness.LIKELY and all("\n\n" in head.strip() for head in heads)
    return Likeness.PLAIN if are_all_likely else max(most, Likeness.LIKELY)


def _head_of(file: InputFile) -> str:
    with suppress(Refusal), streams.utf8(file) as (stream, _):  # it is left for the run to explain
        return stream.read(_HEAD).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    return ""
