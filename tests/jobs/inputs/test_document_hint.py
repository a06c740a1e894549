"""Which text files are taken for documents."""

import textwrap
from pathlib import Path

import pytest

from infer.engine.core.errors import Refusal
from infer.jobs.formats.interface import InputFile
from infer.jobs.inputs.document_hint import tell_of_documents
from support.fakes import Listener

SAMPLES = Path(__file__).parents[3] / "sample_data"
PARAGRAPHS = [
    "The river rises every April when the snow melts, and the lower meadows lie under water for weeks. Farmers move "
    "their herds to the hills and wait for the ground to dry, which it seldom does before the end of May.",
    "By summer the grass stands high again, and nothing but a line of silt on the fences shows where the water was.",
]
UNWRAPPED = "\n\n".join(PARAGRAPHS)
QUESTIONS = [f"A shop sells {n} pens at $1.50 each. {PARAGRAPHS[1]} What does it earn?" for n in range(9)]

# What happens to one such file, and to a folder of three.
TEXTS = {
    "wrapped": ("\n\n".join(textwrap.fill(each, 64) for each in PARAGRAPHS), "refused", "refused"),
    "e-mail": ("From: a@example.com\nSubject: Late order\n\nWhere is it?", "refused", "refused"),
    "letter": ("Hello,\n\nThe parcel is late.\n\nThanks,\nAccounts", "refused", "refused"),
    "bare invoice": ("Invoice 17\nExample Ltd\nTotal: 300 EUR", "refused", "refused"),
    "form": (
        "Report\n======\n\nSite: North\nShift: late\n\nPumps    4\nValves   9\n\nAll is well.",
        "refused",
        "refused",
    ),
    "article": (f"The river in spring\n\n{UNWRAPPED}", "warned", "refused"),
    "minutes": ("Meeting\n\nDate: 4 March\nPresent: sales\n\nThe budget was approved.", "warned", "refused"),
    "passages": (UNWRAPPED, "silent", "warned"),
    **{path.name: (path.read_text(), "refused", "refused") for path in SAMPLES.glob("invoices/*")},
    **{path.name: (path.read_text(), "silent", "silent") for path in SAMPLES.glob("*.txt")},
    "long prompts": ("\n".join(QUESTIONS), "silent", "silent"),
    "blank lines between": ("\n\n".join(QUESTIONS), "silent", "silent"),
    "requests under a title": ("Rivers\n\n" + f"Explain this: {PARAGRAPHS[1]}\n" * 4, "silent", "silent"),
    "posts": (
        "Best coffee of my life at the new place!\n"
        + "".join(f"the train is late again, {n} times this month\n" for n in range(5)),
        "silent",
        "silent",
    ),
    "openings": ("Dear diary,\nParis is\nMy dog is\nYesterday,\nThe best way to learn is", "silent", "silent"),
    "queries": (
        "".join(f"how do i say number {n} in french and in german\n" for n in range(9)),
        "silent",
        "silent",
    ),
    "beginnings": ("The capital of France is\nOnce upon a time,\nIn the beginning,\nTwo and two", "silent", "silent"),
    "tasks": ("Translate: good morning\nSummarize: the news\nExplain: tides\nDefine: osmosis", "silent", "silent"),
    "invoices by the line": ("".join(f"Invoice {n} total 30.00\n" for n in range(5)), "silent", "silent"),
    "one line": (PARAGRAPHS[0], "silent", "silent"),
    "empty": ("", "silent", "silent"),
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", TEXTS)
def test_only_what_is_plainly_a_document_is_refused(tmp_path, name, line_end):
    text, *expected = TEXTS[name]
    (path := tmp_path / "a.txt").write_text(text, newline=line_end)

    def outcome(files):
        try:
            tell_of_documents([InputFile("a.txt", str(path), "text")] * files, told := Listener(), may_refuse=True)
        except Refusal:
            return "refused"
        return "warned" if told.messages else "silent"

    assert [outcome(1), outcome(3)] == expected
