"""Workbooks as several programs write them, as bytes."""

import io
import re
import zipfile

import openpyxl
import xlsxwriter


def by_openpyxl(sheets, change=lambda workbook: None):
    """`sheets` is a sheet's rows, or those of several by name."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in (sheets if isinstance(sheets, dict) else {"Data": sheets}).items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(workbook)
    workbook.save(sink := io.BytesIO())
    return sink.getvalue()


def by_xlsxwriter(rows, change=lambda workbook, sheet: None, **options):
    workbook = xlsxwriter.Workbook(sink := io.BytesIO(), {"default_date_format": "dd/mm/yyyy"} | options)
    sheet = workbook.add_worksheet("Data")
    for at, row in enumerate(rows):
        sheet.write_row(at, 0, row)
    change(workbook, sheet)
    workbook.close()
    return sink.getvalue()


def zipped(parts):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return sink.getvalue()


def parts_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def edited(content, *substitutions):
    """Each is a pattern and its replacement, and must apply to some part's XML."""
    parts = parts_of(content)
    for pattern, replacement in substitutions:
        before, parts = parts, {name: re.sub(pattern, replacement, xml) for name, xml in parts.items()}
        assert parts != before, pattern
    return zipped(parts)


def ods(rows, styles="", manifest=""):
    """Each row is its XML, or that of its cells, or a list of texts."""
    spaces = {"office": "office", "table": "table", "text": "text", "style": "style", "number": "datastyle"}
    names = " ".join(f'xmlns:{key}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for key, name in spaces.items())
    rows = (row if isinstance(row, str) else "".join(map(ods_text, row)) for row in rows)
    table = "".join(row if "<table:table-row" in row else f"<table:table-row>{row}</table:table-row>" for row in rows)
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": '<manifest:manifest xmlns:manifest="urn:oasis:names:tc:opendocument:xmlns:manifest'
            f':1.0"><manifest:file-entry>{manifest}</manifest:file-entry></manifest:manifest>',
            "content.xml": f"<office:document-content {names}><office:automatic-styles>{styles}"
            f'</office:automatic-styles><office:body><office:spreadsheet><table:table table:name="Data">{table}'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        }
    )


def ods_text(text, attributes=""):
    return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'
