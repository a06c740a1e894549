"""A row that lacks a bracket or a quote spoils only itself, and a growing file's settled rows never change."""

import contextlib
import csv
import io
import json
import os
import random
import re
import textwrap

import pytest

from infer.engine.core.errors import BadRow, Refusal
from infer.jobs.core import json_values
from infer.jobs.formats import csv_rows, json_stream, reader_for
from infer.jobs.formats.detect import format_of
from infer.jobs.formats.interface import InputFile

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 6))
TEXTS = ["Hi", "café 😀", 'say "no" twice', "Dear Sir,\nwell, no.\n\nBye", "{[", "a, b; c", "prompt", "x\nprompt\ny"]


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    file = InputFile(path.name, str(path), prompt_columns=("prompt", "messages"))
    file = file._replace(format=format_of(file))
    return list(reader_for(file.format).read(file, 0))


def values(rows):
    """None stands for a bad row."""

    def value(row):
        try:
            return None if row.problem else json_values.parse_row(row.data)
        except BadRow:
            return None

    return list(map(value, rows))


def nested_rows(rng):
    extras = [{}, {"tags": ["a", "b"]}, {"turns": [{"prompt": "inner"}, {"prompt": "too"}]}, {"meta": {"a": 1}, "z": 2}]
    return [{"id": n, "prompt": rng.choice(TEXTS)} | rng.choice(extras) for n in range(rng.randint(4, 6))]


def on_a_line(row):
    return json.dumps(row, ensure_ascii=False)


def indented(row):
    return json.dumps(row, indent=2, ensure_ascii=False)


LAYOUTS = {
    "lines": (on_a_line, lambda texts: "\n".join(texts) + "\n"),
    "lines with commas": (on_a_line, lambda texts: ",\n".join(texts) + ",\n"),
    "array of lines": (on_a_line, lambda texts: "[\n" + ",\n".join(texts) + "\n]\n"),
    "indented array of lines": (on_a_line, lambda texts: "[\n  " + ",\n  ".join(texts) + "\n]"),
    "hanging array of lines": (on_a_line, lambda texts: "[" + ",\n ".join(texts) + "]\n"),
    "series": (indented, lambda texts: "\n".join(texts) + "\n"),
    "indented array": (indented, lambda texts: "[\n" + textwrap.indent(",\n".join(texts), "  ") + "\n]\n"),
}


