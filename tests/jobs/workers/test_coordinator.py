"""Several workers in one job, with real engines on a fake model, each in a thread."""

import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import pytest

from infer.engine.core.errors import Refusal
from infer.engine.core.randomness import derive
from infer.engine.core.report import Loaded
from infer.engine.engine import Engine
from infer.engine.kv_cache.radix_tree import distinct_tokens
from infer.jobs.core.errors import Failure
from infer.jobs.core.watchdog import Watchdog
from infer.jobs.workers import coordinator as coordinating
from infer.jobs.workers import load_balancer, serve
from infer.jobs.workers.coordinator import Coordinator, Watch
from infer.jobs.workers.messages import Setup
from infer.jobs.workers.placement import Placement
from support.command import PATIENCE
from support.engines import request
from support.fake_runner import FakeRunner, engine_limits, fake_token, sampled_in, tokens_in
from support.fakes import Crash, Listener, ThreadWorker
from support.models import TOKENIZER

POISON = 1000
SETUP = Setup(TOKENIZER.to_str(), frozenset())


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(serve, "REPORT_EVERY", 0)
    monkeypatch.setattr(coordinating, "_LONGEST_REPORT_GAP", 0)
    monkeypatch.setattr(load_balancer, "_STEAL_EVERY", 0.01)


@pytest.fixture
def no_stealing(monkeypatch):
    monkeypatch.setattr(load_balancer, "_even_out", lambda *_: None)


class Crew:
    """`on_load(worker, dtype)` and `on_step(worker, step)` run in that worker's thread, and may wait or raise."""

    def __init__(self, size, on_step=None, on_load=None, stall_timeout=600, start=ThreadWorker, **limits):
        self.told, self.steps = Listener(), defaultdict(list)
        self._on_step, self._on_load, self._limits = on_step, on_load, engine_limits(**limits)

        def start_worker(number, dtype, log, post):
            return start(Placement(node=str(number)), partial(self._load, number, dtype), log, post)

        starts = [partial(start_worker, number) for number in range(size)]
        watch = Watch(self.told, Watchdog(stall_timeout), stall_timeout)
        self.coordinator = Coordinator(starts, lambda dtype: dtype, "auto", Path("engine.log"), watch)
        self.coordinator.set_up(SETUP, request(0, [1]).prompt)

    def _load(self, number, dtype, progress):
        def watch(step):
            if self._on_step:
                self._on_step(number, step)
            self.steps[number].append(step)

        dtype = (self._on_load and self._on_load(number, dtype)) or "float32"
        return FakeRunner(self._limits, out_of_memory=watch), Loaded("nowhere", "fake", dtype, self._limits, True)

    def poll_until(self, condition):
        deadline, completions = time.monotonic() + PATIENCE, []
        while not condition(completions):
            assert time.monotonic() < deadline, "it never happened"
            completions += self.coordinator.poll(0.005).completions
        return completions

    def run(self, requests, ready=None):
        """The answers, or the codes of the errors, by (index, sample). It waits for that many workers first."""
        workers, samples = self.coordinator.workers, sum(len(each.samples) for each in requests)
        try:
            self.poll_until(lambda _: sum(worker.wants_work for worker in workers) >= (ready or len(workers)))
            self.coordinator.submit(requests)
            completions = self.poll_until(lambda done: len(done) >= samples)
        finally:
            self.coordinator.close()
        assert len(completions) == samples
        assert not self.coordinator.backlog
        assert not self.coordinator.started_at
        assert not any(worker.load for worker in workers)
        return {
            (each.request_id, each.sample): each.error.code if each.error else list(each.tokens) for each in completions
        }

    def draws(self):
        return {number: sum(len(sampled_in(step)) for step in steps) for number, steps in self.steps.items()}


def rows(prompts, **settings):
    settings = {"temperature": 1, "max_tokens": 8} | settings
    return [request(index, prompt, **settings) for index, prompt in enumerate(prompts)]


def answers_to(requests):
    """Worked out with no engine."""
    answers = defaultdict(list)
    for each in requests:
        for sample in each.samples:
            answer = answers[each.request_id, sample]
            while len(answer) < each.sampling.max_tokens:
                answer.append(fake_token([*each.prompt, *answer], derive(each.key, sample), each.sampling))
    return dict(answers)


def slowly(number, step):
    time.sleep(0.002)


