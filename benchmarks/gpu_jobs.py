"""Times one engine on the five workloads, on random bfloat16 weights of a model's sizes. gpu_check.py runs it.

    gpu_jobs.py infer|vllm|transformers MODEL SCALE RESULTS.jsonl

It needs no files: a word or a mark stands for a token. All engines are timed from token ids in to token ids out.
"""

import json
import random
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import card
import peer
import torch
import workloads
from floor import floor_of
from peer import Answers, Ask
from tokenizers import Tokenizer, models

from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.engine.core.request import Request, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.engine import Engine
from infer.engine.models.decoder_config import DecoderConfig, parse_config
from infer.engine.runner import backend
from infer.engine.runner.builder import build_runner
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.engine.weights.loader import RandomWeights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OPENED = ExitStack()  # what a peer must close before the process can end


def infer(sizes: dict[str, Any]) -> peer.Engine:
    config = parse_config(sizes, {})
    runner, loaded = build_runner(config, RandomWeights(DEVICE), "bfloat16", config.context, EngineOptions())
    if loaded.warnings:  # the safe path's speed is not what was asked for
        sys.exit("\n".join(loaded.warnings))

    def generate(asks: list[Ask]) -> list[Answers]:
        engine = Engine(runner, loaded.limits, Detokenizer(Tokenizer(models.BPE())), frozenset(), loaded.overlap)
        for index, (prompt, max_tokens, n, temperature, top_p) in enumerate(asks):
            sampling = SamplingParams(max_tokens=max_tokens, n=n, temperature=temperature, top_p=top_p, ignore_eos=True)
            engine.add(Request(index, tokens_of(prompt), sampling, index, {each: tokens_of() for each in range(n)}))
        answers: list[Answers] = [[] for _ in asks]
        while engine.busy:
            for completion in engine.step():
                answers[completion.request_id].append(list(completion.tokens))
        return answers

    return generate


def vllm(sizes: dict[str, Any]) -> peer.Engine:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(sizes))
        generate = peer.vllm(folder, dtype="bfloat16", load_format="dummy", skip_tokenizer_init=True)
    return lambda asks: peer.tuned(generate, asks, primed=True)


def transformers(sizes: dict[str, Any]) -> peer.Engine:
    """The manager behind `generate_batch`, which itself takes only one length for all answers."""
    from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    with DEVICE:
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes), dtype=torch.bfloat16).eval()
    on_cpu = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256) if DEVICE.type == "cpu" else None

    @lru_cache(1)
    def manager_for(temperature: float, top_p: float) -> Any:
        """It samples all requests alike, and takes all the memory. Each warm-up starts the one that is needed."""
        OPENED.close()
        manager_for.cache_clear()
        drawn = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
        settings = GenerationConfig(do_sample=bool(drawn), eos_token_id=-1, **drawn)
        starting = network.continuous_batching_context_manager(settings, continuous_batching_config=on_cpu)
        manager = OPENED.enter_context(starting)
        print(f"transformers' attention is {network.config._attn_implementation}. It is far slower without flash.")
        return manager

    def generate(asks: list[Ask]) -> list[Answers]:
        manager, answers = manager_for(asks[0].temperature, asks[0].top_p), list[Answers]([] for _ in asks)
        for index, ask in enumerate(asks):
            for sample in range(ask.n):
                manager.add_request(ask.prompt, f"{index} {sample} {time.time_ns()}", ask.max_tokens, eos_token_id=-1)
        for result in islice(manager, sum(ask.n for ask in asks)):
            answers[int(result.request_id.split()[0])].append(result.generated_tokens)
        return answers

    return lambda asks: peer.tuned(generate, asks, primed=False)


ENGINES = {"infer": infer, "vllm": vllm, "transformers": transformers}


def asks_of(shape: str, scale: int, vocabulary: int) -> Iterator[Ask]:
    for row in workloads.SHAPES[shape](random.Random(f"{shape} 0"), scale):
        words = re.findall(r"\w+|[^\w ]", row.pop("prompt"))
        yield Ask([zlib.crc32(word.encode()) % vocabulary for word in words], **row)


def roofline(config: DecoderConfig, asks: list[Ask], limits: card.Limits) -> float:
    """The arithmetic that cannot be avoided, or one reading of the weights for each token of the longest answer."""
    flops = floor_of(config, [(ask.prompt, ask.n, ask.max_tokens) for ask in asks]).flops
    weights = config.parameters + config.vocabulary * config.hidden
    return limits.seconds(flops, 2 * weights * max(ask.max_tokens for ask in asks))


def main(name: str, model: str, scale: str, results: str) -> None:
    config = parse_config(card.MODELS[model], {})
    limits = card.measure_limits(backend.choose_device("auto")) if name == "infer" else None
    try:
        generate = ENGINES[name](card.MODELS[model])
    except Refusal as refusal:
        print(f"{model} is left out: {refusal}", file=sys.stderr)
        sys.exit(2)
    for number, shape in enumerate(workloads.SHAPES):
        warm_up = range(16 * number, 16 * number + 16)  # prompts that no engine has cached
        asks = list(asks_of(shape, int(scale), config.vocabulary))
        if model == "tiny":
            asks = [ask._replace(prompt=ask.prompt[-40:], max_tokens=min(3, ask.max_tokens)) for ask in asks[:3]]
        generate([asks[0]._replace(prompt=[token] * len(asks[0].prompt), max_tokens=4) for token in warm_up])
        began = time.perf_counter()
        lengths = [list(map(len, answers)) for answers in generate(asks)]
        line = {"workload": shape, "seconds": time.perf_counter() - began, "tokens": sum(map(sum, lengths))}
        if lengths != [[ask.max_tokens] * ask.n for ask in asks]:
            sys.exit(f"{name} did not do the work that {shape} asks for")
        with open(results, "a") as file:
            print(json.dumps(line | {"roofline": limits and roofline(config, asks, limits)}), file=file)


if __name__ == "__main__":
    with OPENED:
        main(*sys.argv[1:])
