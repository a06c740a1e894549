"""Times another engine on one workload, at float32, tuned as an expert would. compare.py runs it in the peer's Python.

    peer.py ENGINE MODEL WORKLOAD.jsonl

It prints the seconds from prompts in to text out, and each row's prompt length and answers, as one line of JSON.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple


class Ask(NamedTuple):
    prompt: list[int]
    max_tokens: int
    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0


Answers = list[list[int]]
Engine = Callable[[list[Ask]], list[Answers]]


def openvino(model: str) -> Engine:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    exported = Path.home() / ".cache" / "infer-benchmarks" / f"openvino-{model.replace('/', '--')}"
    if not (exported / "openvino_tokenizer.xml").exists():
        exporter = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino", "--model", model]
        options = ["--task", "text-generation-with-past", "--weight-format", "fp32", str(exported)]
        subprocess.run(exporter + options, check=True, stdout=sys.stderr)
    schedule = genai.SchedulerConfig()
    schedule.enable_prefix_caching, schedule.cache_size, schedule.max_num_batched_tokens = True, 6, 512
    float32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    pipeline = genai.ContinuousBatchingPipeline(str(exported), schedule, "CPU", float32)

    def settings(ask: Ask) -> Any:
        drawn = {"do_sample": True, "temperature": ask.temperature, "top_p": ask.top_p, "num_return_sequences": ask.n}
        return genai.GenerationConfig(
            max_new_tokens=ask.max_tokens, ignore_eos=True, **(drawn if ask.temperature else {})
        )

    def generate(asks: list[Ask]) -> list[Answers]:
        prompts = [ov.Tensor(np.array([ask.prompt], np.int64)) for ask in asks]
        return [result.m_generation_ids for result in pipeline.generate(prompts, list(map(settings, asks)))]

    return generate


def vllm(model: str, **options: Any) -> Engine:
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({"VLLM_CPU_KVCACHE_SPACE": "6", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"} | dict(os.environ) | local)
    import vllm

    engine = vllm.LLM(model, **{"dtype": "float32", "max_model_len": 4096} | options)

    def generate(asks: list[Ask]) -> list[Answers]:
        settings = [vllm.SamplingParams(ignore_eos=True, **dict(list(ask._asdict().items())[1:])) for ask in asks]
        results = engine.generate([{"prompt_token_ids": ask.prompt} for ask in asks], settings, use_tqdm=False)
        return [[list(output.token_ids) for output in result.outputs] for result in results]

    return generate


def transformers(model: str) -> Engine:
    """`generate` on left-padded batches of similar rows."""
    import torch
    from transformers import AutoModelForCausalLM

    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network.generation_config.eos_token_id, network.generation_config.pad_token_id = None, 0

    def generate(asks: list[Ask]) -> list[Answers]:
        answers: list[Answers] = [[] for _ in asks]
        order = sorted(range(len(asks)), key=lambda i: (asks[i][3:], asks[i].max_tokens, len(asks[i].prompt)))
        for (temperature, top_p), alike in groupby(order, key=lambda i: asks[i][3:]):
            rows = [i for i in alike for _ in range(asks[i].n)]
            drawn = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
            for batch in (rows[start : start + 16] for start in range(0, len(rows), 16)):
                width = max(len(asks[i].prompt) for i in batch)
                tokens = torch.tensor([[-1] * (width - len(asks[i].prompt)) + asks[i].prompt for i in batch])
                inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long()}
                written = network.generate(
                    **inputs, max_new_tokens=asks[batch[-1]].max_tokens, do_sample=bool(drawn), **drawn
                )
                for i, answer in zip(batch, written[:, width:].tolist(), strict=True):
                    answers[i].append(answer[: asks[i].max_tokens])
        return answers

    return generate


ENGINES = {"openvino": openvino, "vllm": vllm, "transformers": transformers}
CACHES_PREFIXES = ("openvino", "vllm")


def primers(asks: list[Ask]) -> list[Ask]:
    """Run first, they fill a prefix cache, so that rows which start together do not each compute what they share.

    They end with a whole block: OpenVINO GenAI 2026.4 gives wrong tokens when rows start together on a partial one.
    """
    ordered = sorted(ask.prompt for ask in asks)
    groups = [list(group) for _, group in groupby(ordered, key=lambda prompt: prompt[:48])]
    ends = [zip(group[0], group[-1], strict=False) for group in groups if len(group) > 1]
    shared = [[token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)] for pairs in ends]
    return [Ask(prefix[: len(prefix) // 32 * 32], 1) for prefix in shared if len(prefix) >= 32]


def tuned(generate: Engine, asks: list[Ask], primed: bool) -> list[Answers]:
    """Rows that share a prefix run together, and otherwise the longest answers first."""
    if primed and (first := primers(asks)):
        generate(first)
    sharers = Counter(tuple(ask.prompt[:48]) for ask in asks)
    groups = [ask.prompt[:48] if sharers[tuple(ask.prompt[:48])] > 1 else [] for ask in asks]
    order = sorted(range(len(asks)), key=lambda i: (groups[i], -asks[i].max_tokens))
    return [answer for _, answer in sorted(zip(order, generate([asks[i] for i in order]), strict=True))]


def main() -> None:
    from transformers import AutoTokenizer

    name, model, workload = sys.argv[1:]
    tokenizer, generate = AutoTokenizer.from_pretrained(model), ENGINES[name](model)
    generate([Ask([1, 2, 3 + number], 4) for number in range(4)])
    rows = [json.loads(line) for line in Path(workload).read_text().splitlines()]

    began = time.perf_counter()
    prompts = tokenizer([row["prompt"] for row in rows]).input_ids
    asks = [
        Ask(prompt, **{k: row[k] for k in Ask._fields[1:] if k in row})
        for prompt, row in zip(prompts, rows, strict=True)
    ]
    answers = tuned(generate, asks, primed=name in CACHES_PREFIXES)
    tokenizer.batch_decode([answer for group in answers for answer in group])
    seconds = time.perf_counter() - began
    print(json.dumps({"seconds": seconds, "prompt_tokens": list(map(len, prompts)), "answers": answers}))


if __name__ == "__main__":
    main()
