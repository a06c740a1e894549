"""JSON Lines as different systems save them."""

import pytest

from infer.jobs.formats import jsonl
from infer.jobs.formats.interface import InputFile

LINES = ['{"prompt": "é\u2028\u0085 one"}', "", '"two"', '{"prompt": "😀"}']
TEXT = "\n".join(LINES) + "\n"


def read(tmp_path, content):
    (tmp_path / "in.jsonl").write_bytes(content)
    return list(jsonl.read(InputFile("in.jsonl", str(tmp_path / "in.jsonl")), 0))


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r", " \t\n")),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.rstrip().encode(),
        TEXT.replace('"two"', '\ufeff"two"').encode(),
    ],
)
def test_every_way_of_saving_gives_the_same_rows_and_lines(tmp_path, content):
    assert [row[:2] for row in read(tmp_path, content)] == [
        (n, text.encode()) for n, text in enumerate(LINES, 1) if text
    ]


def test_a_line_past_the_limit_spoils_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "LONGEST_ROW", 100)
    found = read(tmp_path, b'"a"\n"' + b"x" * 3_000_000 + b'"\n"b"\n')
    assert [(row.place, row.problem and row.problem.code) for row in found] == [
        (1, None),
        (2, "row_too_long"),
        (3, None),
    ]
    assert len(found[1].data) < 100
