"""Prints the host's time for one decode step on a GPU, which must stay below the device's for the device never to wait.

    python benchmarks/host_step.py [--sequences N]

It needs no GPU. The engine, scheduler, stop checks, attention's plan, staging and the sampler's inputs are real, at
Llama-3.1-8B's heads on an H100. The graph's replay and the sampling kernel do nothing, so the dozen calls into CUDA
that a step makes are not in the figure. A round is the mean of 200 steps. Other programs only ever add to it.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from tokenizers import Tokenizer, models
from torch import Tensor

from infer.engine.core.machine import collecting_seldom
from infer.engine.core.options import EngineLimits
from infer.engine.core.request import Request, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.engine import Engine
from infer.engine.models.decoder import Decoder
from infer.engine.models.decoder_config import parse_config
from infer.engine.models.interface import ModelInput
from infer.engine.runner.cuda_graphs import CudaGraphs
from infer.engine.runner.device import Device, Work
from infer.engine.runner.model_runner import ModelRunner
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.engine.weights.loader import RandomWeights
from infer.kernels.interface import SamplingBatch
from infer.kernels.triton.backend import TritonKernels
from infer.kernels.triton.launch_config import Chip

CPU, VOCABULARY = torch.device("cpu"), 128_000
ROUNDS, STEPS = 12, 200
SHAPE = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 2, "num_hidden_layers": 1}
CONFIG = parse_config({"model_type": "llama", "vocab_size": 2, "hidden_size": 2, "intermediate_size": 2} | SHAPE, {})
SAMPLED = SamplingParams(max_tokens=2000, temperature=0.8, top_p=0.95)

# The tokens that all share, the tokens of each prompt, its samples, their settings, and rows that wait for a place.
CASES = {
    "greedy, prompts of 800": (0, 800, 1, SamplingParams(max_tokens=2000), 0),
    "sampled, prompts of 800": (0, 800, 1, SAMPLED, 0),
    "sampled, 16 on each question of 200, all on a prefix of 2,000": (2000, 200, 16, SAMPLED, 0),
    "the same, with 4,000 more waiting": (2000, 200, 16, SAMPLED, 4000),
}


class IdleGpu(Device):
    def recorder(self) -> Callable[[Work], Work]:
        def record(work: Work) -> Work:
            result = work()
            return lambda: result

        return record


class IdleModel(Decoder):
    def hidden(self, step: ModelInput, cache: Tensor) -> Tensor:
        return torch.empty(len(step.tokens if step.sampled is None else step.sampled), 2)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden


class IdleKernels(TritonKernels):
    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return torch.randint(1, VOCABULARY, (len(logits),))


def step_seconds(
    sequences: int, shared: int, own: int, n: int, sampling: SamplingParams, waiting: int
) -> Iterator[float]:
    kernels, gpu = IdleKernels(CPU, torch.bfloat16, chip=Chip(90, 132)), IdleGpu(CPU)
    limits = EngineLimits(8192, 2_000_000, 0, 16, sequences, 8192, 256)
    runner = ModelRunner(IdleModel(CONFIG, RandomWeights(CPU), kernels, limits.context), kernels, gpu, limits)
    runner.through_model = CudaGraphs(runner.eager, gpu, limits)  # type: ignore[arg-type]
    engine = Engine(runner, limits, Detokenizer(Tokenizer(models.BPE())), frozenset([0]), overlap=True)
    rng, running = random.Random(0), engine.scheduler.running
    prefix = rng.choices(range(VOCABULARY), k=shared)
    for index in range((sequences + waiting) // n):
        prompt = tokens_of(prefix + rng.choices(range(VOCABULARY), k=own))
        engine.add(Request(index, prompt, sampling, index, {sample: tokens_of() for sample in range(n)}))
    while len(running) < sequences or not all(sequence.output for sequence in running):
        engine.step()
    for _ in range(STEPS):
        began = time.perf_counter()
        engine.step(engine.running_requests)  # as the engine's process does
        yield time.perf_counter() - began
    if len(running) != sequences:
        raise RuntimeError(f"{len(running)} sequences were running at the end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sequences", type=int, default=512, help="a multiple of 16")
    sequences = parser.parse_args().sequences
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    print(f"| {sequences} decodes | quickest round, ms | median, ms | slowest, ms |\n|---|---|---|---|")
    with collecting_seldom():
        rounds = [[statistics.mean(step_seconds(sequences, *case)) for case in CASES.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(CASES, zip(*rounds, strict=True), strict=True):
        print(f"| {name} |", *(f"{of(seconds) * 1e3:.2f} |" for of in (min, statistics.median, max)))


if __name__ == "__main__":
    main()