@pytest.mark.parametrize("seed", range(12))
def test_random_jobs_give_the_same_answers_whatever_crashes_and_moves(seed):
    rng = random.Random(seed)
    stems = [[rng.randrange(90) for _ in range(rng.randint(1, 40))] for _ in range(4)]
    requests = [
        request(
            index,
            rng.choice(stems) + [rng.randrange(3) for _ in range(rng.choice([0, 1, 9]))],
            temperature=rng.choice([0, 1]),
            n=rng.choice([1, 1, 2, 20]),
            max_tokens=rng.choice([1, 5, 60]),
            stop_loops=False,
        )
        for index in range(rng.randint(1, 40))
    ]
    steps, crashes = count(), {rng.randrange(40), rng.randrange(200)}

    def misbehave(number, step):
        time.sleep(0.001 * (number == 0))
        if next(steps) in crashes and any(request >= 0 for request, _ in sampled_in(step)[:1]):
            raise Crash("by chance")

    limits = {"cache_tokens": rng.choice([200, 4096]), "swap_tokens": rng.choice([0, 256]), "cheap_step_tokens": 1}
    crew = Crew(rng.randint(2, 5), misbehave, max_sequences=rng.choice([4, 64]), **limits)
    expected = answers_to(requests)
    assert crew.run(requests) == expected


@pytest.mark.parametrize("requests", [lambda: rows([[1, 2]] * 12), lambda: rows([[1, 2]], n=12)], ids=["rows", "n"])
def test_a_small_job_spreads_over_the_workers(requests, no_stealing):
    crew = Crew(3)
    assert crew.run(requests()) == answers_to(requests())
    assert crew.draws() == {0: 32, 1: 32, 2: 32}


def test_rows_that_trickle_in_go_to_one_worker_at_a_time(no_stealing):
    crew = Crew(3)
    crew.poll_until(lambda _: crew.coordinator.all_want_work)
    crew.coordinator.submit(rows([[1, 2]] * 12), more_to_come=True)
    crew.coordinator.close()
    assert sorted(worker.load for worker in crew.coordinator.workers) == [0, 0, 12]


def test_each_shared_prefix_is_computed_on_one_worker(no_stealing):
    rng = random.Random(0)
    prompts = [[document] * 100 + [50 + question] for document in range(20) for question in range(rng.randint(2, 9))]
    rng.shuffle(prompts)
    requests, crew = rows(prompts, max_tokens=2), Crew(4)
    crew.run(requests)
    assert len(crew.steps) == 4
    assert crew.coordinator.counts["computed_prompt_tokens"] == distinct_tokens([each.prompt for each in requests])


