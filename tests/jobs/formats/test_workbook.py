"""A workbook as people save it gives the rows of a clean one, or a message that names the cause."""

import gzip
import io
import json
import random
import re
import shutil
import subprocess
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.chart import BarChart
from openpyxl.styles import PatternFill

from infer.engine.core.errors import Refusal
from infer.jobs.formats import reader_for
from infer.jobs.formats.detect import format_of
from infer.jobs.formats.interface import InputFile
from infer.jobs.formats.parquet_types import declared_types
from infer.jobs.formats.workbook import notation
from support.workbooks import by_openpyxl, by_xlsxwriter, edited, ods, ods_text, parts_of, zipped

SAMPLES = Path(__file__).parents[3] / "sample_data"
HEADER = ["id", "product", "stars", "review", "date"]
ROWS = [
    ["001", "kettle", 5, "Two lines,\nof café 😀", date(2025, 1, 6)],
    ["002", "kettle", 2, ' "Total" & <b> ', date(2025, 2, 28)],
    ["110", "boots", 4.5, "plain", None],
]
TABLE = [HEADER, *ROWS]
# Checkpoints hold digests of these bytes.
CLEAN = [
    '{"id":"001","product":"kettle","stars":5,"review":"Two lines,\\nof café 😀","date":"2025-01-06"}'.encode(),
    b'{"id":"002","product":"kettle","stars":2,"review":" \\"Total\\" & <b> ","date":"2025-02-28"}',
    b'{"id":"110","product":"boots","stars":4.5,"review":"plain","date":null}',
]
NOTES = [["About this file"], [], ["Column", "Meaning"], ["id", "The order's"], ["review", "What the customer wrote"]]


class Shelf:
    def __init__(self, folder):
        self.folder, self.told = folder, []

    def file(self, content, name="in.xlsx", wanted=("review",), **hints):
        (path := self.folder / f"{len(list(self.folder.iterdir()))}-{name}").write_bytes(content)
        file = InputFile(name, str(path), prompt_columns=wanted, tell=self.told.append, **hints)
        return file._replace(format=format_of(file))

    def raw(self, *arguments, **hints):
        return list(reader_for((file := self.file(*arguments, **hints)).format).read(file, 0))

    def rows(self, *arguments, **hints):
        return [json.loads(raw.data) for raw in self.raw(*arguments, **hints)]

    def refusal(self, *arguments, **hints):
        with pytest.raises(Refusal) as caught:
            self.raw(*arguments, **hints)
        return str(caught.value)


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path)


def changed(change, rows=TABLE):
    return by_openpyxl(rows, lambda workbook: change(workbook["Data"]))


def setting(**cells):
    def change(sheet):
        for name, value in cells.items():
            sheet[name] = value

    return change


def formatted_to_the_end(sheet):
    for name in ("A5", "D900", "XFD1", "XFD1048576"):
        sheet[name].fill = PatternFill("solid", "FFFF00")


def ids_as_numbers(sheet):
    for (cell,) in sheet["A2:A4"]:
        cell.value, cell.number_format = int(cell.value), "000"


def hide_a_row(sheet):
    sheet.row_dimensions[3].hidden = True


def merge_products(sheet):
    sheet.merge_cells("B2:B3")


def two_tiers(sheet):
    for cells in ("A1:A2", "B1:C1", "D1:D2", "E1:E2"):
        sheet.merge_cells(cells)


def tall_names(sheet):
    for column in "ABDE":
        sheet.merge_cells(f"{column}1:{column}2")


def among_other_sheets(workbook):
    workbook["Old"].sheet_state = "hidden"
    workbook.create_chartsheet("Chart", 0).add_chart(BarChart())


def by_pandas():
    import pandas as pd

    frame = pd.DataFrame(ROWS, columns=HEADER).astype({"date": "datetime64[ns]"})
    frame.to_excel(sink := io.BytesIO(), sheet_name="Data", index=False, startrow=2, startcol=1)
    return sink.getvalue()


