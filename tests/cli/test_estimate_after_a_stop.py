"""A job that is not running still says how long it has left."""

import json
import signal
from dataclasses import replace

import pytest

from infer.cli.display.summary import summary_lines
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.pace import Pace, PaceKeeper, seconds_left
from infer.jobs.core.status import Status
from infer.jobs.runtime.meter import Meter
from support.command import wait_for
from support.fakes import Listener
from support.shards import Array

HOUR = pytest.approx(3600, abs=30)
LONG = {"max_tokens": 400, "max_num_seqs": 1}


@pytest.fixture
def array(job, monkeypatch):
    """Its runs find that they have an hour left."""
    monkeypatch.setattr(Meter, "_seconds_left", lambda *_: 3600.0)
    job.write({"prompt": f"row {number}"} for number in range(200))
    return Array(job)


def stopped_in(array, phase, shard=None, **options):
    told = Listener()
    result = array.run(
        shard, told=told, stop=lambda: any(phase in each.phase for each in told.statuses), **LONG, **options
    )
    assert result.status.state == "stopped"
    return result.status


def test_the_estimate_outlasts_a_stop_and_later_runs_that_measure_nothing(array, monkeypatch):
    status = stopped_in(array, "generating")
    assert status.eta_seconds == array.status().eta_seconds == HOUR
    assert "Estimate about 1h00m left" in array.job.infer_inline("status", array.output).stdout
    monkeypatch.setattr(Meter, "_seconds_left", lambda *_: None)
    for phase in ("reading the checkpoint", "loading", "generating"):
        assert stopped_in(array, phase).eta_seconds == array.status().eta_seconds == HOUR


def test_it_grows_with_the_input(array):
    stopped_in(array, "generating")
    array.job.write(({"prompt": f"more {number}"} for number in range(400)), "a")
    assert stopped_in(array, "loading").eta_seconds == pytest.approx(3 * 3600, abs=90)


def test_a_finished_job_has_none_until_rows_are_added(array):
    array.job.write({"prompt": f"row {number}"} for number in range(2))
    finished = array.run(**LONG).status
    assert (finished.eta_seconds, array.status().eta_seconds) == (None, None)
    array.job.write(({"prompt": f"more {number}"} for number in range(6)), "a")
    assert stopped_in(array, "loading").eta_seconds == pytest.approx(3 * finished.run_seconds)


def test_a_job_that_replaces_another_does_not_take_its_estimate(array, monkeypatch):
    stopped_in(array, "generating")
    monkeypatch.setattr(Meter, "_seconds_left", lambda *_: None)
    for phase in ("loading", "generating"):
        assert stopped_in(array, phase, seed=2, overwrite=True).eta_seconds is None


def test_shards_have_the_estimate_of_the_slowest_and_hand_it_on(array):
    assert stopped_in(array, "generating", "0/2").eta_seconds == HOUR
    assert array.status().eta_seconds == pytest.approx(3600, rel=0.1)  # the other has not started
    assert "if the shards run side by side" in array.job.infer_inline("status", array.output).stdout
    assert stopped_in(array, "loading").eta_seconds == pytest.approx(2 * 3600, rel=0.1)


def test_a_run_must_settle_before_it_overrules_the_last_and_a_stall_costs_nothing(tmp_path):
    (folder := JobFolder(tmp_path / "out.jsonl")).create()
    keeper = PaceKeeper(folder, 0, earlier=500)

    def after(seconds, eta, state="running"):
        live = Status("", "", total=10, queued=5, run_seconds=100 + seconds, eta_seconds=eta, state=state)
        keeper.note(live)
        return seconds_left(live, Pace.read(folder.pace))

    assert [after(0, None), after(2, 9), after(20, 90), after(600, 0, "stalled")] == pytest.approx([500, 498, 90, 90])
    assert Pace.read(folder.pace, retry=1) is None


def test_rows_that_a_limit_left_out_are_estimated():
    status = Status("", "", state="finished", total=10, finished=10, completion_tokens=9, run_seconds=20)
    lines = summary_lines(replace(status, left_out_rows=90), "")
    assert any("90 rows" in line and "about 3m00s at this pace" in line for line in lines)
    assert not any("Estimate" in line for line in lines)


@pytest.mark.slow
def test_a_kill_and_a_signal_leave_an_estimate_and_a_running_job_can_be_shown(job):
    job.write({"prompt": f"row {number}"} for number in range(2000))
    for number in (signal.SIGKILL, signal.SIGTERM):
        process = job.start("--max-tokens", 5, "--ignore-eos", "--max-num-seqs", 1, faults={"delay": 0.05})
        live = job.wait_for_status(lambda status: status.state == "running" and status.eta_seconds and status.finished)
        wait_for((job.checkpoint / "pace.json").exists)
        assert "== index" in job.infer_inline("show", job.output).stdout
        process.send_signal(number)
        process.wait()
        status = json.loads(job.infer_inline("status", job.output, "--json").stdout)
        assert status["state"] == "stopped"
        assert live.eta_seconds / 10 < status["eta_seconds"] < live.eta_seconds * 10
    assert "Estimate about" in job.log()