@pytest.mark.parametrize("max_sequences", [2, 64], ids=["waiting", "running"])
def test_the_tail_is_taken_from_the_worker_that_has_it(max_sequences):
    def job():
        return [request(i, [i // 8, i], temperature=1, max_tokens=1 if i < 8 else 150) for i in range(16)]

    crew = Crew(2, slowly, max_sequences=max_sequences, cheap_step_tokens=4)
    assert crew.run(job()) == answers_to(job())
    assert min(crew.draws().values()) > 150
    assert sum(crew.draws().values()) < 8 * 150 + 50  # answers moved with their tokens


def test_a_worker_that_is_late_takes_rows_from_the_others():
    begun = threading.Event()
    requests = rows([[i] for i in range(40)], max_tokens=30)
    crew = Crew(
        2, lambda *_: begun.set() or time.sleep(0.002), lambda n, _: n and begun.wait() and None, max_sequences=4
    )
    crew.run(requests, ready=1)
    assert crew.draws()[1] >= 30


def test_the_others_finish_a_dead_workers_answers_without_waiting_for_it():
    crashed, never = threading.Event(), threading.Event()

    def crash(number, step):
        if number == 1 and len(crew.steps[1]) == 20:
            crashed.set()
            raise Crash("killed")

    crew = Crew(2, crash, lambda *_: crashed.is_set() and never.wait())
    job = partial(rows, [[i] for i in range(4)], max_tokens=40)
    assert crew.run(job()) == answers_to(job())
    assert crew.draws()[0] <= 2 * 40 + 2 * 22
    assert crew.told.messages == ["worker 1 on 1, this machine crashed (killed). Starting a new one"]


@pytest.mark.parametrize("workers", [1, 3])
def test_only_the_rows_that_kill_workers_get_errors(workers):
    def crash(number, step):
        if POISON in tokens_in(step):
            raise Crash("abort")

    def job():
        return rows([[i, POISON if i in (5, 41) else 1] for i in range(60)], n=2, max_tokens=20)

    crew = Crew(workers, crash)
    assert crew.run(job()) == answers_to(job()) | {(i, n): "engine_crash" for i in (5, 41) for n in (0, 1)}
    assert len(crew.told.messages) <= 40


@pytest.mark.parametrize("seed", range(6))
def test_random_rows_that_crash_at_any_token_are_the_only_ones_blamed(seed):
    rng = random.Random(seed)
    requests = [
        request(index, [rng.randrange(3)] * rng.choice([1, 20]), temperature=1, n=rng.choice([1, 1, 6]), max_tokens=40)
        for index in range(rng.randint(2, 20))
    ]
    fatal = {each.request_id: len(each.prompt) + rng.choice([1, 3, 35]) for each in rng.sample(requests, 2)}

    def crash(number, step):
        if any(length == fatal.get(request) for request, length in sampled_in(step)):
            raise Crash("abort")

    limits = {"cache_tokens": rng.choice([200, 4096]), "max_sequences": rng.choice([4, 64]), "cheap_step_tokens": 1}
    expected = {name: "engine_crash" if name[0] in fatal else answer for name, answer in answers_to(requests).items()}
    assert Crew(rng.randint(1, 4), crash, **limits).run(requests) == expected


def test_a_row_that_an_engine_cannot_take_in_is_found_while_long_answers_run(monkeypatch):
    def add(engine, request, add=Engine.add):
        if POISON in request.prompt:
            raise Crash("a bug")
        add(engine, request)

    monkeypatch.setattr(Engine, "add", add)
    crew, (long, fatal) = Crew(1, slowly), rows([[1], [POISON]], max_tokens=4000, stop_loops=False)
    crew.coordinator.submit([long])
    crew.poll_until(lambda _: long.samples[0])
    crew.coordinator.submit([fatal])
    completions = crew.poll_until(lambda done: done or len(crew.told.messages) > 3)
    crew.coordinator.close()
    assert [(each.request_id, each.error.code) for each in completions] == [(1, "engine_crash")]


def test_a_stalled_worker_is_replaced_and_a_row_that_hangs_them_gets_an_error():
    def hang(number, step):
        if POISON in tokens_in(step):
            threading.Event().wait()

    crew = Crew(2, hang, stall_timeout=1)
    job = partial(rows, [[1], [2, POISON]])
    assert crew.run(job()) == answers_to(job()) | {(1, 0): "engine_crash"}
    assert all("stalled (no progress for" in message for message in crew.told.messages)


def test_a_worker_on_a_faulty_device_is_retired_and_no_row_is_blamed():
    def crash(number, step):
        if number == 0:
            raise Crash("off the bus")
        time.sleep(0.002 if crew.coordinator.workers[0].state == "retired" else 0.1)

    crew, job = Crew(2, crash), partial(rows, [[i] for i in range(10)], max_tokens=50)
    assert crew.run(job()) == answers_to(job())
    assert crew.told.messages[-1].startswith("going on without worker 0 on 0, this machine: a fresh engine failed")
    assert "engine-0.log" in crew.told.messages[-1]


def test_a_device_that_passes_the_canary_and_fails_on_all_else_gets_no_row_blamed():
    def crash(number, step):
        if number == 0 and any(request >= 0 for request, _ in sampled_in(step)):
            raise Crash("bad memory")
        time.sleep(0.002)

    job = partial(rows, [[i] for i in range(10)], max_tokens=50)
    crew = Crew(2, crash, max_sequences=2)
    assert crew.run(job()) == answers_to(job())
    assert crew.told.messages


def test_the_job_fails_when_no_worker_is_left():
    def crash(number, step):
        raise Crash("off the bus")

    with pytest.raises(Failure, match="the device is at fault"):
        Crew(3, crash).run(rows([[i] for i in range(10)]))


def test_a_worker_that_refuses_is_done_without_and_a_refusal_by_all_is_told_once():
    def refuse(refusing, number, dtype):
        if number in refusing:
            raise Refusal("it does not fit")

    crew = Crew(3, on_load=partial(refuse, {1}))
    crew.poll_until(lambda _: crew.told.messages)
    assert crew.run(rows([[1], [2]]), ready=2) == answers_to(rows([[1], [2]]))
    assert crew.told.messages == ["going on without worker 1 on 1, this machine: it does not fit"]
    crew = Crew(3, on_load=partial(refuse, {0, 1, 2}))
    with pytest.raises(Refusal, match="it does not fit"):
        crew.run(rows([[1]]))
    assert crew.told.messages == []


def test_an_engine_that_crashes_does_not_come_back_on_the_cpu(monkeypatch):
    def lose_the_gpu(number, step):
        monkeypatch.setitem(globals(), "Loaded", lambda *fields, kind=Loaded: kind("cpu", *fields[1:-1], False))
        raise Crash

    with pytest.raises(Failure, match="found no GPU, only cpu"):
        Crew(1, on_step=lose_the_gpu).run(rows([[1]]))


def test_unlike_devices_all_use_the_first_ones_dtype():
    def choose(number, dtype):
        time.sleep(0.05 * number)
        return dtype if dtype != "auto" else ["bfloat16", "float16"][number]

    crew = Crew(2, on_load=choose)
    crew.poll_until(lambda _: all(worker.ready for worker in crew.coordinator.workers))
    crew.run(rows([[1], [2]]))
    assert len({worker.loaded.dtype for worker in crew.coordinator.workers}) == 1
    assert crew.told.messages == []


def test_a_row_is_blamed_even_if_a_new_worker_always_waits_long_for_its_machine(monkeypatch):
    monkeypatch.setattr(coordinating, "_WAIT_FOR_A_PLACE", 0.01)

    def start(placement, loader, log, post):
        placed = threading.Event()
        threading.Timer(0.1, placed.set).start()
        mail = SimpleQueue()

        def pass_on():
            while placed.wait():
                post(mail.get())

        threading.Thread(target=pass_on, daemon=True).start()
        return ThreadWorker(placement, loader, log, mail.put)

    def crash(number, step):
        if POISON in tokens_in(step):
            raise Crash("abort")

    assert Crew(3, crash, start=start).run(rows([[POISON]])) == {(0, 0): "engine_crash"}


def test_suspects_do_not_wait_for_a_worker_that_has_no_machine(monkeypatch):
    """Both die at once, so each keeps its rows to try them. Only one finds a place again."""
    monkeypatch.setattr(coordinating, "_WAIT_FOR_A_PLACE", 0.05)
    lives, together = Counter(), threading.Barrier(2)

    def start(placement, loader, log, post):
        lives[placement.node] += 1
        return ThreadWorker(
            placement, loader, log, (lambda _: None) if (placement.node, lives[placement.node]) == ("1", 2) else post
        )

    def crash(number, step):
        if lives[str(number)] == 1:
            together.wait()
            time.sleep(0.1 * number)
            raise Crash("power cut")

    crew = Crew(2, crash, lambda number, _: time.sleep(0.3 * (lives[str(number)] > 1)), start=start)
    assert crew.run(rows([[1], [2]])) == answers_to(rows([[1], [2]]))
    assert [worker.state for worker in crew.coordinator.workers] == ["working", "waiting"]


@pytest.mark.parametrize("seed", range(6))
def test_aborted_requests_are_never_heard_of_again_whatever_crashes_and_moves_meanwhile(seed):
    rng, crashes = random.Random(seed), iter([False] * 3 + [True] + [False] * 5 + [True])

    def on_step(worker, step):
        if next(crashes, False):
            raise Crash("out of the blue")

    crew = Crew(1 + seed % 3, on_step, max_sequences=4)
    requests = rows([[10 + n % 20, 11] for n in range(40)], temperature=0, max_tokens=20)  # in pairs of duplicates
    expected, wanted, answers = answers_to(requests), set(range(40)), {}
    with closing(crew.coordinator) as coordinator:
        coordinator.submit(requests)
        for step in count():
            assert step < PATIENCE / 0.005, "it never happened"
            outputs = coordinator.poll(0.005)
            assert {each[0] for each in (*outputs.new_tokens, *outputs.completions)} <= wanted
            answers |= {(each.request_id, each.sample): list(each.tokens) for each in outputs.completions}
            if not (wanted := wanted - {request_id for request_id, _ in answers}):
                break
            if outputs.new_tokens and len(wanted) + len(answers) > 20:
                coordinator.abort(aborted := frozenset(rng.sample(sorted(wanted), min(len(wanted) - 1, 4))))
                wanted -= aborted
    assert 20 <= len(answers) < 40
    assert answers == {key: expected[key] for key in answers}
    assert not coordinator.backlog
    assert not any(worker.load for worker in coordinator.workers)
