"""A runner that writes given answers token by token, with any chat template, and jobs that run on it."""

import contextlib
import json
import re
from datetime import datetime
from functools import partial
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from infer.engine.core.batch import CandidateScores, RunnerOutput
from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Loaded
from infer.engine.parsers.response_parser import ResponseParser
from infer.engine.tokenizer.chat_template import ChatTemplate
from infer.engine.tokenizer.tokenizer import Vocabulary
from infer.jobs import invocations
from infer.jobs.core.signals import Interrupts
from infer.jobs.job import run_job
from infer.jobs.runtime.launch import Machinery
from support import models
from support.fakes import Listener, ThreadWorker

_CONTROL = r"<[|\uff5c][^<>\s]*[|\uff5c]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[\|\w+\|\]|\[e~\["
_TAG = r"</?(?!function>|parameter>|response>)[\w:]+>|\uff5cDSML\uff5c"


def tokenizer_for(text):
    """The markers in the text are its tokens: control tokens, or plain ones if they look like XML."""
    tokenizer = models.make_tokenizer()
    for pattern, special in ((_CONTROL, True), (_TAG, False)):
        new = sorted(each for each in set(re.findall(pattern, text)) if tokenizer.token_to_id(each) is None)
        tokenizer.add_tokens([AddedToken(each, special=special, normalized=False) for each in new])
    return tokenizer


def parser_for(template):
    tokenizer = tokenizer_for(template)
    compiled = ChatTemplate(template, {}, datetime.now())
    return ResponseParser(Vocabulary(tokenizer, {}, template), compiled, template, set()), tokenizer


def parrot_model(folder, template, spelled="", **tokenizer_settings):
    tokenizer = tokenizer_for(template + spelled)
    models.random_model(folder, template=template, num_hidden_layers=1)
    models.change_config(folder, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=2**15)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | tokenizer_settings))
    return folder


def question(number):
    """What a row asks, so that the parrot knows which answer to give."""
    return f"Question {number}?"


class Parrot:
    """Where the next token of its script is masked, it takes the lowest that is not. Off its script, it ends its turn.

    For labels, a script is all that follows the question. A token on it has the logprob 0, and any other -20.
    """

    def __init__(self, folder, scripts):
        self._tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        self._scripts = [self._tokenizer.encode(each, add_special_tokens=False).ids for each in scripts]
        self._texts, self._numbers = scripts, {}

    def forward(self, batch):
        self._request_ids, self._candidates = batch.request_ids, batch.candidates

    def sample(self, metadata):
        masks = {}
        if metadata.bitmask:
            data, rows = metadata.bitmask.bits.tobytes(), metadata.bitmask.rows
            width = len(data) // len(rows)
            masks = {row: int.from_bytes(data[at * width :][:width], "little") for at, row in enumerate(rows)}
        tokens = []
        for row, (prompt, output) in enumerate(zip(metadata.prompts, metadata.outputs, strict=True)):
            allowed = masks.get(row, -1) & ~sum(1 << token for token in set(metadata.banned.get(row, ())))
            wanted = self._next(self._request_ids[row], prompt, output.tolist())
            tokens.append(wanted if allowed >> wanted & 1 else (allowed & -allowed).bit_length() - 1)
        scores = {row: self._weighed(metadata.prompts[row], each) for row, each in self._candidates.items()}
        return lambda: RunnerOutput(tokens, candidate_scores=scores)

    def _weighed(self, prompt, candidates):
        def is_scripted(token):
            text = self._tokenizer.decode([*prompt, token], skip_special_tokens=False)
            *_, number, written = re.split(r"Question (\d+)\?", text)
            return self._texts[int(number)].startswith(written)

        logprobs = {token: 0.0 if is_scripted(token) else -20.0 for token in candidates}
        return CandidateScores(logprobs, -20.0 if 0.0 in logprobs.values() else 0.0, 0)

    def _next(self, request_id, prompt, output):
        if request_id not in self._numbers:
            self._numbers[request_id] = int(re.findall(r"Question (\d+)\?", self._tokenizer.decode(prompt))[-1])
        script = self._scripts[self._numbers[request_id]]
        is_on_course = output == script[: len(output)]
        return script[len(output)] if is_on_course and len(output) < len(script) else models.token("</s>")


class _Loader:
    def __init__(self, scripts, folder, dtype, context, options, **others):
        self._made = folder, scripts
        self._limits = EngineLimits(context, 2**17, 0, 16, 32, 2**15, 1)

    def __call__(self, progress):
        return Parrot(*self._made), Loaded("nowhere", "parrot", "float32", self._limits, overlap=False)


def parroted(model, rows, scripts, told=None, **options):
    """The records of a fresh job. A row that asks `question(n)` is answered with `scripts[n]`."""
    folder = model.parent
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"seed": 1, "device": "cpu", "overwrite": True, "max_tokens": 800} | options
    with contextlib.chdir(folder):
        invocation = invocations.for_run(["rows.jsonl"], str(model), "out.jsonl", options)
        run_job(invocation, told or Listener(), Interrupts(), Machinery(ThreadWorker, partial(_Loader, scripts)))
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
