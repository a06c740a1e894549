"""Finds the Markup of an .ods file's sheets."""

from bisect import bisect_right
from itertools import product
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from infer.jobs.formats.workbook import notation
from infer.jobs.formats.workbook.markup import PLAIN, Mark, Markup

_OFFICE, _TABLE, _STYLE, _NUMBER, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "table", "style", "datastyle", "text")
)
_VALUE_TYPE, _FORMULA = f"{_OFFICE}value-type", f"{_TABLE}formula"
_COLUMNS, _ROWS = f"{_TABLE}number-columns-repeated", f"{_TABLE}number-rows-repeated"
_DEFAULT_STYLE = f"{_TABLE}default-cell-style-name"


def ods_markup(archive: ZipFile) -> dict[str, Markup]:
    """By the sheet's name."""
    styles, found = _Styles(), {}
    if "styles.xml" in archive.namelist():
        styles.add(fromstring(archive.read("styles.xml")))
    sheet = _Sheet(styles)
    with archive.open("content.xml") as xml:
        for _, element in iterparse(xml):
            if (tag := element.tag) == f"{_TABLE}table-row":
                sheet.add_row(element)
                element.clear()
            elif tag == f"{_TABLE}table-column":
                sheet.add_column(element)
            elif tag == f"{_TABLE}table":
                found[element.get(f"{_TABLE}name", "")], sheet = sheet.markup, _Sheet(styles)
                element.clear()
            elif tag == f"{_OFFICE}automatic-styles":
                styles.add(element)
    return found


class _Styles:
    def __init__(self) -> None:
        self.codes: set[str | None] = set()  # the number styles that pad with zeros, and the cell styles that have one

    def add(self, tree: Element) -> None:
        for style in tree.iter(f"{_NUMBER}number-style"):
            if any(map(_pads_with_zeros, style.iterfind(f"{_NUMBER}number"))):
                self.codes.add(style.attrib[f"{_STYLE}name"])
        for style in tree.iter(f"{_STYLE}style"):
            if style.get(f"{_STYLE}data-style-name", style.get(f"{_STYLE}parent-style-name")) in self.codes:
                self.codes.add(style.attrib[f"{_STYLE}name"])


def _pads_with_zeros(number: Element) -> bool:
    is_plain = number.get(f"{_NUMBER}decimal-places", "0") == "0" and number.get(f"{_NUMBER}grouping") != "true"
    return is_plain and int(number.get(f"{_NUMBER}min-integer-digits", 1)) > 1


class _Sheet:
    def __init__(self, styles: _Styles) -> None:
        self.markup = Markup()
        self._codes = styles.codes
        self._row = 0
        self._column_starts = [0]  # of each run of columns, and of what follows the last
        self._column_styles: list[str | None] = [None]

    def add_column(self, element: Element) -> None:
        self._column_starts.append(self._column_starts[-1] + int(element.get(_COLUMNS, 1)))
        self._column_styles.insert(-1, element.get(_DEFAULT_STYLE))

    def add_row(self, element: Element) -> None:
        rows, columns, markup = range(self._row, self._row + int(element.get(_ROWS, 1))), range(0), self.markup
        self._row, filled_before = rows.stop, markup.filled
        for cell in element:
            columns = range(columns.stop, columns.stop + int(cell.get(_COLUMNS, 1)))
            if cell.get(_VALUE_TYPE) or cell.get(_FORMULA) or len(cell):
                markup.add_filled(len(rows) * len(columns), (rows[-1], columns[-1]))
                if (mark := self._mark(cell, columns.start)) != PLAIN:
                    for row, column in product(rows, columns):
                        markup.marks[row][column] = mark
                if (height := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
                    markup.merged.append(((rows.start, columns.start), (rows.start + height - 1, columns.start)))
        if markup.filled > filled_before and element.get(f"{_TABLE}visibility", "visible") != "visible":
            markup.hidden.append(rows)

    def _mark(self, cell: Element, column: int) -> Mark:
        kind, formula = cell.get(_VALUE_TYPE), cell.get(_FORMULA)
        mark = Mark(is_total=True) if formula and notation.is_total(formula, column) else PLAIN
        if formula and not kind and not len(cell):
            return mark._replace(uncomputed="=" + formula.partition("=")[2])
        if kind in ("percentage", "time"):
            return mark._replace(is_percentage=kind == "percentage", is_duration=kind == "time")
        if kind == "float" and self._codes and cell.get(f"{_OFFICE}value", "").isdigit():
            style = cell.get(f"{_TABLE}style-name", self._column_styles[bisect_right(self._column_starts, column) - 1])
            if style in self._codes:
                return mark._replace(shown=cell.findtext(f"{_TEXT}p"))
        return mark
