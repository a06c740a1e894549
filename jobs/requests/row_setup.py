"""What turns a row into a request: by the job's options, or by those of the retries that the row goes through."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from infer.engine.core.errors import Refusal
from infer.jobs.core.options import MENDING_OPTIONS, PromptOptions
from infer.jobs.requests.job_model import JobModel, JobTokenizer
from infer.jobs.requests.resolve_params import ParamResolver
from infer.jobs.requests.row_parser import RowParser


class RowSetup:
    """Making one refuses options that cannot work. `tokenizer` is the job's, and `retries` are their numbers."""

    def __init__(self, model: JobModel, tokenizer: JobTokenizer, retries: tuple[int, ...] = ()) -> None:
        job = model.job
        asked = [model.retries[number - 1].options for number in retries]
        options = job.prompt_options
        for each in asked:
            options = _mended(options, each)
        self.options = options
        self.cap_is_chosen = any("max_tokens" in each for each in (job.options, *asked))
        is_the_jobs = options.chat_template == job.prompt_options.chat_template
        self.tokenizer = tokenizer if is_the_jobs else _with_chat_template(model, options.chat_template)
        self.resolver = ParamResolver(model, self.tokenizer, self.tokenizer.eos_tokens - tokenizer.eos_tokens)
        encoder = self.tokenizer.encoder
        self.parser = RowParser(job, options, encoder.own_markers.tag)
        template, is_new = self.parser.template, job.is_draft or options.template != job.prompt_options.template
        if is_new and template and options.system and encoder.spells_a_chat(template.outline):
            raise Refusal("--template spells a whole chat, which leaves no place for --system. Give one of them")


def _mended(options: PromptOptions, retry: Mapping[str, Any]) -> PromptOptions:
    changes = {name: retry[name] for name in MENDING_OPTIONS if name in retry}
    changes["ignore_field"] = (*options.ignore_field, *changes.get("ignore_field", ()))
    if "template" in changes or "prompt_field" in changes:  # either takes the place of the other
        options = replace(options, template=None, prompt_field=None)
    return replace(options, **changes)


def _with_chat_template(model: JobModel, source: str | None) -> JobTokenizer:
    changed = copy(model)
    changed.pin = replace(model.pin, chat_template=source)
    return JobTokenizer(changed)
