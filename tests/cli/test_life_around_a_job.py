"""A writer appends in arbitrary pieces, mends bad rows, and adds, moves and deletes files, between runs and kills.

Whatever happens, the job ends with the records of one clean run over the same rows.
"""

import csv
import io
import json
import os
import random
import shutil
from contextlib import suppress

import pytest

from infer.jobs.checkpoint import compaction
from infer.jobs.checkpoint.lease import Heartbeat, Lease
from infer.jobs.inputs import extents, identity
from support.command import Workplace
from support.disk import Died, Disk

WORDS = ["yes", "no", "Do not approve", "naïve 中文", 'a "quote"', "a, b", "two\nlines"]
KINDS = ["jsonl", "json", "csv", "tsv", "txt"]


class Any:
    def __eq__(self, code):
        return code in (0, 2, 3, 75)


class File:
    """`rows` are all that it will hold: (id, prompt), with no prompt for a bad row."""

    def __init__(self, rng, path):
        self.rng, self.path, self.kind = rng, path, path.suffix[1:]
        self.line_end = rng.choice(["\n", "\n", "\r\n"])
        self.rows = [(n, self.prompt() if rng.random() < 0.75 else None) for n in range(rng.randint(2, 9))]
        self.written, self.is_finished = 0, False
        path.touch()

    def prompt(self):
        word = self.rng.choice(WORDS)
        return word.replace("\n", " ") if self.kind == "txt" else word

    def line(self, number, prompt):
        if self.kind in ("csv", "tsv"):
            csv.writer(text := io.StringIO(), delimiter=",\t"[self.kind == "tsv"], lineterminator="\n").writerow(
                [number, prompt]
            )
            line = text.getvalue()
        elif self.kind == "txt":
            line = f"{prompt or chr(0xDCFF)}\n"
        elif self.kind == "json":
            line = json.dumps({"id": number, "prompt": prompt}, indent=2, ensure_ascii=False) + "\n"
        else:
            line = json.dumps({"id": number, "prompt": prompt}, ensure_ascii=False) + "\n"
            line = line if prompt else f'{{"id": {number},\n'
        return line.replace("\n", self.line_end).encode(errors="surrogateescape")

    def content(self, rows=None):
        header = self.line("id", "prompt") if self.kind in ("csv", "tsv") else b""
        return header + b"".join(self.line(*row) for row in self.rows[:rows])

    def append(self, most=40):
        piece = self.content()[self.written :][: self.rng.randint(1, most)]
        with self.path.open("ab") as file:
            self.written += file.write(piece)

    def bad_rows(self):
        """Those that have been written whole."""
        return [at for at, row in enumerate(self.rows) if not row[1] and len(self.content(at + 1)) <= self.written]

    def mend(self):
        """It fills the row in, drops it, or makes two of it."""
        if bad := self.bad_rows():
            at, before = self.rng.choice(bad), len(self.content())
            count = self.rng.choice([0, 1, 1, 2] if len(self.rows) > 1 else [1])
            self.rows[at : at + 1] = [(self.rows[at][0] + 100 * n, self.prompt()) for n in range(count)]
            self.written += len(self.content()) - before
            self.path.write_bytes(self.content()[: self.written])

    @property
    def is_complete(self):
        return self.written == len(self.content()) and not self.bad_rows()


