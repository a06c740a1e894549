"""The tuner's rules, on a card whose timings are scripted."""

import json
import math
import time

import pytest
import torch

from infer.engine.core.errors import Refusal
from infer.engine.tuning import tuner
from infer.engine.tuning.contests import TUNED_SHAPES, contests_for
from infer.engine.tuning.trials import Card, Outcome, Timing
from infer.engine.tuning.tuner import Tuner
from infer.kernels.checks import GroupedShape, Shapes
from infer.kernels.specs import AttentionSpec
from infer.kernels.triton import tuned
from infer.kernels.triton.launch_config import HEAD_WIDTHS, SETTINGS, Chip, LaunchConfig, Setting, Tile
from infer.kernels.triton.tuned import TunedTable, load_config

H100 = Chip(90, 132)
BUILT_IN = LaunchConfig(H100, torch.bfloat16)
LLAMA = [Shapes((AttentionSpec(32, 8, 128),), 0, 0, 0)]
PREFILL, RIVAL = Setting("wide", 128, 1024), Tile(128, 128, 8, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(tuned.FOLDER_VARIABLE, str(tmp_path / "own"))
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path / "shipped")
    return tmp_path / "own"


def loaded():
    return load_config(H100, torch.bfloat16, False)[0]


class Scripted:
    """A trial takes a second, unless `script` gives its candidate's seconds in turn. None is a failure."""

    def __init__(self, script, after_each=lambda trials: None):
        self.card, self.trials = Card(loaded(), {"device": "scripted"}, ()), []
        self._script, self._after_each = {key: iter(seconds) for key, seconds in script.items()}, after_each

    def run(self, trial, seconds):
        contest, config = trial
        self.trials.append(trial)
        self._after_each(self.trials)
        took = next(self._script.get((contest.setting, config and contest.incumbent(config)), iter([1])))
        return Outcome((Timing("a step", took, 1, 1),)) if took else Outcome(failure="wrong")


def tune(trials, results=None, end=math.inf):
    lines = []
    return Tuner(trials, results, end, lines.append).tune(LLAMA), "\n".join(lines)


@pytest.mark.parametrize(
    ("seconds", "wins"),
    [([0.96, 0.96], True), ([0.98], False), ([0.5, 0.98], False), ([None], False), ([0.5, None], False)],
)
def test_a_challenger_must_be_right_and_win_by_three_percent_twice(seconds, wins):
    assert tune(Scripted({(PREFILL, RIVAL): seconds}))[0]
    assert loaded().tile(PREFILL) == (RIVAL if wins else BUILT_IN.tile(PREFILL))
    assert all(loaded().tile(setting) == BUILT_IN.tile(setting) for setting in SETTINGS if setting != PREFILL)


def test_a_setting_in_use_that_fails_gives_way_to_the_best_of_the_rest():
    assert tune(Scripted({(PREFILL, BUILT_IN.tile(PREFILL)): [None, None], (PREFILL, RIVAL): [0.99, 0.99]}))[0]
    assert loaded().tile(PREFILL) == RIVAL


def test_a_setting_in_use_that_fails_only_once_does_not_lose_to_a_slower_one():
    assert tune(Scripted({("cache layout", "block_major"): [None, 1], ("cache layout", "layer_major"): [2, 2]}))[0]
    assert loaded().cache_layout == "block_major"


def test_tuning_again_clears_a_table_whose_bad_tiles_fail_each_others_contests(folder):
    bad = Tile(256, 256, 4, 9)
    TunedTable({setting: bad for setting in SETTINGS if setting[:2] in (PREFILL[:2], ("narrow", 128))}).write(
        folder / "sm_90.json"
    )

    class Launching(Scripted):
        def run(self, trial, seconds):
            launched = trial.config and [trial.config.attention_tile(kind, 128, 1) for kind in ("narrow", "wide")]
            return Outcome(failure="too large") if launched and bad in launched else super().run(trial, seconds)

    tune(Launching({}))
    assert bad not in loaded().tuned.values()


@pytest.mark.parametrize(("query", "kinds"), [(16, {"narrow latent", "wide latent"}), (128, {"wide latent"})])
def test_latent_heads_are_tuned_apart_and_only_in_the_tiles_that_they_use(query, kinds):
    plain, latent = AttentionSpec(8, 1, 512), AttentionSpec(query, 1, 576, latent=512)
    contests = contests_for([Shapes((plain, latent), 0, 0, 0)])[1:]
    assert {contest.setting.kind for contest in contests} == {"narrow", "wide", *kinds}
    for contest in contests:
        config, (own,) = contest.trying(RIVAL, BUILT_IN), contest.shapes.heads
        assert RIVAL in config.attention_tiles(own, 1)
        assert RIVAL not in config.attention_tiles(plain if own == latent else latent, 1)


