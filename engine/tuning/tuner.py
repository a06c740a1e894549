"""Holds a contest for each launch setting, and saves each winner as soon as it is known."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Protocol

from infer.engine.core.errors import Refusal
from infer.engine.core.wording import out_of
from infer.engine.tuning.contests import TINY_SHAPES, Candidate, Contest, contests_for
from infer.engine.tuning.trials import Card, Outcome, Timing, Trial
from infer.kernels.checks import Shapes
from infer.kernels.triton import tuned
from infer.kernels.triton.launch_config import INTERPRETER
from infer.kernels.triton.tuned import TunedTable

_MARGIN = 0.03  # by which a challenger must win, twice
_TRIAL_SECONDS = 90
_OVERTIME = 20  # seconds, for a trial that is under way, and the rematch


class _OutOfTime(Exception):
    pass


class Runs(Protocol):
    card: Card

    def run(self, trial: Trial, seconds: float) -> Outcome: ...


class Tuner:
    """`results` gets every timing and a copy of the table. `say` gets the lines of the report."""

    def __init__(self, trials: Runs, results: Path | None, end: float, say: Callable[[str], None]) -> None:
        self._trials = trials
        self._results = results
        self._end = end  # on the monotonic clock
        self._say = say
        self._config = trials.card.config
        if not (folder := tuned.users_folder()):
            raise Refusal(f"there is no home folder in which to keep the winners. Set ${tuned.FOLDER_VARIABLE}")
        self._paths = [tuned.table_path(each, self._config.chip) for each in (folder, results) if each]
        try:
            earlier = TunedTable.read(self._paths[0])
        except (OSError, ValueError):
            earlier = TunedTable()  # the card's warnings name it
        self._table = replace(earlier, measured_on=trials.card.description)

    def tune(self, models: Sequence[Shapes]) -> bool:
        """Whether any setting was decided, and each that was tried has a candidate that works."""
        self._save()  # so that a folder which cannot be written is found before the work is done
        contests = contests_for(TINY_SHAPES if self._config.chip == INTERPRETER else models)
        contests.sort(key=lambda contest: contest.is_in(self._table))  # a second run goes on where the first ended
        decided = []
        with suppress(_OutOfTime):
            for contest in contests:
                decided.append(self._hold(contest))
        self._say(f"\n{out_of(sum(decided), len(contests), 'setting')} tuned. Jobs will load {self._paths[0]}")
        if len(decided) < len(contests):
            self._say("The time ran out. Run it again for the rest, or give more --minutes.")
        return bool(decided) and all(decided)

    def _hold(self, contest: Contest) -> bool:
        self._say(f"\n{contest.setting}")
        incumbent, seconds = contest.incumbent(self._config), dict[Candidate, float]()
        for candidate in dict.fromkeys([incumbent, *contest.candidates(self._config.chip)]):
            if self._time_left() <= 0:
                raise _OutOfTime
            if took := self._try(contest, candidate, "in use" if candidate == incumbent else "challenger"):
                seconds[candidate] = took
        # With no winner, an earlier one leaves the table. It would fail the other contests too, and every job's check.
        winner = self._decide(contest, incumbent, seconds)
        self._table = contest.entered(winner, self._table)
        self._save()
        self._config = tuned.load_config(self._config.chip, self._config.dtype, deterministic=False)[0]
        self._say(f"  {'winner':<12}{contest.spelt(winner)}" if winner else "  FAILED: no candidate could be timed")
        if contest.tunable.bars and contest.size == max(contest.tunable.sizes) and self._time_left() > 0:
            self._try(contest, None, "bar")
        return bool(winner)

    def _decide(self, contest: Contest, incumbent: Candidate, seconds: dict[Candidate, float]) -> Candidate | None:
        """The best of many is partly the luckiest, and a card slows as it warms up. So the two meet again.

        They do so too if the setting in use failed. It went first, and may only have run out of time in compiling.
        """
        if (best := min(seconds, key=seconds.__getitem__, default=None)) is None:
            return None
        if incumbent in seconds and not _beats(seconds[best], seconds[incumbent]):
            return incumbent
        challenger, defender = (self._try(contest, each, "again") for each in (best, incumbent))
        if defender:
            return best if challenger and _beats(challenger, defender) else incumbent
        if incumbent in seconds:
            return incumbent
        return best if challenger else None

    def _try(self, contest: Contest, candidate: Candidate | None, role: str) -> float | None:
        """The geometric mean of its seconds on the contest's steps, or None if it failed."""
        trial = Trial(contest, contest.trying(candidate, self._config) if candidate else None)
        timings, failure = self._trials.run(trial, min(_TRIAL_SECONDS, max(1, self._time_left() + _OVERTIME)))
        if self._results:
            line = {"architecture": self._config.chip.name, "setting": str(contest.setting), "role": role}
            details = {"candidate": candidate, "failure": failure, "timings": [each._asdict() for each in timings]}
            with (self._results / "timings.jsonl").open("a") as file:
                print(json.dumps(line | details), file=file)
        found = f"left out ({failure})" if failure else "; ".join(map(_described, timings))
        self._say(f"  {role:<12}{f'{contest.spelt(candidate)}: ' if candidate else ''}{found}")
        if failure and candidate and self._time_left() + _OVERTIME <= 0:  # which is not held against the candidate
            raise _OutOfTime
        return geometric_mean(each.seconds for each in timings) if timings else None

    def _save(self) -> None:
        for path in self._paths:
            try:
                self._table.write(path)
            except OSError as error:
                which = f"Set ${tuned.FOLDER_VARIABLE} to" if path == self._paths[0] else "Give -o"
                raise Refusal(f"{path} cannot be written ({error.strerror}). {which} another folder") from None

    def _time_left(self) -> float:
        return self._end - time.monotonic()


def _beats(challenger: float, defender: float) -> bool:
    return challenger * (1 + _MARGIN) <= defender


def _described(timing: Timing) -> str:
    name, seconds, flops, read = timing
    return f"{name} {seconds * 1e3:.2f} ms ({flops / seconds / 1e12:.0f} TFLOP/s, {read / seconds / 1e9:.0f} GB/s)"
