"""`infer show` prints the records that are asked for, from whatever state a job is in, and changes nothing."""

import random
import re
import shlex
import shutil
from pathlib import Path

import pytest

from infer.jobs.checkpoint import journal_search
from infer.jobs.checkpoint.journal import line_of
from infer.jobs.checkpoint.journal_index import REASON_BITS, JournalIndex, Outcome
from support.fakes import FAKE_MACHINERY

RELEASED = Path(__file__).parents[1] / "checkpoints" / "format-3"


def show(job, *arguments, **options):
    """The indices that it prints, and its last line."""
    before, page = job.files(), job.infer_inline("show", job.output.name, *arguments, **options).stdout
    assert job.files() == before
    return [int(index) for index in re.findall(r"^== index (\d+)", page, re.MULTILINE)], page.splitlines()[-1]


@pytest.fixture
def mixed(job):
    """Rows 3, 7 and 11 fail, and the others are cut off."""
    job.write({"prompt": "" if number % 4 == 3 else f"row {number}"} for number in range(12))
    return job


@pytest.mark.parametrize("output", ["in.results.jsonl", "out.parquet"])
def test_records_are_chosen_and_the_rest_are_counted(mixed, output):
    mixed.output = mixed.folder / output
    mixed.quick(expect=3)
    assert show(mixed) == (list(range(10)), "2 more records match. Add --rows 12 for all, or --index I for one.")
    assert show(mixed, "--rows", 12) == (list(range(12)), "12 records in all.")
    assert show(mixed, "--errors") == ([3, 7, 11], "3 records ended in error.")
    assert show(mixed, "--errors", "--rows", 2)[1].startswith("1 more record matches.")
    assert show(mixed, "--finish-reason", "length", "--rows", 4)[0] == [0, 1, 2, 4]
    assert show(mixed, "--finish-reason", "stop,repetition") == ([], "No record ended in repetition or stop.")
    assert show(mixed, "--index", 11, "--index", 1)[0] == [1, 11]
    assert show(mixed, "--index", 1, "--errors") == ([], "1 chosen row did not end in error.")


def test_the_summary_points_to_errors_and_cut_answers(mixed):
    errors, cut = (shlex.split(line) for line in re.findall(r"infer (show .*)", mixed.quick(expect=3)))
    assert mixed.infer_inline(*errors).stdout.count("Error (empty_prompt):") == 3
    assert mixed.infer_inline(*cut).stdout.count("[cut off at max_tokens]") == 9


def test_a_retry_takes_the_place_of_the_first_record(job):
    job.write([{"prompt": "a"}, {"question": "b"}])
    job.quick(expect=3)
    job.infer_inline("retry", job.output, "--prompt-field", "question", machinery=FAKE_MACHINERY)
    assert show(job, "--errors") == ([], "No record ended in error.")
    assert show(job) == ([0, 1], "2 records in all.")


def test_a_job_with_a_missing_shard_shows_what_there_is(mixed):
    mixed.quick("--shard", "0/2", "--max-errors", "100%")
    indices, last = show(mixed)
    assert last == f"{len(indices)} records in all, with {mixed.status()['finished']} of 12 rows finished."
    missing = min(set(range(12)) - set(indices))
    assert show(mixed, "--index", missing) == ([], f"The row at index {missing} has not finished.")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["in.results.jsonl", "--index", 12], "the job has 12 rows, and the last has the index 11"),
        (["in.results.jsonl", "--index", -1], "--index must be 0 or more"),
        (["in.results.jsonl", "--finish-reason", "cut"], "must be one of stop, length"),
        (["in.jsonl"], "there is no job at in.jsonl"),
    ],
)
def test_what_cannot_be_shown_is_refused(mixed, arguments, words):
    mixed.quick(expect=3)
    assert words in mixed.infer_inline("show", *arguments, expect=2).stderr


def test_one_row_is_shown_whole(job):
    job.write([{"prompt": "a", "notes": "x" * 2000 + "middle" + "x" * 2000}])
    job.quick()
    pages = [job.infer_inline("show", job.output, *more).stdout for more in ([], ["--whole"], ["--index", 0])]
    assert ["middle" in page for page in pages] == [False, True, True]


@pytest.mark.parametrize("requests", [False, True])
def test_a_results_file_reads_the_same_without_its_checkpoint(mixed, requests):
    if requests:
        bodies = [{"prompt": "a" * (number != 3), "max_tokens": 4} for number in range(12)]
        mixed.write({"custom_id": f"r{n}", "url": "/v1/completions", "body": body} for n, body in enumerate(bodies))
    mixed.quick(expect=3)
    choices = ([], ["--errors"], ["--finish-reason", "length"], ["--index", 4])
    pages = [mixed.infer_inline("show", mixed.output, *each).stdout for each in choices]
    shutil.rmtree(mixed.checkpoint)
    assert [mixed.infer_inline("show", mixed.output, *each).stdout for each in choices] == pages
    assert show(mixed, "--index", 12) == ([], "The row at index 12 is not in this file.")


def test_damage_is_told_and_mended_as_advised(mixed):
    mixed.quick(expect=3)
    (segment,) = mixed.checkpoint.glob("journal/*.log")
    segment.write_bytes(segment.read_bytes().replace(b"row 2", b"row X").replace(b'["record",5,', b'["recxrd",5,'))
    shown = mixed.infer_inline("show", mixed.output.name)
    assert "row X" not in shown.stdout
    assert "2 records are damaged or lost, and cannot be shown. `infer resume in.results.jsonl`" in shown.stderr
    mixed.infer_inline("resume", mixed.output, expect=3)
    assert show(mixed)[0] == list(range(10))


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.iterdir()))
def test_a_released_job_shows_what_it_exports(job, name):
    shutil.copytree(RELEASED / name, job.folder, dirs_exist_ok=True)
    page = job.infer_inline("show", job.output, "--rows", 100).stdout
    job.infer_inline("export", job.output, "copy.jsonl")
    headings = re.findall(r"^== index \d+", page, re.MULTILINE)
    assert headings == re.findall(r"^== index \d+", job.infer_inline("show", "copy.jsonl", "--rows", 100).stdout, re.M)
    assert len(headings) == len(job.records("copy.jsonl")) > 0


@pytest.mark.parametrize("seed", range(20))
def test_the_search_agrees_with_a_replay(tmp_path, monkeypatch, seed):
    """With retries, records that two processes both made, and last lines that are still being written."""
    monkeypatch.setattr(journal_search, "_BLOCK", 200)
    rng, segments = random.Random(seed), [tmp_path / name for name in "abc"]

    def line():
        samples = [(rng.choice(list(REASON_BITS)), None, 1) for _ in range(rng.randint(1, 2))]
        header = Outcome(1, rng.choice([None, "error"]), samples).header(rng.randrange(25), rng.choice([0, 0, 1, 10]))
        return line_of(header, b'[["error"],%d]' % rng.randrange(10**6))

    for path in segments:
        path.write_bytes(b"".join(line() for _ in range(20)) + line()[: -rng.randint(1, 70)])
    reasons, indices = rng.sample(list(REASON_BITS), rng.randint(0, 2)), rng.choice([[], [], [1, 12, 20]])
    replayed, bits = JournalIndex.replay(segments), sum(REASON_BITS[reason] for reason in reasons or REASON_BITS)
    chosen = [each for each in replayed.records() if replayed.reasons[each[0]] & bits and each[0] in (indices or each)]
    replayed.close()
    search = journal_search.JournalSearch(segments, 25, reasons, indices)
    assert (list(search.records()), search.matches) == (chosen, len(chosen))
