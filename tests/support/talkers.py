"""Scripted models whose tokens are whole phrases, and jobs that run them in this process."""

import contextlib
import json
from itertools import pairwise

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken

from infer.jobs import invocations
from infer.jobs.core.signals import Interrupts
from infer.jobs.job import run_job
from infer.jobs.runtime.launch import Machinery
from support import models
from support.fakes import Listener, ThreadWorker

OPENS_THINKING = models.TEMPLATE.replace("<|assistant|>{% endif %}", "<|assistant|><think>\n{% endif %}")
PRINTS_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}" + models.TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
)


def talker(folder, *chains, special=(), template=models.TEMPLATE):
    """After each phrase of a chain it writes the next. After any other token, it ends its turn."""
    tokenizer = models.make_tokenizer()
    phrases = dict.fromkeys(phrase for chain in chains for phrase in chain)
    for phrase in phrases:
        if len(tokenizer.encode(phrase, add_special_tokens=False).ids) > 1:
            tokenizer.add_tokens([AddedToken(phrase, special=phrase in special, normalized=False)])
    ids = {phrase: tokenizer.encode(phrase, add_special_tokens=False).ids[0] for phrase in [*phrases, "<|end|>"]}
    size = tokenizer.get_vocab_size() + 3  # models often have more tokens than their tokenizers
    following = {ids[before]: ids[after] for chain in chains for before, after in pairwise(chain)}

    models.random_model(folder, template=template, hidden_size=320, num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text())
    weights = {name: torch.zeros(shape) + ("norm" in name) for name, shape in models._shapes(config).items()}
    weights["model.embed_tokens.weight"], weights["lm_head.weight"] = torch.eye(size, 320), torch.zeros(size, 320)
    for before in range(size):
        weights["lm_head.weight"][following.get(before, ids["<|end|>"]), before] = 2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    models.change_config(folder, vocab_size=size)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def answers(job, rows, output="out.jsonl", **options):
    """The records of a fresh job, with a real engine in a thread."""
    job.write(rows)
    job.told = Listener()
    with contextlib.chdir(job.folder):
        options = {"seed": 1, "device": "cpu", "kv_cache_tokens": 8192, "overwrite": True} | options
        invocation = invocations.for_run([job.input.name], str(job.model), output, options)
        job.ended = run_job(invocation, job.told, Interrupts(), Machinery(ThreadWorker)).status
    return job.records(output) if output.endswith(".jsonl") else None