def test_a_rematch_that_the_deadline_cuts_short_decides_nothing(monkeypatch, folder):
    trials = Scripted({("cache layout", "layer_major"): [0.5, None]})
    monkeypatch.setattr(tuner.time, "monotonic", lambda: 1000 * (len(trials.trials) > 2))
    assert "The time ran out" in tune(trials, end=10)[1]
    assert len(trials.trials) == 3
    assert TunedTable.read(folder / "sm_90.json").cache_layout is None


def test_it_fails_where_no_candidate_works_and_goes_on_to_the_other_settings():
    passed, report = tune(Scripted({("cache layout", layout): [None] for layout in ("block_major", "layer_major")}))
    assert not passed
    assert "3 of 4 settings are tuned" in report


def test_the_tiles_are_timed_in_the_layout_that_won():
    tune(trials := Scripted({("cache layout", "layer_major"): [0.9, 0.9]}))
    assert {config.cache_layout for _, config in trials.trials[4:] if config} == {"layer_major"}
    assert loaded().cache_layout == "layer_major"


def test_a_run_that_is_cut_short_keeps_its_winners_and_the_next_begins_with_the_rest(tmp_path, folder):
    def interrupt(trials):
        if trials[-1].contest.setting == Setting("wide", 128, 0):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(first := Scripted({(PREFILL, RIVAL): [0.5, 0.5]}, interrupt), tmp_path / "results")
    assert (tmp_path / "results/sm_90.json").read_bytes() == (folder / "sm_90.json").read_bytes()
    lines = [json.loads(line) for line in (tmp_path / "results/timings.jsonl").read_text().splitlines()]
    assert len(lines) == len(first.trials) - 1
    assert [line["timings"][0]["seconds"] for line in lines if line["candidate"] == list(RIVAL)] == [0.5, 0.5]

    assert tune(second := Scripted({}))[0]
    assert second.trials[0].contest.setting == Setting("wide", 128, 0)
    assert loaded().tile(PREFILL) == RIVAL


def test_a_contest_that_runs_out_of_time_is_not_decided(monkeypatch, folder):
    trials = Scripted({})
    monkeypatch.setattr(tuner.time, "monotonic", lambda: len(trials.trials))
    passed, report = tune(trials, end=5)
    assert passed
    assert len(trials.trials) == 5
    assert "The time ran out" in report
    assert TunedTable.read(folder / "sm_90.json") == TunedTable({}, "block_major", {"device": "scripted"})


def test_a_folder_that_cannot_be_written_is_refused_before_any_work(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="Give -o another folder"):
        tune(trials := Scripted({}), tmp_path / "file")
    monkeypatch.setenv(tuned.FOLDER_VARIABLE, str(tmp_path / "file"))
    with pytest.raises(Refusal, match=tuned.FOLDER_VARIABLE):
        tune(trials)
    assert not trials.trials
    monkeypatch.setenv(tuned.FOLDER_VARIABLE, str(tmp_path / "other"))
    assert tune(trials, end=time.monotonic() + 1000)[0]


@pytest.mark.parametrize("architecture", [75, 86, 90, "gfx942"])
def test_every_setting_has_a_contest_whose_candidates_a_table_can_hold(architecture, tmp_path):
    latents = [AttentionSpec(2, 1, width + 64, latent=width) for width in HEAD_WIDTHS]
    contests = contests_for([*TUNED_SHAPES, Shapes((AttentionSpec(2, 1, 512), *latents), 0, 0, 0)])
    assert {contest.setting for contest in contests} == {"cache layout", *SETTINGS}
    for contest in contests:
        for candidate in contest.candidates(Chip(architecture, 100)):
            (table := contest.entered(candidate, TunedTable())).write(tmp_path / "table")
            assert TunedTable.read(tmp_path / "table") == table


def test_a_model_whose_only_grouped_matmuls_are_its_heads_has_no_experts_to_tune():
    dense = Shapes((AttentionSpec(16, 1, 576, latent=512),), 2048, 0, 0, grouped=(GroupedShape(16, 512, 128),))
    kinds = {contest.setting.kind for contest in contests_for([dense]) if isinstance(contest.setting, Setting)}
    assert kinds == {"narrow latent", "wide latent"}
