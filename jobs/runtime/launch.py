"""Gets a job ready to generate: finds the model, starts its workers, and says what will be done."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from infer.engine.api import HFConfig, ModelLoader, splittable
from infer.engine.core import machine
from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.engine.core.report import Loaded
from infer.engine.core.request import tokens_of
from infer.engine.tokenizer.prompt_encoder import Form, Prompt
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core.monitor import TICK, Monitor
from infer.jobs.core.options import Retry, RunOptions
from infer.jobs.core.status import Observer
from infer.jobs.outputs.samples import SampleMaker
from infer.jobs.requests.model import JobModel, JobTokenizer
from infer.jobs.requests.tokenized_row import RowTokenizer
from infer.jobs.runtime.notices import RowSlips, describe_job
from infer.jobs.workers.coordinator import Coordinator, Watch
from infer.jobs.workers.messages import Loader, Post, Setup, Start, Worker
from infer.jobs.workers.placement import Placement, local_placements
from infer.jobs.workers.process import ProcessWorker
from infer.jobs.workers.ray.client import Cluster, Connect

_LONGEST_WAIT_FOR_THE_REST = 20.0  # seconds

_GENERAL = "this model runs through transformers' own modules"


class Machinery(NamedTuple):
    """Where the engine runs, and on what. Tests and benchmarks put fakes here."""

    worker: Callable[[Placement, Loader, Path, Post], Worker] = ProcessWorker
    loader: Callable[..., Loader] = ModelLoader


class Launch:
    def __init__(
        self, manifest: Manifest, log: Path, monitor: Monitor, observer: Observer, machinery: Machinery
    ) -> None:
        """`log` gets the engine's output."""
        self.coordinator: Coordinator | None = None
        self.loaded: Loaded | None = None
        self._cluster: Cluster | None = None
        self._manifest = manifest
        self._log = log
        self._monitor = monitor
        self._observer = observer
        self._machinery = machinery

    def start(
        self, run: RunOptions, options: EngineOptions, retry: Retry | None
    ) -> tuple[Coordinator, RowTokenizer, SampleMaker]:
        manifest, monitor = self._manifest, self._monitor
        starts = self._find_places(run, options)
        model = monitor.run("finding the model", "bytes", lambda progress: JobModel(manifest, retry, progress))
        if options.tensor_parallel_size > 1:
            splittable(model.config, options.tensor_parallel_size)
        if isinstance(model.config, HFConfig):
            if options.deterministic:
                raise Refusal(f"{_GENERAL}, which round by the batch. Drop --deterministic")
            self._observer.notice(_GENERAL)
        for warning in model.warnings():
            self._observer.warning(warning)

        def load_language(_: object) -> tuple[JobTokenizer, RowTokenizer]:
            language = JobTokenizer(model, manifest)
            return language, RowTokenizer(manifest, model, language, RowSlips(manifest, self._observer).look)

        # The tokenizer loads beside the weights. But it may be refused, so it goes before a long download.
        early = None if model.is_downloaded else monitor.run("loading the tokenizer", "", load_language)
        monitor.run("downloading the model", "bytes", model.fetch)
        self.coordinator = coordinator = Coordinator(
            starts,
            lambda dtype: model.loader(self._machinery.loader, dtype, options),
            manifest.dtype or manifest.model_options.dtype,
            self._log,
            Watch(self._observer, monitor.watchdog, run.stall_timeout),
        )
        language, tasks = early or monitor.run("loading the tokenizer", "", load_language)
        probe = language.encoder.encode([Prompt("Hello", Form.RENDERED)])[0][:1] or tokens_of([0])
        setup = Setup(language.vocabulary.tokenizer.to_str(), language.eos_tokens, vocabulary=model.config.vocabulary)
        coordinator.set_up(setup, probe)

        self.loaded = loaded = self._await_loading(coordinator)
        manifest.dtype = loaded.dtype
        describe_job(self._observer, manifest, language, tasks.resolver, loaded, retry)
        if len(workers := coordinator.workers) > 1:
            places = [worker.placed.place for worker in workers if worker.placed]
            self._observer.notice(f"{len(workers)} workers: {'; '.join(places[:8])}{'; ...' * (len(places) > 8)}")
        samples = SampleMaker(language.vocabulary.tokenizer, manifest.record_options.token_ids, self._observer.warning)
        return coordinator, tasks, samples

    def stacks(self) -> str | None:
        return self.coordinator.stacks() if self.coordinator else None

    def close(self) -> None:
        if self.coordinator:
            self.coordinator.close()
        if self._cluster:
            self._cluster.close()

    def _find_places(self, run: RunOptions, options: EngineOptions) -> list[Start]:
        wanted = run.workers, options.device, options.tensor_parallel_size
        if not run.ray:
            seats = self._monitor.run("finding the devices", "", lambda _: local_placements(*wanted))
            if len(seats) > (cores := machine.usable_cores()) and not seats[0].gpus:
                self._observer.warning(
                    f"--workers is {len(seats)}, and this job has cores for {cores}. Each loads the whole model and "
                    "answers many rows at once, so fewer will be quicker"
                )
            return [partial(self._machinery.worker, seat) for seat in seats]
        self._cluster = cluster = Cluster(Connect(run.ray, *wanted), self._log.with_stem(f"{self._log.stem}-ray"))
        workers, room = self._monitor.run("connecting to Ray", "", lambda _: cluster.opened.result())
        if room < workers:
            self._observer.warning(f"the cluster has room for {room} of {workers} workers. The others wait for nodes")
        return [cluster.start] * workers

    def _await_loading(self, coordinator: Coordinator) -> Loaded:
        """The others get as long again as the first took. One that is later still takes its rows from them."""

        def wait() -> None:
            coordinator.poll(TICK)
            show_loading(coordinator, self._monitor, "loading the model")
            self._monitor.tick()

        began = coordinator.workers[0].since
        while not coordinator.loaded:
            wait()
        deadline = time.monotonic() + min(time.monotonic() - began, _LONGEST_WAIT_FOR_THE_REST)
        while not coordinator.all_ask and time.monotonic() < deadline:
            wait()
        return coordinator.loaded


def show_loading(coordinator: Coordinator, monitor: Monitor, phase: str) -> None:
    done, total, copying = coordinator.loading
    if copying:
        monitor.enter("copying the model to the cluster", "bytes")
    elif any(worker.placed for worker in coordinator.workers):
        monitor.enter(phase, "tensors")
    else:
        monitor.enter("waiting for a place to run")
    monitor.report(done, total)
