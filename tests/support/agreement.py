"""A job that is chunked, shared, forked, swapped and recomputed, and its comparison with transformers."""

import random

import torch
from transformers import AutoConfig

from support.engines import complete, make_engine, request
from support.oracle import TOLERANCE
from support.shrinking import maker_of

CRAMPED = {"kv_cache_tokens": 176, "max_num_batched_tokens": 29, "max_num_seqs": 8}


def crowd(max_tokens=40):
    """Prompts that share prefixes of awkward lengths, one that is another's prefix, samples, and a lone token."""
    rng = random.Random(0)
    stem, branch, *tails = ([rng.randrange(5, 250) for _ in range(length)] for length in (37, 19, 3, 11, 20))
    prompts = [stem + branch + tails[0], stem + branch + tails[1], stem + branch, stem + tails[2], [9]]
    settings = {"max_tokens": max_tokens, "temperature": 1.0, "logprobs": 3, "ignore_eos": True, "stop_loops": False}
    return [request(index, prompt, n=1 + index % 2, **settings) for index, prompt in enumerate(prompts)]


def judge_of(folder, **options):
    """Eager attention is the definition: the others leave out soft caps and sinks."""
    maker = maker_of(AutoConfig.from_pretrained(folder, **options))
    return maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options).eval()


@torch.no_grad()
def largest_error(judge, requests, completions):
    """Of the logprobs of each sampled token, and of the likeliest ones at its position."""
    errors = []
    for each in requests:
        for sample in each.samples:
            completion = completions[each.request_id, sample]
            assert len(completion.scores) == len(completion.tokens) > 0, completion
            tokens = torch.tensor([[*each.prompt, *completion.tokens[:-1]]])
            expected = judge(input_ids=tokens, use_cache=False).logits[0, len(each.prompt) - 1 :].log_softmax(-1)
            for row, sampled, score in zip(expected, completion.tokens, completion.scores, strict=True):
                errors += [row[token] - logprob for token, logprob in [(sampled, score.logprob), *score.top]]
    return float(torch.stack(errors).abs().max())


def run_crowd(folder, **options):
    """The largest error, and the engine."""
    requests, engine = crowd(), make_engine(folder, **CRAMPED | options)
    return largest_error(judge_of(folder), requests, complete(engine, requests)), engine


def assert_agrees(folder, **options):
    error, engine = run_crowd(folder, **options)
    counters = engine.scheduler.counters
    assert error < TOLERANCE
    assert counters.recomputes if options.get("swap_space") == 0 else counters.swap_outs
    return engine