def lacking_a_mark(text):
    """Each way to lose one bracket or quote of the JSON's own."""
    for found in re.finditer(r'"(?:[^"\\]|\\.)*"|[{}\[\]]', text):
        for at in {found.start(), found.end() - 1}:
            yield text[:at] + text[at + 1 :]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_json_row_that_lacks_a_bracket_or_a_quote_spoils_only_itself(tmp_path, layout):
    dump, join = LAYOUTS[layout]
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        rows = nested_rows(rng)
        at = rng.choice([0, 1, len(rows) - 1])
        texts = list(map(dump, rows))
        for bad in rng.sample(list(lacking_a_mark(texts[at])), 8):
            content = join([*texts[:at], bad, *texts[at + 1 :]])
            assert values(read(tmp_path / "in.json", content)) == [*rows[:at], None, *rows[at + 1 :]], content


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "unnamed", "in.txt"])
@pytest.mark.parametrize("at", [0, 1, 4])
def test_any_piece_of_a_line_spoils_one_row(tmp_path, name, at):
    rows = [{"id": n, "prompt": "Hi"} for n in range(4)]
    line = '{"id": 9, "m": [{"prompt": "in"}, {}], "t": ["a", "b"]}'
    pieces = [piece for cut in range(1, len(line), 1 + 36 // ROUNDS) for piece in (line[:cut], line[cut:])]
    for piece in [*pieces, "[", "[1]", "[INFO] ready", '[{"prompt": "a"},', 'He said "hi" there', "}", "]"]:
        lines = list(map(json.dumps, rows))
        lines.insert(at, piece)
        found = values(read(tmp_path / name, "\n".join(lines) + "\n"))
        assert not isinstance(found.pop(at), dict | str), piece
        assert found == rows, piece


def test_in_an_array_on_one_line_a_bad_row_takes_no_other_along(tmp_path):
    for seed in range(ROUNDS):
        rows = nested_rows(random.Random(seed))
        texts = list(map(on_a_line, rows))
        for at in (0, 2):
            for bad in lacking_a_mark(texts[at]):
                content = "[" + ", ".join([*texts[:at], bad, *texts[at + 1 :]]) + "]"
                with contextlib.suppress(Refusal):
                    assert values(read(tmp_path / "in.json", content)) == [*rows[:at], None, *rows[at + 1 :]], content


def test_rows_with_no_indentation_are_told_apart_by_their_brackets(tmp_path):
    rows = [{"id": n, "turns": [{"prompt": "inner"}, {"prompt": "too"}]} for n in range(3)]
    content = json.dumps(rows, indent=0)
    assert values(read(tmp_path / "in.json", content)) == rows
    assert values(read(tmp_path / "in.json", content.replace('"too"', '"too', 1))) == [None, *rows[1:]]
    assert values(read(tmp_path / "in.json", content.replace("]\n}", "]\n", 1))) == [None, *rows[1:]]
    with pytest.raises(Refusal, match="line 2: the row that begins"):
        read(tmp_path / "in.json", content.replace("]\n}", "}", 1))


ONE, TWO = {"prompt": "a"}, {"prompt": "b"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (json.dumps([ONE, TWO], indent=1)[:-1], [ONE, TWO, None]),
        (json.dumps([ONE, TWO], indent=1)[:-8], [ONE, None]),
        (json.dumps([ONE, TWO])[:-4], [ONE, None]),
        (json.dumps([ONE]) + json.dumps([TWO]), [ONE, TWO]),
        ("```json\n" + json.dumps([ONE, TWO], indent=1) + "\n```\n", [None, ONE, TWO, None]),
        ("[\n" + "".join(json.dumps(row) + "\n" for row in [ONE, TWO] * 3) + "]\n", [ONE, TWO] * 3),
        ('[ {\n  "prompt" : "a"\n}, {\n  "prompt" : "x\n}, {\n  "prompt" : "b"\n} ]', [ONE, None, TWO]),
        ('{\n  "prompt": "raw\nbreak",\n  "id": 1\n}\n{\n  "prompt": "b"\n}\n', [None, TWO]),
        ('[\n"a",\n{"id: 1, "m": [{"t": "\\"d\\""}], "z": {"x": [1]}}\n]', ["a", None]),
        ('[\n{"id: 1, "m": [{"t": "\\"d\\""}]},\n"b"\n]', [None, "b"]),
        ('[\n"a",\n"torn,\n"c"\n]', ["a", None, "c"]),
    ],
)
def test_an_array_gives_all_its_whole_rows(tmp_path, content, expected):
    assert values(read(tmp_path / "in.json", content)) == expected


def table_lines(rows, **dialect):
    def line(cells):
        csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerow(cells)
        return text.getvalue()

    return line(rows[0].keys()), [line(row.values()) for row in rows]


def flat_rows(rng, columns):
    return [{c: f"r{n}" if c == "id" else rng.choice(TEXTS) for c in columns} for n in range(rng.randint(4, 6))]


@pytest.mark.parametrize(
    "columns", [["id", "prompt"], ["id", "prompt", "note"], ["prompt", "id"], ["note", "prompt", "id"]], ids=",".join
)
@pytest.mark.parametrize("fault", ["never closed", "not doubled"])
def test_a_table_row_whose_quotes_are_wrong_spoils_only_itself(tmp_path, columns, fault):
    for seed in range(5 * ROUNDS):
        rng = random.Random(seed)
        rows = flat_rows(rng, columns)
        at = rng.choice([0, 1, len(rows) - 1])
        rows[at] = {column: {"id": "x1", "prompt": "CELL", "note": "x"}[column] for column in columns}
        header, lines = table_lines(rows, delimiter=rng.choice(",;"), quoting=rng.choice([0, csv.QUOTE_ALL]))
        if fault == "never closed":
            cell = '"' + rng.choice(["Hi", "Dear Sir,\nwell, no.\n\nBye"])
        else:
            cell = rng.choice(['"Dear Sir,\nI said "no" to you\nwell, no.\nBye"', '"I said "no" to\nyou, Sir\nBye"'])
        lines[at] = re.sub('"?CELL"?', cell, lines[at])
        content = header + "".join(lines)
        assert values(read(tmp_path / "in.csv", content)) == [*rows[:at], None, *rows[at + 1 :]], content


MANY = "".join(f"{name}, hello\n" for name in "abcdefghijklmnopqrstuvwxy")


@pytest.mark.parametrize(
    ("above", "bad", "below"),
    [
        ("name,prompt,stars\n", 'Ann,"Fine.\n', "Bob,ok,3\nCy,ok,3\n"),
        ("name,prompt,stars\n", 'Ann,"Fine.\n', 'Bob,"Good.\n\nAgain, yes",3\n'),
        ("name,prompt,stars\n", 'Ann,"Fine.\nAgain, yes,3\n', "Bob,ok,3\n"),
        ("name,prompt\n", 'Ann,"Dear.\nI paid 1,000 for it\n', "Bob,ok\n"),
        ("name,prompt\nann, a\n", 'bob,"b\n', "cy, hello\ndi, there\n"),
        ("name,prompt\n", 'bob,"b\n', MANY),
        ("name,prompt\n", 'R2D2,"b\n', 'cy,"Hi, you"\ndi,d\n'),
        ("prompt,topic\n", '"Fine.\n', '"One\ntwo",cat\nok,cat\n'),
        ("prompt,topic\n", '"Dear Sir,\nBye,cat\n', "ok,cat\n"),
        ("prompt,topic\n", '"Well\n""No,"" he said\nBye,cat\n', "ok,cat\n"),
        ("prompt,topic\n", '"a 5" nail\nand more",cat\n', "ok,cat\n"),
        ("prompt\ttopic\n", '"a 5" nail\nand more"\tcat\n', "ok\tcat\n"),
        ("prompt,answer\n", '"Hi, you,\n', "ok,\nfine,\n"),
        # These may hold a row too, which is why the error names their lines.
        ("prompt,topic\n", '"Line one\nLine two,cat\n', "ok,cat\n"),
        ("name,prompt\nann,a\n", 'bob,"Dear Sir\nwell, no\nyes, sir\n', ""),
        ("id,prompt\n", '1,"open\n2,b\nA line\nAnother\n', '3,"next"\n'),
        ("id,prompt\n", '1,"open\n2,he is 5",tall\n', "3,c\n"),
    ],
)
def test_a_bad_row_of_a_table_names_its_lines_and_leaves_the_others_as_they_were(tmp_path, above, bad, below):
    rows, first = read(tmp_path / "in.csv", above + bad + below), above.count("\n") + 1
    others = list(csv.DictReader(io.StringIO(above + below), delimiter="\t" if "\t" in above else ","))
    others = [{name: cell or None for name, cell in row.items()} for row in others]
    assert values(rows) == [*others[: first - 2], None, *others[first - 2 :]]
    last = (above + bad).count("\n")
    assert (f"lines {first} to {last} are taken" in rows[first - 2].problem.message) == (last > first)


def test_a_table_whose_every_row_is_bad_is_not_searched_anew_for_each():
    lines = iter(['bob,"{"a": "b"}"\n'] * 100)
    assert next(iter(csv_rows.TableSplitter(lines, ",", False, 2, 2))).lines_read == 1
    assert len(list(lines)) == 98


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "id,prompt\n1,a\n2,LONG\n3,b\n"),
        ("in.csv", 'id,prompt\n1,a\n2,"LONG\nwell, no\n"\n3,b\n'),
        ("in.csv", 'id,prompt\n1,a\n2,"Dear Sir,\nLONG"\n3,b\n'),
        ("in.csv", 'id,prompt\n1,a\n2,"' + "well, no\n" * 50 + '"\n3,b\n'),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt": "LONG"},\n{"prompt": "b"}\n]'),
        ("in.json", json.dumps([ONE, {"prompt": "LONG", "turns": [ONE]}, TWO], indent=1)),
    ],
)
def test_an_overlong_row_spoils_only_itself(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(csv_rows, "LONGEST_ROW", 100)
    monkeypatch.setattr(json_stream, "LONGEST_ROW", 100)
    rows = read(tmp_path / name, content.replace("LONG", "x" * 3_000_000))
    assert [row and row["prompt"] for row in values(rows)] == ["a", None, "b"]
    assert len(rows[1].data) < 100


def growing_file(rng, kind):
    if kind in LAYOUTS:
        dump, join = LAYOUTS[kind]
        texts = list(map(dump, nested_rows(rng)))
        if rng.random() < 0.6:
            at = rng.randrange(1, len(texts))
            cut = texts[at][: rng.randrange(1, len(texts[at]))]
            texts[at] = rng.choice([cut, rng.choice(list(lacking_a_mark(texts[at])))])
        return rng.choice(["in.jsonl", "in.json", "unnamed"]), join(texts)
    if kind == "array on one line":
        return "in.json", on_a_line(nested_rows(rng))
    if kind == "text":
        return rng.choice(["in.txt", "unnamed"]), "".join(f"Say {rng.choice(TEXTS[:3])}\n" for _ in range(5))
    rows = flat_rows(rng, rng.choice([["prompt"], ["id", "prompt"], ["prompt", "id", "note"]]))
    rows[1]["prompt"] = rng.choice([*TEXTS, "a\nid,prompt,messages\n1,2,3\n4,5,6"])
    header, lines = table_lines(rows, delimiter=rng.choice(",;\t|"), quoting=rng.choice([0, csv.QUOTE_ALL]))
    if rng.random() < 0.4:
        lines[-2] = "".join(lines[-2].rsplit('"', 1))
    if len(rows[0]) > 1 and rng.random() < 0.3:
        return "in.csv", rng.choice(["Prompt\n\n", "March\n"]) + header + "".join(lines)
    return rng.choice(["in.csv", "unnamed"]), header + "".join(lines)


@pytest.mark.parametrize("kind", [*LAYOUTS, "array on one line", "text", "table", "another table"])
def test_only_rows_marked_unterminated_change_as_a_file_grows(tmp_path, kind):
    compared = 0
    for seed in range(ROUNDS):
        rng = random.Random(f"{kind} {seed}")
        name, text = growing_file(rng, kind)
        content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        settled = []
        for size in [*sorted(rng.sample(range(len(content)), min(ROUNDS, len(content)))), len(content)]:
            try:
                rows = read(tmp_path / name, content[:size])
            except Refusal:
                if settled:
                    raise
                continue
            assert [(row.place, row.data) for row in rows[: len(settled)]] == settled, content[:size]
            compared += len(settled)
            settled = [(row.place, row.data) for row in rows if not row.unterminated]
            assert not any(row.unterminated for row in rows[: len(settled)])
    assert compared or kind == "array on one line"
