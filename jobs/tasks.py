"""Turns rows into tasks: tokens and settings for the engine, or the reason why there are none."""

from dataclasses import dataclass
from typing import Any

from infer.engine.engine import prompt_too_long
from infer.engine.errors import BadRow
from infer.engine.randomness import row_key
from infer.engine.request import Tokens, tokens_of
from infer.engine.sampling import Sampling
from infer.engine.settings import BadSetting, checked
from infer.engine.text.prompter import Form, Prompt
from infer.jobs import rows
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.formats.interface import RawRow
from infer.jobs.model import Language, Model

_TOKENIZED_AT_ONCE = 1 << 19  # characters; the tokenizer takes a few hundred bytes for each


@dataclass(slots=True)
class Task:
    index: int
    retries: tuple[int, ...]  # those whose options apply, the present one last
    file: str  # such as "prompts.jsonl line"
    place: int
    size: int  # of the row, in bytes
    sampling: Sampling
    prompt: Tokens
    key: int = 0
    id: Any = None
    input: rows.Columns | None = None
    error: BadRow | None = None

    @property
    def attempt(self) -> int:
        return self.retries[-1] if self.retries else 0

    @property
    def where(self) -> str:
        return f"{self.file} {self.place}"


class TaskMaker:
    def __init__(self, manifest: Manifest, model: Model, language: Language) -> None:
        self._options = manifest.prompt_options
        self._keep = manifest.record_options.keep
        self._seed = manifest.seed
        self._settings = manifest.sampling
        self._usual = Sampling(**self._settings)
        self._retry_settings = [checked(Sampling, retry.options) for retry in manifest.retries]
        self._samplings: dict[tuple[Any, ...], Sampling] = {(): self._usual}
        self._context = model.context
        self._vocabulary_size = model.config.vocabulary
        self._language = language

    def make(self, batch: list[tuple[int, tuple[int, ...], RawRow]], file: str) -> list[Task]:
        """`batch` holds (index, retries, row)."""
        tasks, texts = [], []
        for index, retries, raw in batch:
            task = Task(index, retries, file, raw.place, len(raw.data), self._usual, tokens_of())
            tasks.append(task)
            try:
                if text := self._fill(task, raw):
                    texts.append((task, text))
            except BadRow as error:
                task.error = error.with_traceback(None)
        for (task, _), tokens in zip(texts, self._language.prompter.encode([text for _, text in texts]), strict=True):
            task.prompt = tokens
        for task in tasks:
            task.error = task.error or self._problem(task)
            if task.error:
                task.prompt = tokens_of()
        return tasks

    def _fill(self, task: Task, raw: RawRow) -> Prompt | None:
        """Returns the text that is still to be tokenized."""
        columns = rows.columns_of(raw, self._options)
        task.id = rows.id_of(columns, self._options)
        if list(self._keep) != ["none"]:
            task.input = {name: columns[name] for name in self._keep if name in columns} if self._keep else columns
        prompt = rows.prompt_of(columns, self._options)
        self._settle(task, rows.settings_of(columns, self._options))
        if isinstance(prompt, list):
            self._require_known(prompt, "the prompt")
            task.prompt = tokens_of(prompt)
            return None
        text = self._render(prompt)
        self._require_tokenizable(text.text)
        return text

    def _settle(self, task: Task, own: dict[str, Any]) -> None:
        job_seed, own_seed = self._seed, own.pop("seed", -1)
        for number in task.retries:
            own |= self._retry_settings[number - 1]
            if "seed" in own:
                job_seed, own_seed = own.pop("seed"), -1
        task.key = row_key(job_seed, task.index, None if own_seed == -1 else own_seed)
        key = tuple(own.items())
        if key not in self._samplings:
            if len(self._samplings) > 1024:
                self._samplings.clear()
            try:
                sampling = Sampling(**self._settings | own)
            except BadSetting as error:
                raise BadRow("invalid_setting", str(error)) from None
            self._require_known(list(sampling.stop_token_ids), "`stop_token_ids`")
            self._require_known([token for token, _ in sampling.logit_bias], "`logit_bias`")
            self._samplings[key] = sampling
        task.sampling = self._samplings[key]

    def _render(self, prompt: str | rows.Chat) -> Prompt:
        prompter = self._language.prompter
        if isinstance(prompt, str) and (not self._language.applies_template or prompter.turns.is_rendered(prompt)):
            return prompter.raw(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt.messages
        if self._options.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._options.system}, *messages]
        return prompter.chat(messages)

    def _require_known(self, tokens: list[int], what: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            bad = next(token for token in tokens if not 0 <= token < self._vocabulary_size)
            raise BadRow(
                "invalid_token", f"{what} has token {bad}, and the model's are 0 to {self._vocabulary_size - 1}"
            )

    def _require_tokenizable(self, text: str) -> None:
        """A huge text is counted in pieces, and only as far as it takes to know that it cannot fit."""
        tokens = 0
        for start in range(0, len(text) if len(text) > _TOKENIZED_AT_ONCE else 0, _TOKENIZED_AT_ONCE):
            tokens += len(
                self._language.prompter.encode([Prompt(text[start : start + _TOKENIZED_AT_ONCE], Form.RENDERED)])[0]
            )
            if tokens > 2 * self._context:
                raise prompt_too_long(
                    f"about {tokens * len(text) // min(len(text), start + _TOKENIZED_AT_ONCE)}", self._context
                )

    def _problem(self, task: Task) -> BadRow | None:
        if not task.prompt:
            return BadRow("empty_prompt", "the prompt has no tokens. Fill it in, or drop the row")
        if len(task.prompt) + min(1, task.sampling.max_tokens) > self._context:
            return prompt_too_long(str(len(task.prompt)), self._context)
        if (highest := max(task.prompt)) >= self._vocabulary_size:
            return BadRow("invalid_token", f"the tokenizer gives token {highest}, which the model lacks. Remove it")
        return None
