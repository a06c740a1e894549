"""What a run says of its settings before it generates, so that nothing about the results is a surprise."""

import re
from collections.abc import Callable

from infer.engine.api import USUAL_TAGS
from infer.engine.core.report import Loaded
from infer.engine.core.sampling_params import SamplingParams, overlaid
from infer.engine.core.settings import checked, option_name
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core.options import Retry
from infer.jobs.core.status import Observer
from infer.jobs.requests.model import JobTokenizer
from infer.jobs.requests.resolve_params import ParamResolver
from infer.jobs.requests.tokenized_row import TokenizedRow

_LONGEST_SHOWN = 200  # characters of a setting
_ALWAYS_SHOWN = ("max_tokens", "temperature")
_IDLE_IF_GREEDY = {"n": (1,), "top_p": (1,), "top_k": (-1, 0, 1), "min_p": (0,)}  # with the values that ask nothing


def describe_job(
    observer: Observer,
    manifest: Manifest,
    language: JobTokenizer,
    resolver: ParamResolver,
    loaded: Loaded,
    retry: Retry | None,
) -> None:
    limits = loaded.limits
    observer.notice(
        f"{model_name(manifest)}: {loaded.dtype} on {loaded.device}, "
        f"{loaded.kernels} kernels, context {limits.context:,}, KV cache {limits.cache_tokens:,} tokens"
    )
    observer.notice(
        f"{template_use(manifest, language)}; stop tokens: {', '.join(language.stop_token_names()) or 'none'}"
    )
    neutral, settings = (
        SamplingParams(),
        overlaid(manifest.sampling, checked(SamplingParams, retry.options if retry else {})),
    )
    shown = [
        f"{n} {in_short(v)}"
        for n, v in settings.items()
        if n in _ALWAYS_SHOWN or (v != getattr(neutral, n) and n != "seed")
    ]
    observer.notice(f"settings: {', '.join(shown)}, seed {settings.get('seed', manifest.seed)}")
    if tags := resolver.usual.sampling.tags:
        observer.notice(f"thinking between {tags[0]} and {tags[1]} goes to `reasoning`")
    for warning in (*loaded.warnings, *slips(SamplingParams(**settings), manifest, language, resolver)):
        observer.warning(warning)


def in_short(value: object) -> str:
    text = value if isinstance(value, str) and value.startswith('{"') else repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def model_name(manifest: Manifest) -> str:
    def at(commit: str | None) -> str:
        return f" at {commit[:10]}" if commit else ""

    pinned, lora = manifest.pinned, manifest.model_options.lora
    adapter = f" with the adapter {lora}{at(pinned.adapter_commit if pinned else None)}" if lora else ""
    return f"{manifest.model}{at(pinned.commit if pinned else None)}{adapter}"


def template_use(manifest: Manifest, language: JobTokenizer) -> str:
    options = manifest.prompt_options
    if language.applies_template:
        return "applying the given chat template" if options.chat_template else "applying the model's chat template"
    return f"prompts are left as typed ({'--raw' if options.raw else 'the model has no chat template'})"


def _outside_tags(template: str) -> str:
    """In a Jinja string, a backslash and an n are a newline."""
    return re.sub(r"{{.*?}}|{%.*?%}", "", template, flags=re.DOTALL)


def slips(sampling: SamplingParams, manifest: Manifest, language: JobTokenizer, resolver: ParamResolver) -> list[str]:
    """What is allowed, but nearly always a mistake."""
    found = [
        f"--stop '{stop}' holds a backslash and an n, not a newline. For a newline, type $'{stop}' in bash"
        for stop in sampling.stop
        if "\\n" in stop
    ]
    if "\\n" in _outside_tags(manifest.prompt_options.template or ""):
        found.append("--template holds a backslash and an n, not a newline. For a newline, type $'...\\n...' in bash")
    if sampling.n > 1 and sampling.greedy:
        found.append(f"--n {sampling.n} with greedy decoding gives the same answer each time. Add a --temperature")
    if sampling.greedy and (cuts := [name for name in ("top_p", "top_k", "min_p") if name in manifest.options]):
        found.append(f"{option_name(cuts[0])} has no effect on greedy decoding. Add a --temperature")
    if language.applies_template and language.encoder.turns.closer is None:
        found.append("the chat template ends a turn with no token of its own. If answers run on, give a --stop text")
    if sampling.stop and sampling.has_grammar:
        found.append("--stop can end an answer before it fits its schema or regex. Leave it out")
    if sampling.thinking_token_budget is not None and not resolver.model_thinks and sampling.thinking_tags == "auto":
        found.append(f"the model shows no sign of thinking. The budget holds between {USUAL_TAGS}: see --thinking-tags")
    return found


class RowSlips:
    """The same for what rows ask for themselves, each told of at the first such row."""

    def __init__(self, manifest: Manifest, observer: Observer) -> None:
        self._usual = SamplingParams(**manifest.sampling)
        self._observer = observer
        self._said: set[str] = set()

    def look(self, task: TokenizedRow) -> None:
        own, usual = task.sampling, self._usual
        if task.truncated:
            self._once("cut", self._observer.notice, f"{task.where} is the first row that is cut to fit")
        if own.stop and own.has_grammar and not (usual.stop and usual.has_grammar):
            slip = f"{task.where}, and any row like it: `stop` can end an answer before it fits its schema or regex"
            self._once("stop", self._observer.warning, f"{slip}. Leave it out")
        if own.greedy and not task.error:
            for name, neutral in _IDLE_IF_GREEDY.items():
                if (value := getattr(own, name)) not in (*neutral, getattr(usual, name)):
                    effect = "gives the same answer each time" if name == "n" else "has no effect"
                    slip = f"{task.where}, and any row like it: `{name}` {value} with greedy decoding {effect}"
                    self._once(name, self._observer.warning, f"{slip}. Give a `temperature`, or --temperature")

    def _once(self, kind: str, say: Callable[[str], None], message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            say(message)