class Life:
    def __init__(self, job, rng, kinds, monkeypatch):
        self.job, self.rng, self.kinds, self.monkeypatch = job, rng, kinds, monkeypatch
        self.inbox, self.results = job.folder / "inbox", job.folder / "results"
        self.inbox.mkdir()
        self.results.mkdir()
        self.files, self.deleted, self.names = [], [], 0
        self.add()
        self.inputs = [self.inbox if len(kinds) > 1 else self.files[0].path]
        self.options = "-o", self.results / "out.jsonl", *rng.choice([(), ("--overwrite",)])

    def name(self, kind):
        self.names += 1
        return self.inbox / f"{self.names}.{kind}"

    def add(self):
        self.files.append(File(self.rng, self.name(self.rng.choice(self.kinds))))

    def append(self):
        self.rng.choice(self.files).append()

    def mend(self):
        self.rng.choice(self.files).mend()

    def wait(self):
        """A writer that has been silent for a minute is taken to have finished."""
        os.utime(self.rng.choice(self.files).path, (0, self.rng.randrange(10**9)))

    def move(self):
        file = self.rng.choice(self.files)
        file.path = file.path.rename(self.name(file.kind))

    def delete(self):
        if len(self.files) > 1 and (file := self.rng.choice(self.files)).is_finished:
            file.path.unlink()
            self.files.remove(file)
            self.deleted.append(file)

    def run(self, expect=None):
        log = self.job.quick(*self.options, inputs=self.inputs, expect=Any() if expect is None else expect)
        assert not any(sign in log for sign in ("input has changed", "damaged:", "been edited", "afresh")), log
        for file in self.files:
            file.is_finished = file.is_complete and "error: " not in log

    def kill(self):
        with self.monkeypatch.context() as patch, suppress(Died):
            disk = Disk(patch, self.results, self.rng.choice(["kill", "power cut"]), self.rng.randint(1, 45))
            self.job.quick(*self.options, inputs=self.inputs, expect=Any())
        if disk.failed_in:
            shutil.rmtree(self.results)
            disk.wreck.rename(self.results)

    def end(self):
        for file in self.files:
            while not file.is_complete:
                file.append(1000)
                file.mend()
        self.run(expect=0)
        return self.job.records(self.results / "out.jsonl")


def by_file(records):
    """Indices and names depend on the order in which files came and grew."""
    files = {}
    for record in records:
        files.setdefault(record["source"]["file"], []).append(record | {"index": 0, "source": record["source"]["row"]})
    return sorted(map(json.dumps, files.values()))


def live(job, tmp_path_factory, monkeypatch, kinds, seed):
    rng = random.Random(f"{kinds} {seed}")
    monkeypatch.setattr(os, "fsync", os.fstat)
    monkeypatch.setattr(Heartbeat, "alive", False)  # the process that was killed is this one
    monkeypatch.setattr(Lease, "renew", lambda self, status: None)
    monkeypatch.setattr(extents, "EXTENT_ROWS", rng.choice([1, 3, 100]))
    monkeypatch.setattr(compaction, "MOST_SMALL_SEGMENTS", 3)
    life = Life(job, rng, kinds, monkeypatch)
    if len(kinds) > 1 and not identity.identity_of(str(job.folder))[1]:
        pytest.skip("without birth times, a file that is both renamed and mended counts as a new one")
    weights = {life.append: 9, life.mend: 2, life.wait: 2, life.run: 4, life.kill: 2}
    weights |= {life.append: 16, life.add: 1, life.move: 1, life.delete: 2} if len(kinds) > 1 else {}
    for event in rng.choices(list(weights), list(weights.values()), k=60 if len(kinds) > 1 else 30):
        event()
    records, clean = life.end(), Workplace(tmp_path_factory.mktemp("clean"), job.model)
    for file in life.files + life.deleted:
        clean.put(f"inbox/{file.path.name}", file.content())
    if len(kinds) == 1:
        assert records == clean.clean_run(inputs=[f"inbox/{life.files[0].path.name}"])
    else:
        assert by_file(records) == by_file(clean.clean_run(inputs=["inbox"]))
        assert [record["index"] for record in records] == list(range(len(records)))


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize("kind", KINDS)
def test_a_job_on_one_file_ends_as_a_clean_run_does(job, tmp_path_factory, monkeypatch, kind, seed):
    live(job, tmp_path_factory, monkeypatch, [kind], seed)


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_a_job_on_a_folder_ends_as_a_clean_run_does(job, tmp_path_factory, monkeypatch, seed):
    live(job, tmp_path_factory, monkeypatch, KINDS, seed)