def with_totals(workbook, sheet):
    columns = [{"header": name} for name in HEADER]
    columns[0]["total_string"], columns[2]["total_function"], columns[3]["total_function"] = "Σ", "average", "count"
    sheet.add_table("A1:E5", {"columns": columns, "total_row": True})


STRICT = [
    (r"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/", r"purl.oclc.org/ooxml/\1/"),
    (r'(<c r="E2"[^>]*)><v>\d+', r'\1 t="d"><v>2025-01-06'),
]
VARIANTS = {
    "openpyxl": lambda: by_openpyxl(TABLE),
    "shared strings": lambda: by_xlsxwriter(TABLE),
    "inline strings": lambda: by_xlsxwriter(TABLE, constant_memory=True),
    "pandas": by_pandas,
    "rich text": lambda: changed(setting(D4=CellRichText("pl", TextBlock(InlineFont(b=True), "ain")))),
    "1904": lambda: by_xlsxwriter(TABLE, date_1904=True),
    "strict": lambda: edited(by_xlsxwriter(TABLE), *STRICT),
    "prefixed tags": lambda: edited(
        changed(ids_as_numbers),
        (r"<(/?)(worksheet|sheetData|row|c|v)\b", r"<\1x:\2"),
        (r'(<x:worksheet xmlns)(="[^"]*")', r"\1\2 xmlns:x\2"),
    ),
    "no cell names": lambda: edited(changed(ids_as_numbers), (r' r="[A-Z]?\d+"', "")),
    "wrong dimension": lambda: edited(by_xlsxwriter(TABLE), ('ref="A1:E4"', 'ref="A1"')),
    "vast dimension": lambda: edited(by_xlsxwriter(TABLE), ('ref="A1:E4"', 'ref="A1:XFD1048576"')),
    "_x000D_": lambda: edited(by_xlsxwriter(TABLE), ("lines,\n", "lines,_x000D_\n")),
    "crlf": lambda: edited(by_xlsxwriter(TABLE), ("lines,\n", "lines,&#13;&#10;")),
    "titles": lambda: by_openpyxl([["Review"], ["Exported:", date(2025, 3, 1)], ["By", "the shop"], [], *TABLE]),
    "merged title": lambda: changed(lambda sheet: sheet.merge_cells("A1:E2"), [["Reviews"], [], *TABLE]),
    "note on the column": lambda: by_openpyxl([["Review", "what the customer wrote"], *TABLE]),
    "two tiers": lambda: changed(
        two_tiers, [["id", "Item", None, "review", "date"], [None, "product", "stars"], *ROWS]
    ),
    "units below the names": lambda: changed(tall_names, [HEADER, [None, None, "1 to 5"], *ROWS]),
    "at C4": lambda: by_openpyxl([[]] * 3 + [[None, None, *row] for row in TABLE]),
    "blanks": lambda: by_openpyxl([each for row in TABLE for each in ([*row[:2], None, *row[2:]], [], [" "])]),
    "formatted to the end": lambda: changed(formatted_to_the_end),
    "padded header": lambda: by_openpyxl([[f" {name}\xa0\n" for name in HEADER], *ROWS]),
    "repeated header": lambda: by_openpyxl([*TABLE[:2], [], HEADER, *TABLE[2:]]),
    "other sheets": lambda: by_openpyxl(
        {"Cover": [["Q1"]], "Notes": NOTES, "Empty": [], "Old": TABLE[:2], "Form": [HEADER], "Data": TABLE},
        among_other_sheets,
    ),
    "formulas": lambda: by_xlsxwriter(TABLE, lambda _, sheet: sheet.write_formula("D4", "=LOWER(F1)", None, "plain")),
    "empty result": lambda: edited(changed(setting(E4='=""')), ('<c r="E4"', '<c r="E4" t="str"')),
    "ids as numbers": lambda: changed(ids_as_numbers),
    "17 digits": lambda: edited(
        by_xlsxwriter(TABLE), (">4.5<", ">4.5000000000000009<"), ('"C2"><v>5', '"C2"><v>4.9999999999999991')
    ),
    "merged cells": lambda: changed(merge_products),
    "hidden row": lambda: changed(hide_a_row),
    "total by formula": lambda: by_openpyxl([*TABLE, [], ["All", None, "=SUM(C2:C4)", "Total:"]]),
    "total by value": lambda: by_openpyxl([*TABLE, ["Grand Total", None, 11.5]]),
    "table with totals": lambda: by_xlsxwriter(TABLE, with_totals),
    "notes below it": lambda: by_openpyxl([*TABLE, [], ["Source: the shop"], ["As of March"]]),
    "a note beside it": lambda: changed(setting(H9="checked")),
    "gzip": lambda: gzip.compress(by_openpyxl(TABLE)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_bytes_of_the_clean_rows(shelf, variant):
    assert [raw.data for raw in shelf.raw(VARIANTS[variant]())] == CLEAN


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@pytest.mark.parametrize("extension", ["xlsx", "ods", "xls"])
def test_so_does_each_once_libreoffice_has_saved_it_again(shelf, tmp_path_factory, extension):
    folder = tmp_path_factory.mktemp("saved")
    names = [name for name in VARIANTS if name not in ("gzip", "formulas", "formatted to the end")]
    if extension == "xls":  # of which only the values are read
        names = [name for name in names if name not in ("ids as numbers", "prefixed tags", "no cell names")]
        names = [name for name in names if name not in ("total by formula", "table with totals")]
    for name in names:
        (folder / f"{name}.xlsx").write_bytes(VARIANTS[name]())
    command = ["soffice", f"-env:UserInstallation=file://{folder}/profile", "--headless", "--convert-to", extension]
    subprocess.run([*command, "--outdir", folder / "out", *folder.glob("*.xlsx")], check=True, capture_output=True)
    found = {name: shelf.raw((folder / "out" / f"{name}.{extension}").read_bytes(), "in") for name in names}
    assert {name: [raw.data for raw in rows] for name, rows in found.items()} == dict.fromkeys(names, CLEAN)


def test_the_sample_has_the_rows_of_its_csv(shelf):
    in_sheet, in_csv = (shelf.rows((SAMPLES / name).read_bytes(), name) for name in ("reviews.xlsx", "reviews.csv"))
    assert [row.pop("date")[:4] for row in in_sheet] == ["2025"] * 8
    assert in_sheet == [row | {"stars": int(row["stars"])} for row in in_csv]


@pytest.mark.parametrize("name", ["IN.XLSX", "in.xlsm", "in.xls", "in.ods", "in.csv", "in.txt", "in.zip", "in"])
def test_the_content_tells_a_workbook(shelf, name):
    assert [raw.data for raw in shelf.raw(by_openpyxl(TABLE), name)] == CLEAN
    assert shelf.rows(ods([["review"], ["Hi"]]), name) == [{"review": "Hi"}]


@pytest.mark.parametrize("text", [b"id;review\n1;Hi\n", b"Title\n\nreview\nHi\n", "review\tid\nHi\t1".encode("utf-16")])
def test_csv_that_is_named_as_a_workbook_is_read_as_csv(shelf, text):
    assert [row["review"] for row in shelf.rows(text, "in.xls")] == ["Hi"]
    assert "in.xls is read as" in shelf.told[0]


@pytest.mark.parametrize(
    ("variant", "places", "notice"),
    [
        ("openpyxl", [2, 3, 4], None),
        ("at C4", [5, 6, 7], None),
        ("titles", [6, 7, 8], "in.xlsx sheet 'Data': the header is row 5"),
        ("repeated header", [2, 5, 6], "in.xlsx sheet 'Data' row 4 repeats the header"),
        ("hidden row", [2, 3, 4], "hidden or filtered out, 1 in all, and the first is row 3. They run"),
        ("total by formula", [2, 3, 4], "row 6 holds totals"),
        ("a note beside it", [2, 3, 4], "row 9 has nothing in the table's columns"),
        ("notes below it", [2, 3, 4], "row 6 is taken for a note"),
        ("other sheets", [2, 3, 4], "those of sheet 'Data'"),
    ],
)
def test_rows_have_the_sheets_numbers_and_what_was_guessed_is_told(shelf, variant, places, notice):
    assert [raw.place for raw in shelf.raw(VARIANTS[variant]())] == places
    assert [notice in each for each in shelf.told] == [True] * bool(notice)


VALUES = [
    (5.0, 5, "int64"),
    (0.1 + 0.2, 0.3, "double"),
    (1234567890123456, 1234567890123456, "int64"),
    (1e21, 1e21, "double"),
    ("5", "5", "string"),
    (True, True, "bool"),
    (datetime(2024, 2, 29), "2024-02-29", "date32[day]"),
    (datetime(2024, 2, 29, 13, 30), "2024-02-29T13:30:00", "timestamp[us]"),
    (datetime(2024, 2, 29, 13, 30, 10, 250_000), "2024-02-29T13:30:10.25", "timestamp[us]"),
    (date(1850, 6, 1), "1850-06-01", "date32[day]"),
    (time(9, 10), "09:10:00", "time64[us]"),
    (timedelta(hours=30), "PT108000S", "duration[us]"),
    ("#N/A", "#N/A", "string"),
]


def test_values_and_their_types(shelf):
    content = by_openpyxl([["review", *(f"c{at}" for at in range(len(VALUES)))], ["Hi", *(each[0] for each in VALUES)]])
    (row,), types = shelf.rows(content), declared_types([reader_for("xlsx").column_types(shelf.file(content))])
    found = [(repr(row[name]), str(types[name])) for name in list(row)[1:]]
    assert found == [(repr(value), type_) for _, value, type_ in VALUES]


@pytest.mark.parametrize(
    ("format", "number", "shown"),
    [
        ("000", 7, "007"),
        ("000", 12345, "12345"),
        (r"00000\-0000", 21340001, "02134-0001"),
        ('"INV-"0000;[Red]0', 12, "INV-0012"),
        (r"\(000\)\ 000\-0000", 5550100, "(000) 555-0100"),
        ("#00", 5, "05"),
        ("000", 1.5, 1.5),
        ("000", -7, -7),
        ("00.00", 7, 7),
        ("#,#00", 7, 7),
        ('0" kg"', 7, 7),
        ("00%", 1, 1),
        ("0.00E+00", 7, 7),
    ],
)
def test_a_number_that_is_padded_with_zeros_is_text_as_shown(shelf, format, number, shown):
    content = changed(lambda sheet: setattr(sheet["A2"], "number_format", format), [["review"], [number]])
    assert shelf.rows(content) == [{"review": shown}]


@pytest.mark.parametrize("write", [by_openpyxl, by_xlsxwriter])
def test_a_formula_with_no_result_and_an_error_are_faults(shelf, write):
    content = write([["review", "length"], ["Hi", "=LEN(A2)"], ['="a"&A2'], ["Fine", 0]])
    assert [row["length"] for row in shelf.rows(content)] == ["=LEN(A2)", None, 0]
    assert "row 2 has a formula with no result" in shelf.told[0]
    assert [list(raw.faults or ()) for raw in shelf.raw(content)] == [["length"], ["review"], []]


def test_a_result_of_zero_stands_where_the_program_computed_it(shelf):
    content = edited(by_xlsxwriter([["review", "n"], ["Hi", "=1-1"]]), (' fullCalcOnLoad="1"', ""))
    assert shelf.rows(content) == [{"review": "Hi", "n": 0}]


def test_a_row_that_only_lacks_its_prompt_is_no_note(shelf):
    rows = [["name", "review"], ["Big kettle"], [], ["001"], [], [None, "Only a prompt"]]
    assert [raw.place for raw in shelf.raw(by_openpyxl(rows))] == [2, 4, 6]


def test_a_row_with_a_prompt_is_no_total(shelf):
    rows = [["review", "n"], ["Total", 1], ["Total rubbish", "=SUM(B2:B2)"], [None, "=SUM(A2:A3)"], [None, 3]]
    assert [raw.place for raw in shelf.raw(by_openpyxl(rows))] == [2, 3, 4, 5]


LIKE_TOTALS = {
    "numbered by a formula": [["id", "a"], [1, "Good"], ["=MAX(A$2:A2)+1", "Average"], ["=MAX(A$2:A3)+1"]],
    "a running sum": [["a", "b"], [1, "=SUM(B$1:B1)+A2"], [2, "=SUM(B$1:B2)+A3"]],
    "the sum on every row": [["a", "all"], ["Sum", "=SUM(T[n])"], ["Mean", "=SUM(T[n])"]],
    "a gap filled with the mean": [["id", "a"], [1, 4], [2, 6], [3, "=AVERAGE(B2:B3)"]],
    "terms": [["a", "b"], ["Mean"], ["Median", "of a list"], ["Count"], ["Total"]],
    "firms": [["a", "revenue", "b"], ["Shell", 5, "x"], ["BP", 6, "y"], ["Total", 7]],
    "a rating": [["rating", "a"], ["Good", "x"], ["Average"], ["Poor", "y"]],
    "names below a gap": [["name", "a"], ["Ann Lee", "x"], [], ["Bo Ray"], ["Cy Day"], ["Di", "y"]],
    "a kind beside an index": [[None, "a", "kind"], [0, "x", "a"], [1, "y", "b"]],
}


@pytest.mark.parametrize("name", LIKE_TOTALS)
def test_a_row_that_only_resembles_a_total_a_note_or_a_header_is_kept(shelf, name):
    rows = LIKE_TOTALS[name]
    places = [raw.place for raw in shelf.raw(by_openpyxl(rows), wanted=("a", "b"))]
    assert places == [number for number, row in enumerate(rows, 1) if row][1:]


@pytest.mark.parametrize("total", [["Total", 11], ["Average", 5.5], ["Count", 2], ["Total", "=SUM(B2:B3)"]])
def test_a_total_in_a_templates_column_is_known_by_its_figure(shelf, total):
    rows = [["a", "n", "b"], ["x", 5, "x"], ["y", 6, "y"], total]
    assert [raw.place for raw in shelf.raw(by_openpyxl(rows), wanted=("a", "b"))] == [2, 3]


def test_subtotals_are_passed_over_among_the_rows(shelf):
    rows = [["shop", "n", "review"], ["N", 1, "x"], ["N Total", "=SUBTOTAL(9,B2:B2)"], ["S", 2, "y"]]
    rows += [["S Total", "=SUBTOTAL(9,B4:B4)"], ["Grand Total", "=SUBTOTAL(9,B2:B4)"]]
    assert [raw.place for raw in shelf.raw(by_openpyxl(rows))] == [2, 4]


@pytest.mark.parametrize(
    "formula", ["SUM(C$2:C9)", "of:=SUM([.C2:.C9])", "ROUND(AVERAGE(C2:C9),1)", "SUBTOTAL(109,T[n])"]
)
def test_a_total_sums_its_own_column(formula):
    assert notation.is_total(formula, 2)
    assert not notation.is_total(formula.replace("C", "D").replace("[n]", "[@n]"), 2)


def test_columns_with_no_name_or_with_a_number_for_one(shelf):
    content = by_openpyxl([[None, "Review\nText", 2024], [0, "Hi", 1], [None, "Ho", None, None, "note"]])
    assert shelf.rows(content, wanted=("review_text",)) == [
        {"column_1": 0, "Review\nText": "Hi", "2024": 1},
        {"Review\nText": "Ho", "2024": None, "column_5": "note"},
    ]


def test_a_cell_that_spells_the_prompts_column_is_data(shelf):
    rows = [["kind", "review"], ["a", "Hi"], [], ["review", "Ho"], ["b", "review"]]
    assert [row["review"] for row in shelf.rows(by_openpyxl(rows))] == ["Hi", "Ho", "review"]
    assert [row["review"] for row in shelf.rows(by_openpyxl([["review"], ["Hi"], ["Review"]]))] == ["Hi", "Review"]


@pytest.mark.parametrize(
    ("above", "header"),
    [([["Review"], []], ["review"]), ([["Review", "What the customer wrote"], ["By", "us"], []], ["review", "id"])],
)
def test_a_note_as_wide_as_the_header_is_none(shelf, above, header):
    assert shelf.rows(by_openpyxl([*above, header, ["Hi"]])) == [dict.fromkeys(header) | {"review": "Hi"}]


def test_ods_cells(shelf):
    styles = (
        '<number:number-style style:name="N1"><number:number number:min-integer-digits="3"/></number:number-style>'
        '<style:style style:name="id" style:data-style-name="N1"/>'
    )
    comment = "<office:annotation><text:p>a comment</text:p></office:annotation>"
    content = ods(
        [
            '<table:table-column table:number-columns-repeated="2"/>'
            '<table:table-column table:default-cell-style-name="id"/>'
            "<table:table-row><table:table-cell/></table:table-row>",
            ["review", "b", "c"],
            ods_text('a</text:p><text:p>b<text:s text:c="2"/><text:span>c</text:span><text:tab/>d<text:line-break/>e'),
            ods_text("same", 'table:number-columns-repeated="3"'),
            f'<table:table-row table:number-rows-repeated="2" table:visibility="filter">'
            f"{ods_text('2x')}</table:table-row>",
            f'<table:table-cell office:value-type="string">{comment}<text:p>Hi</text:p></table:table-cell>'
            '<table:table-cell office:value-type="time" office:time-value="PT30H00M00S"/>'
            '<table:table-cell office:value-type="float" office:value="7"><text:p>007</text:p></table:table-cell>',
            ods_text("top", 'table:number-rows-spanned="2"') + '<table:table-cell table:formula="of:=1+1"/>',
            '<table:covered-table-cell/><table:table-cell office:value-type="percentage" office:value="0.15"/>',
            '<table:table-row table:number-rows-repeated="1048000">'
            '<table:table-cell table:number-columns-repeated="16384"/></table:table-row>',
        ],
        styles,
    )
    rows = shelf.raw(content, "in.ods")
    assert [(raw.place, *json.loads(raw.data).values()) for raw in rows] == [
        (3, "a\nb  c\td\ne", None, None),
        (4, "same", "same", "same"),
        (5, "2x", None, None),
        (6, "2x", None, None),
        (7, "Hi", "PT108000S", "007"),
        (8, "top", "=1+1", None),
        (9, "top", 0.15, None),
    ]
    assert (list(rows[5].faults), rows[6].percentages) == (["b"], ("b",))
    assert "2 in all, and the first is row 5" in shelf.told[0]


def test_a_sheet_is_chosen_by_name_in_any_case_and_even_if_hidden(shelf):
    content = VARIANTS["other sheets"]()
    assert len(shelf.rows(content, sheet=" old")) == 1
    assert "no sheet 'Dat'. Its sheets are: 'Cover', 'Notes'," in shelf.refusal(content, sheet="Dat")
    assert "sheet 'Notes' are: Column, Meaning (row 3)" in shelf.refusal(content, sheet="Notes")


def test_the_sheet_with_most_of_a_templates_columns_is_taken(shelf):
    content = by_openpyxl({"Prices": [["product", "price"], ["kettle", 30]], "Data": TABLE})
    assert [raw.data for raw in shelf.raw(content, wanted=("product", "review"))] == CLEAN


def test_a_workbook_with_no_rows_has_none(shelf):
    assert shelf.rows(by_openpyxl([])) == shelf.rows(by_openpyxl([HEADER])) == []


FAR_ROW = f'<table:table-cell table:number-columns-repeated="16000"/>{ods_text("x")}'
REFUSED = {
    "2 sheets that could be the input: 'A', 'B'.*--sheet": lambda: by_openpyxl({"A": TABLE, "B": TABLE[:2]}),
    r"no column `review`. The columns of sheet 'Data' are: id, text \(row 2\)": lambda: by_openpyxl(
        [["Title"], ["id", "text"], [1, "Hi"]]
    ),
    "Hidden sheets .*: 'Old'": lambda: by_openpyxl({"Notes": NOTES, "Old": TABLE}, among_other_sheets),
    "2 columns named 'id'": lambda: by_openpyxl([["id", "review", "id "], [1, "Hi", 2]]),
    "sheet 'Data' row 6 is the header of another table": lambda: by_openpyxl([*TABLE, [], [*HEADER, "more"], ROWS[0]]),
    "sheet 'Data' has values as far out as XFD1048576,": lambda: changed(setting(XFD1048576="x")),
    "as far out as XFD2 and A5000,": lambda: changed(setting(XFD2="x", A5000="y")),
    "as far out as WQK2 and A5003": lambda: ods(
        [["review"], FAR_ROW, '<table:table-row table:number-rows-repeated="5000"/>', ["x"]]
    ),
    "cut short.*still being written": lambda: by_openpyxl(TABLE)[:-30],
    "is not a workbook": lambda: zipped({"word/document.xml": "<a/>"}),
    "cut short": lambda: b"",
    "locked with a password": lambda: b"\xd0\xcf\x11\xe0" + bytes(1020) + "EncryptedPackage".encode("utf-16-le"),
    "with a password": lambda: bytes.fromhex("d0cf11e0" + "00" * 508 + "0908100000060500" + "00" * 12 + "2f003600"),
    "password. Save a copy": lambda: ods([], manifest="<manifest:encryption-data/>"),
    "a web page": lambda: b"<html><table><tr><td>review",
    "XML. Save it as .xlsx": lambda: (
        b'<?xml version="1.0"?><Workbook xmlns="urn:schemas-microsoft-com:office:spreadsheet">'
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause(shelf, message):
    with pytest.raises(Refusal, match=message):
        shelf.raw(REFUSED[message]())


def damaged(content, rng):
    """In its bytes, or else in its XML."""
    if rng.random() < 0.3:
        at = rng.randrange(len(content))
        return content[:at] + rng.randbytes(2) + content[at + 2 :]
    value = rng.choice(["", "-1", "x", "1e999", "99999999999", "ZZZZZZZZ9", "A0"])
    parts = parts_of(content)
    name = rng.choice([name for name in parts if re.search("sheet|styles|workbook|content", name)])
    start, end = rng.choice([found.span() for found in re.finditer(r'(?<==")[^"]*|(?<=<v>)[^<]*', parts[name])])
    return zipped(parts | {name: parts[name][:start] + value + parts[name][end:]})


def test_a_damaged_workbook_is_read_or_refused(shelf):
    rng, refused = random.Random(0), 0
    sound = [VARIANTS["table with totals"](), changed(merge_products), ods([["review"], FAR_ROW])]
    for _ in range(60):
        try:
            shelf.raw(damaged(rng.choice(sound), rng))
        except Refusal:
            refused += 1
    assert 0 < refused < 60


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_so_is_one_whose_parts_do_not_decompress(shelf, method):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", method) as archive:
        archive.writestr("content.xml", str(list(range(300))))
    assert "damaged" in shelf.refusal(sink.getvalue()[:55] + b"\xff" * 9 + sink.getvalue()[64:], "in.ods")
