"""Standard input and other pipes, of which a job keeps a copy."""

import gzip
import os
import pty
import subprocess

import pytest

from support.command import wait_for
from support.inline import NO_ENGINE

OPTIONS = ("-o", "out.jsonl", "--max-tokens", 2, "--template", "Say {{ word }}")


def piped_inline(job, text, *more, **options):
    return job.infer_inline("run", "-", "-m", job.model, *OPTIONS, *more, input=text, **options).stderr


def copies(job):
    return [path.read_text() for path in job.folder.glob("out.jsonl.job/piped-*")]


def test_standard_input_resumes_grows_and_is_refused_when_it_differs(job):
    table = "id;word\n007;a\n008;b\n"
    assert "standard input is read as csv" in piped_inline(job, table, "--limit", 1)
    job.infer_inline("resume", "out.jsonl")
    assert [record["id"] for record in job.records("out.jsonl")] == ["007", "008"]
    log = job.infer("run", "-", "-m", job.model, *OPTIONS, input=table, faults={"load_delay": "no engine may load"})
    assert "Finished 2 rows" in log.stderr
    assert "nothing came from standard input" in piped_inline(job, "", machinery=NO_ENGINE)
    assert "the input has changed" in piped_inline(job, table.replace("a\n", "z\n"), expect=2)
    assert copies(job) == [table]
    assert "standard input line 4" in piped_inline(job, table + "009;\n", expect=3)
    assert (len(job.records("out.jsonl")), copies(job)) == (3, [table + "009;\n"])
    piped_inline(job, "other\n", "--overwrite")
    assert ([record["input"] for record in job.records("out.jsonl")], copies(job)) == ([{"word": "other"}], ["other\n"])


def test_a_pipe_that_is_cut_off_by_a_signal_is_never_taken_for_whole(job):
    process = job.spawn(["run", "-", "-m", job.model, *OPTIONS], stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    print("a", file=process.stdin, flush=True)
    wait_for(lambda: list(job.folder.glob("out.jsonl.job/.piped-*")))
    process.terminate()
    log = process.communicate()[1]
    assert (process.returncode, copies(job)) == (75, [])
    assert "infer run -" in log
    assert "no whole copy of standard input" in job.infer_inline("resume", "out.jsonl", expect=2).stderr


@pytest.mark.parametrize(
    ("content", "first"),
    [(b"Hello, you\nBye, you\n", "Hello, you"), (b'"a"\n"b"\n', "a"), (gzip.compress(b'[{"prompt": "a"}, "b"]'), "a")],
    ids=["text", "jsonl", "gzip"],  # gzip holds the time, and each worker must name the tests alike
)
def test_check_tells_the_format_of_any_pipe(job, content, first):
    theirs, ours = os.pipe()
    os.write(ours, content)
    os.close(ours)
    report = job.infer_inline("check", f"/dev/fd/{theirs}", "-m", job.model).stdout
    os.close(theirs)
    assert "2 good" in report
    assert f"<|user|>{first}<|end|>" in report


def test_a_terminal_is_not_waited_on(job):
    ends = pty.openpty()
    assert "is a terminal" in job.infer("run", "-", "-m", job.model, *OPTIONS, stdin=ends[1], expect=2).stderr
    assert list(job.folder.iterdir()) == []
    for end in ends:
        os.close(end)
