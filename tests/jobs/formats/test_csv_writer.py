"""CSV and TSV are exact for a program, and hold no formula for a spreadsheet."""

import csv
import io
import json
import re
import unicodedata
from random import Random

import pytest

from infer.jobs.formats import csv_tsv, csv_writer
from infer.jobs.formats.csv_writer import CSV, TSV
from infer.jobs.formats.interface import InputFile
from infer.jobs.formats.table import EXCEL
from support.sheets import FORMULAS, HARMFUL_PIECES, random_text, written

both = pytest.mark.parametrize(("writer", "separator"), [(CSV, ","), (TSV, "\t")], ids=["csv", "tsv"])


def read(data, separator=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=separator, strict=True))


def one_column(values):
    data, told = written(CSV, ["a"], [[value] for value in values])
    return [cell for (cell,) in read(data)[1:]], told


@both
def test_the_bytes(writer, separator):
    rows = [["007", 'say "é"', 0.1 + 0.2], [None, "", -3], [True, {"k": ["é", None]}, 1e-7]]
    expected = '\ufeffID~b~"c d"\r\n"007"~"say ""é"""~0.30000000000000004\r\n~""~-3\r\n'
    expected += 'true~"{""k"": [""é"", null]}"~1e-07\r\n'
    assert written(writer, ["ID", "b", "c d"], rows)[0] == expected.replace("~", separator).encode()


def test_a_formula_gets_an_apostrophe_in_a_header_too_and_that_is_said_once():
    data, (told,) = written(CSV, ["n", "=a"], [[1, text] for text in FORMULAS[:7]])
    assert read(data)[0] == ["n", "'=a"]
    assert "for a formula, in 8 cells of column '=a' (first in row 1 of the sheet)" in told
    assert one_column(FORMULAS)[0] == [f"'{text}" for text in FORMULAS]


def test_numbers_and_harmless_text_are_left_alone():
    texts = ["-5", "+3.2", "-1e-5", "-.5", "-1,234.50", "-3,2", "-12%", " -5 ", "-", "---", "+", "'a", "\ta", "a=b"]
    texts += ["0", "0.5", "a;b", "Buy:\n- milk (2)\n- eggs", "Title\n=====", "2024-01-31", "sep=;"]
    assert one_column(texts) == (texts, [])


@pytest.mark.parametrize("id_", ["007", "4111111111111111", 10**15, -(10**30), "+491701234567", "12E3", "3-4"])
def test_an_id_is_exact_and_its_column_is_named(id_):
    data, (told,) = written(CSV, ["n", "sku"], [[1, "a"], [10**15 - 1, id_]])
    assert data.endswith(f'999999999999999,"{id_}"\r\n'.encode())
    assert "1 cell of column 'sku' (row 3 of the sheet). To keep them, `infer export` to .xlsx" in told


@both
@pytest.mark.parametrize("piece", HARMFUL_PIECES)
def test_a_piece_that_another_separator_would_make_a_harmful_formula_gets_an_apostrophe(writer, separator, piece):
    leads = [";", "\n", "\r", "; ", ';"', ";\n", "\t" if separator == "," else ","]
    data, (told,) = written(writer, ["a"], [[f"a{lead}{piece}"] for lead in [*leads, separator]])
    assert read(data, separator)[1:] == [*([f"a{lead}'{piece}"] for lead in leads), [f"a{separator}{piece}"]]
    assert "apostrophe was put before what a spreadsheet would take for a formula, in 7 cells" in told


@both
def test_ordinary_text_after_a_separator_is_exact(writer, separator):
    texts = ["a\n- item (two)", "a;=b", "a\n- Use print(x)\n+ more!", "x\n= 3 * (4 + 5)\n= 27 eggs (all)", "a\n---"]
    texts += ["a,-5,\t-3(2)", "hi\n@ann (she)", "| a | b |\n|---|---|\nYes!", "a;=\nb", "a\n" + "-(" * 9000]
    data, told = written(writer, ["a"], [[text] for text in texts])
    assert (read(data, separator)[1:], told) == ([[text] for text in texts], [])


def test_a_first_cell_cannot_choose_the_separator():
    assert read(written(CSV, ["SEP=;", "sep=;"], [])[0]) == [["'SEP=;", "sep=;"]]


def test_a_lone_empty_cell_is_still_a_row():
    assert one_column([None, "", "a", None]) == (["", "", "a", ""], [])


def test_a_lone_surrogate_is_replaced_and_said():
    cells, (told,) = one_column(["a\ud83d", ["\udc00"]])
    assert cells == ["a\ufffd", '["\ufffd"]']
    assert "replaced by U+FFFD in 2 cells of column 'a'" in told


def test_a_cell_that_is_too_long_for_excel_is_whole():
    texts = ["a" * 32767, "😀" * 16384]
    cells, (told,) = one_column(texts)
    assert cells == texts
    assert "32,767 characters of 1 cell of column 'a' (row 3 of the sheet)" in told


def test_a_table_that_is_too_large_for_excel_is_whole(monkeypatch):
    monkeypatch.setattr(csv_writer, "EXCEL", EXCEL._replace(rows=2, columns=1))
    assert one_column("ab") == (["a", "b"], [])
    data, told = written(CSV, "ab", [[1, 2]] * 3)
    assert read(data)[1:] == [["1", "2"]] * 3
    assert [each.split(".")[0] for each in told] == [
        "a spreadsheet will show only 2 of the 3 rows",
        "a spreadsheet will show only 1 of the 2 columns",
    ]


def test_a_warning_names_only_the_first_few_columns():
    _, (told,) = written(CSV, "abcdefg", [["007"] * 7])
    assert "7 cells of columns 'a', 'b', 'c', 'd', 'e' and 2 more" in told


def could_be_evaluated(text):
    shown = "".join(each for each in unicodedata.normalize("NFKC", text) if each.isprintable() and each != " ")
    return shown.startswith(tuple("=+-@")) and (shown[0] == "=" or bool(shown[1:].strip("-,0159")))


@both
def test_any_text_comes_back_and_is_no_formula(writer, separator):
    random = Random(0)
    rows = [[random_text(random) for _ in range(3)] for _ in range(1000)]
    for row, cells in zip(rows, read(written(writer, "abc", rows)[0], separator)[1:], strict=True):
        for text, cell in zip(row, cells, strict=True):
            may_gain = "".join("'?" * (each in "=+-@") + re.escape(each) for each in text)
            assert re.fullmatch("'?" * bool(set(text) & set("=+-@")) + may_gain, cell)
            assert not could_be_evaluated(cell)


@both
@pytest.mark.parametrize("names", [["prompt"], ["id", "prompt", "text"]])
def test_it_can_be_the_next_jobs_input(tmp_path, writer, separator, names):
    random = Random(1)
    rows = [[f"x{random_text(random)}".replace("\r", "") for _ in names] for _ in range(300)]
    (path := tmp_path / "table").write_bytes(written(writer, names, rows)[0])
    file = InputFile("table", str(path), "csv" if separator == "," else "tsv", prompt_columns=("prompt",))
    cells = read(path.read_bytes(), separator)[1:]
    assert len(cells) == len(rows)
    assert [json.loads(row.data) for row in csv_tsv.read(file, 0)] == [dict(zip(names, r, strict=True)) for r in cells]
