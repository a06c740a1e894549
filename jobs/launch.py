"""Gets a job ready to generate: finds the model, starts its engine, and says what will be done."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from infer.engine.loading import Loaded, ModelLoader
from infer.engine.model import files, hub
from infer.engine.options import EngineOptions
from infer.engine.request import tokens_of
from infer.engine.text.prompter import Form, Prompt
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.model import Language, Model
from infer.jobs.monitor import TICK, Monitor
from infer.jobs.notices import RowSlips, describe_job
from infer.jobs.observer import Observer
from infer.jobs.samples import SampleMaker
from infer.jobs.spec import Retry
from infer.jobs.tasks import TaskMaker
from infer.jobs.workers.messages import Loader, Setup, Worker
from infer.jobs.workers.process import ProcessWorker
from infer.jobs.workers.supervisor import Supervisor


class Machinery(NamedTuple):
    """Where the engine runs, and on what. Tests and benchmarks put fakes here."""

    worker: Callable[[Path], Worker] = ProcessWorker
    loader: Callable[[Path, str, int, EngineOptions], Loader] = ModelLoader


class Launch:
    def __init__(
        self, manifest: Manifest, log: Path, monitor: Monitor, observer: Observer, machinery: Machinery
    ) -> None:
        """`log` gets the engine's output."""
        self.supervisor: Supervisor | None = None
        self.loaded: Loaded | None = None
        self._manifest = manifest
        self._log = log
        self._monitor = monitor
        self._observer = observer
        self._machinery = machinery

    def start(self, options: EngineOptions, retry: Retry | None) -> tuple[Supervisor, TaskMaker, SampleMaker]:
        manifest, monitor = self._manifest, self._monitor
        model = monitor.run("finding the model", "", lambda _: Model(manifest, retry))

        def load_language() -> Language:
            return monitor.run("loading the tokenizer", "", lambda _: Language(model, manifest))

        # The tokenizer loads beside the weights. But it may be refused, so it goes before a long download.
        language = load_language() if files.missing_weights(model.source.folder) else None
        monitor.run("downloading the model", "bytes", partial(hub.fetch_weights, model.source))
        dtype = manifest.dtype or manifest.model_options.dtype
        self.supervisor = supervisor = Supervisor(
            partial(self._machinery.worker, self._log),
            self._machinery.loader(model.source.folder, dtype, model.context, options),
            self._observer,
            monitor.watchdog.touch,
        )
        language = language or load_language()
        probe = language.prompter.encode([Prompt("Hello", Form.RENDERED)])[0][:1] or tokens_of([0])
        supervisor.set_up(Setup(language.vocabulary.tokenizer.to_str(), language.eos_tokens), probe)

        monitor.enter("loading the model", "tensors")
        while not supervisor.loaded:
            supervisor.poll(TICK)
            monitor.report(*supervisor.loading)
            monitor.tick()
        self.loaded, manifest.dtype = supervisor.loaded, supervisor.loaded.dtype
        describe_job(self._observer, manifest, language, supervisor.loaded, retry)
        samples = SampleMaker(language.vocabulary.tokenizer, manifest.record_options.token_ids)
        return supervisor, TaskMaker(manifest, model, language, RowSlips(manifest, self._observer).look), samples

    def stacks(self) -> str | None:
        return self.supervisor.worker.stacks() if self.supervisor else None

    def close(self) -> None:
        if self.supervisor:
            self.supervisor.worker.close()
