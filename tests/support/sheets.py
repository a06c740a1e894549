"""Tables for the writers of spreadsheets, and LibreOffice to open what they write."""

import io
import shutil
import subprocess

import openpyxl
import pytest

from infer.jobs.formats.table import Column, Table

FORMULAS = [
    "=1+1",
    "+1+1",
    "-1+1",
    "@SUM(1,1)",
    '=HYPERLINK("a","b")',
    " =1+1",
    "\t=1+1",
    "\r=1+1",
    "\n=1+1",
    "\xa0=1+1",
    "\x01=1+1",
    "\0=1+1",
    "\ufeff=1+1",
    "\uff1d1+1",
    "\uff0b1+1",
    "\uff0d1+1",
    "\uff20SUM(1,1)",
    "-5\n+A1",
    "-E5",
    "- milk\n- eggs",
    "=",
]
HARMFUL_PIECES = [
    *("=SUM(1)", "+SUM(1)", "-SUM(1)", "@SUM(1)", "= SUM (1)", "=1+(SUM (1))", "-a b&SUM(1)", "\uff1dSUM(1)"),
    *("=app|'topic'!A1", "-2+3+app|topic!A1", "='other.ods'#$a.A1", "=", "=1&"),
]
_PIECES = [*"=+-@'\",;|\t\r\n _<>&\\0159aé中😀\0\x01\x0b\x1f\x7f\x85\u2028\ufeff\ufffe\uffff", "\r\n", "<r>", "</r>"]
_PIECES += ["_x000D_", "_x0041", "x005F_", "&amp;", "]]>", "{=1}", "true", "sep="]

needs_libreoffice = pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")


def table_of(columns, rows):
    return Table([Column(each) if isinstance(each, str) else each for each in columns], lambda: iter(rows))


def written(writer, columns, rows):
    """The file's bytes, and what the user was told."""
    sink, told = io.BytesIO(), []
    writer.write(sink, table_of(columns, rows), told.append)
    return sink.getvalue(), told


def random_text(random):
    return "".join(random.choices(_PIECES, k=random.randint(1, 6)))


def opened_in_libreoffice(folder, names, separators=None):
    """Each file's sheet, as LibreOffice saves it. Text is imported with spaces trimmed and formulas evaluated."""
    command = ["soffice", f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--headless"]
    if separators:
        codes = "/".join(str(ord(each)) for each in separators)
        command.append(
            f"--infilter=Text - txt - csv (StarCalc):{codes},34,76,1,,1033,false,false,false,false,true,0,true"
        )
    command += ["--convert-to", "xlsx", "--outdir", "opened", *names]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=300)
    return [openpyxl.load_workbook((folder / "opened" / name).with_suffix(".xlsx")).active for name in names]
