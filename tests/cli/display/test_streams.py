"""A job outlives whatever becomes of its standard error."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from infer.cli.display.terminal import TerminalDisplay
from infer.cli.display.writer import BACKLOG, BackgroundWriter
from infer.jobs.core.status import Status

JOB = """
import os, sys
from infer.cli.display import open_display
from infer.jobs.core.status import Status
with open_display("text", False) as display:
    {before}
    for _ in range({lines}):
        display.progress(Status("out.jsonl", "org/model", phase="generating"))
        display.notice("x" * 1000)
    display.summary(Status("out.jsonl", "org/model", state="finished"), "")
print("done", "rich" in sys.modules)
"""


def run_job(stderr, before="pass", lines=300, term="xterm", shell='exec "$@"'):
    command = ["sh", "-c", shell, "sh", sys.executable, "-c", JOB.format(before=before, lines=lines)]
    environment = os.environ | {"TERM": term}
    job = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=environment, timeout=60, check=True)
    return job.stdout.decode().strip()


def test_a_broken_pipe_does_not_end_the_job():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run_job(pipe) == "done False"


@pytest.mark.parametrize(("connect", "uses_rich"), [(os.pipe, False), (pty.openpty, True)])
def test_a_stream_that_nobody_reads_does_not_block_the_job(connect, uses_rich):
    reader, writer = connect()
    with open(reader, "rb"), open(writer, "wb") as stream:
        assert run_job(stream) == f"done {uses_rich}"


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_closed_descriptor_or_a_full_disk_does_not_end_the_job(redirection):
    assert run_job(None, shell=f'exec "$@" {redirection}') == "done False"


def test_a_terminal_that_closes_does_not_end_the_job():
    before = "import pty, sys; reader, writer = pty.openpty(); sys.stderr = open(writer, 'w')\n"
    script = before + JOB.format(before="os.close(reader)", lines=5)
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, env=os.environ | {"TERM": "xterm"})
    assert (job.returncode, job.stdout) == (0, b"done True\n")


def test_the_log_never_lands_in_a_file_that_took_descriptor_two(tmp_path):
    results = tmp_path / "results"
    run_job(subprocess.DEVNULL, before=f"os.close(2); results = open({str(results)!r}, 'w')")
    assert results.read_text() == ""


@pytest.mark.parametrize(("term", "has_escapes"), [("xterm", True), ("dumb", False)])
def test_a_terminal_ends_with_the_summary_and_its_cursor_showing(term, has_escapes):
    reader, writer = pty.openpty()
    with open(writer, "wb") as terminal:
        run_job(terminal, lines=1, term=term)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    assert shown.endswith(b"out.jsonl\r\n")
    assert (b"\x1b[" in shown) == has_escapes
    assert b"\x1b[?25l" not in shown


def test_a_reader_that_returns_gets_the_newest_lines_and_a_count_of_the_lost():
    reader, writer = os.pipe()
    with open(writer, "w") as pipe:
        background = BackgroundWriter(pipe)
    background.describe_loss = lambda lost: f"lost {lost}\n"
    for number in range(10 * BACKLOG):
        background.write(f"{number:>200}\n")
    background.close(timeout=0)
    with open(reader) as pipe:
        lines = pipe.readlines()
    kept = [int(line) for line in lines if not line.startswith("lost")]
    assert len(kept) < 3 * BACKLOG
    assert kept[-1] == 10 * BACKLOG - 1
    assert len(kept) + sum(int(line.split()[1]) for line in lines if line.startswith("lost")) == 10 * BACKLOG


@pytest.mark.parametrize("for_good", [False, True])
def test_a_dashboard_that_has_stepped_aside_comes_back_unless_that_was_for_good(for_good):
    reader, writer = pty.openpty()
    with open(reader, "rb", buffering=0) as screen, open(writer, "w") as terminal:
        display = TerminalDisplay(BackgroundWriter(terminal))
        display.step_aside(for_good=for_good)
        display.progress(Status("out.jsonl", "org/model", phase="generating"))
        display._writer.flush()
        display.close()
        print("end", file=terminal, flush=True)
        shown = b""
        while not shown.endswith(b"end\r\n"):
            shown += screen.read(4096)
    assert (b"org/model" in shown) != for_good
