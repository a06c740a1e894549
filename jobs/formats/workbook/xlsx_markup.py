"""Finds the Markup of an .xlsx file's sheets. Tags are matched in any namespace, since strict OOXML has its own."""

import posixpath
from datetime import datetime, timedelta
from functools import cache, cached_property
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from infer.jobs.formats.workbook import notation
from infer.jobs.formats.workbook.markup import PLAIN, Corner, Mark, Markup

_BUILT_IN_FORMATS = {"9": "0%", "10": "0%"} | dict.fromkeys(["14", "15", "16", "17", "22"], "yyyy")  # in essence
_DIGITS = "0123456789"
_TRUE = ("1", "true")


class XlsxMarkup:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._parts = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        self._workbook = self._tree("xl/workbook.xml")
        is_1904 = any(each.get("date1904") in _TRUE for each in self._workbook.iterfind("{*}workbookPr"))
        self._epoch = datetime(1904, 1, 1) if is_1904 else datetime(1899, 12, 30)
        # A library that cannot compute formulas stores 0 for each, and asks the next program to compute them.
        self._has_stand_ins = any(each.get("fullCalcOnLoad") in _TRUE for each in self._workbook.iterfind("{*}calcPr"))

    def of(self, sheet: str) -> Markup:
        markup, row = Markup(), -1
        totals: set[str | None] = set()  # the shared formulas that are
        with self._archive.open(self._parts[self._path_of(sheet)]) as xml:
            for _, element in iterparse(xml):
                if element.tag.endswith("}row"):
                    row = int(element.get("r", row + 2)) - 1
                    self._read_row(element, row, markup, totals)
                    element.clear()
                elif element.tag.endswith("}mergeCell"):
                    first, _, last = element.attrib["ref"].partition(":")
                    markup.merged.append((_corner(first), _corner(last or first)))
        return markup

    def _read_row(self, element: Element, row: int, markup: Markup, totals: set[str | None]) -> None:
        column, filled, last = -1, 0, 0
        for cell in element:
            column = _column(name.rstrip(_DIGITS)) if (name := cell.get("r")) else column + 1
            if len(cell):
                filled, last = filled + 1, column
                if self._may_be_marked(cell) and (mark := self._mark(cell, column, totals)) != PLAIN:
                    markup.marks[row][column] = mark
        if filled:
            markup.add_filled(filled, (row, last))
            if element.get("hidden") in _TRUE:
                markup.hidden.append(range(row, row + 1))

    def _may_be_marked(self, cell: Element) -> bool:
        """A quick look, which spares most cells the closer one."""
        if cell[0].tag.endswith("}f"):
            return True
        format = self._formats.get(cell.get("s", "0"))
        return format is not None and (not notation.is_date(format) or (cell[0].text or "").startswith("-"))

    def _mark(self, cell: Element, column: int, totals: set[str | None]) -> Mark:
        mark, value, is_number = PLAIN, cell.findtext("{*}v"), cell.get("t", "n") == "n"
        if (formula := cell.find("{*}f")) is not None:
            if notation.is_total(formula.text, column) if formula.text else formula.get("si") in totals:
                mark = Mark(is_total=True)
                totals.add(formula.get("si"))
            if (value is None and cell.get("t") != "inlineStr") or (
                is_number and (not value or (value == "0" and self._has_stand_ins))
            ):
                return mark._replace(uncomputed=f"={formula.text or ''}")
        if is_number and value and (format := self._formats.get(cell.get("s", "0"))):
            if notation.is_percentage(format):
                return mark._replace(is_percentage=True)
            if notation.is_code(format):
                return mark._replace(shown=notation.as_code(float(value), format))
            if (datetime.min - self._epoch).days < (days := float(value)) < 0:
                return mark._replace(early_date=self._epoch + timedelta(milliseconds=round(days * 86_400_000)))
        return mark

    @cached_property
    def _formats(self) -> dict[str, str]:
        """Those that show a code, a percentage or a date, by the number of a cell's style."""
        if "xl/styles.xml" not in self._parts:
            return {}
        styles = self._tree("xl/styles.xml")
        own = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
        ids = (style.get("numFmtId", "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
        formats = enumerate(own.get(id_) or _BUILT_IN_FORMATS.get(id_, "") for id_ in ids)
        kinds = notation.is_code, notation.is_percentage, notation.is_date
        return {str(at): format for at, format in formats if any(is_kind(format) for is_kind in kinds)}

    def _path_of(self, name: str) -> str:
        sheet = next(each for each in self._workbook.iterfind("{*}sheets/{*}sheet") if each.get("name") == name)
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        target = next(each for each in self._tree("xl/_rels/workbook.xml.rels") if each.get("Id") == link)
        return posixpath.normpath(posixpath.join("/xl", target.attrib["Target"])).lstrip("/").lower()

    def _tree(self, path: str) -> Element:
        return fromstring(self._archive.read(self._parts[path]))


def _corner(name: str) -> Corner:
    letters = name.rstrip(_DIGITS)
    return int(name.removeprefix(letters)) - 1, _column(letters)


@cache
def _column(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**at for at, letter in enumerate(reversed(letters.upper()))) - 1
