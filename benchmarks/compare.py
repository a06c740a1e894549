"""Runs infer and its peers in turn on the same workloads, on the CPU at float32, and prints how they compare.

    python benchmarks/compare.py [FILE...] [--peer openvino=VENV/bin/python] [--scale N] [--chart FILE.svg]

With no files it makes the five workloads. A file's rows need a raw `prompt`, `max_tokens` and `ignore_eos`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import chart
import workloads
from cpu_kernels import measure_peak
from floor import floor_of

from infer.engine.model_choice import read_config
from infer.engine.tokenizer.tokenizer import load_vocabulary
from infer.engine.weights import hub

PEER_MODULES = {"openvino": "openvino_genai", "vllm": "vllm", "transformers": "transformers"}
LEAST_AGREEMENT = 0.9  # of greedy answers. A near-tie may fall either way, and all that follows it then differs


class Run(NamedTuple):
    seconds: float
    prompt_tokens: list[int]
    answers: list[list[list[int]]]
    computed_prompt_tokens: int = 0


def output_of(*command: object, **variables: str) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout and json.loads(done.stdout.splitlines()[-1])


def run_infer(model: str, workload: Path, *more_options: str, checkout: Path | None = None) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"PYTHONPATH": folder} if checkout else {}
        if checkout:
            Path(folder, "infer").symlink_to(checkout.resolve())
        infer, output = (sys.executable, "-P", "-m", "infer.cli"), Path(folder) / "out.jsonl"
        options = ("--raw", "--token-ids", "--device", "cpu", "--generation-config", "none", *more_options)
        output_of(*infer, "run", workload, "--model", model, "-o", output, *options, **variables)
        status = output_of(*infer, "status", output, "--json", **variables)
        records = [json.loads(line) for line in output.read_bytes().splitlines()]
    answers = [[sample["token_ids"] for sample in record.get("samples", [record])] for record in records]
    prompt_tokens = [record["prompt_tokens"] for record in records]
    return Run(status["run_seconds"], prompt_tokens, answers, status["computed_prompt_tokens"])


def require_same_work(name: str, run: Run, rows: list[dict[str, Any]], ours: Run) -> None:
    lengths = [[len(answer) for answer in answers] for answers in run.answers]
    if run.prompt_tokens != ours.prompt_tokens or lengths != [[row["max_tokens"]] * row.get("n", 1) for row in rows]:
        sys.exit(f"{name} did not do the work that was asked: its prompts or answers have other lengths")
    same = [a == b for row, a, b in zip(rows, run.answers, ours.answers, strict=True) if not row.get("temperature")]
    if sum(same) < LEAST_AGREEMENT * len(same):
        sys.exit(f"{name} agrees with infer on only {sum(same)} of {len(same)} greedy answers")


def measure(
    model: str, workload: Path, peers: dict[str, str], repeats: int, checkout: Path | None
) -> tuple[dict[str, float], float]:
    """Each engine's best time and the floor, and the prompt tokens that infer computed over the distinct ones."""
    rows = [json.loads(line) for line in workload.read_bytes().splitlines()]
    if not all(
        isinstance(row, dict) and "prompt" in row and row.get("max_tokens") and row.get("ignore_eos") for row in rows
    ):
        sys.exit(
            f"every row of {workload} needs prompt, max_tokens and ignore_eos, so that all engines do the same work"
        )
    seconds: dict[str, float] = {}
    for _ in range(repeats):
        runs = {"infer": (ours := run_infer(model, workload, checkout=checkout))}
        for name, python in peers.items():
            runs[name] = Run(**output_of(python, Path(__file__).with_name("peer.py"), name, model, workload))
        for name, run in runs.items():
            require_same_work(name, run, rows, ours)
            seconds[name] = min(run.seconds, seconds.get(name, run.seconds))
    folder = hub.locate(model, None).folder
    prompts = load_vocabulary(folder).tokenizer.encode_batch([row["prompt"] for row in rows])
    asks = [(prompt.ids, row.get("n", 1), row["max_tokens"]) for prompt, row in zip(prompts, rows, strict=True)]
    greedy = {(tuple(ask[0]), ask[2]) for ask, row in zip(asks, rows, strict=True) if not row.get("temperature")}
    asks = [ask for ask, row in zip(asks, rows, strict=True) if row.get("temperature")]
    asks += [(list(prompt), 1, tokens) for prompt, tokens in greedy]  # equal greedy answers need computing only once
    floor = floor_of(read_config(folder), asks)
    seconds["floor"] = floor.flops / max(measure_peak(None) for _ in range(3))
    return seconds, ours.computed_prompt_tokens / floor.distinct_tokens


def table(results: dict[str, tuple[dict[str, float], float]], peers: list[str]) -> Iterator[str]:
    heads = [
        "workload",
        "infer, s",
        *(f"{name}, s (ratio)" for name in peers),
        "floor, s",
        "share of the floor's rate",
        "computed / distinct",
    ]
    yield f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}"
    for workload, (times, computed) in results.items():
        theirs = [f"{times[name]:.1f} ({times[name] / times['infer']:.2f})" for name in peers]
        cells = [
            workload,
            f"{times['infer']:.1f}",
            *theirs,
            f"{times['floor']:.1f}",
            f"{times['floor'] / times['infer']:.0%}",
            f"{computed:.3f}",
        ]
        yield f"| {' | '.join(cells)} |"
    for name in peers:
        mean = statistics.geometric_mean(times[name] / times["infer"] for times, _ in results.values())
        yield f"\ninfer is {mean:.2f} times as fast as {name}, by the geometric mean."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", action="append", choices=list(workloads.SHAPES), help="by default, all")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1, help="the best time counts")
    parser.add_argument(
        "--peer",
        action="append",
        metavar="NAME[=PYTHON]",
        help=f"{', '.join(PEER_MODULES)} or none, and the Python that has it. By default, those that this Python has",
    )
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--checkout", type=Path, help="time the infer in this folder, such as an earlier commit's")
    options = parser.parse_args()
    if options.checkout and not (options.checkout / "cli" / "__main__.py").exists():
        parser.error(f"{options.checkout} is not a checkout of infer: name the folder that holds cli/ and engine/")
    named = options.peer or [name for name, module in PEER_MODULES.items() if find_spec(module)]
    peers = {
        name: python or sys.executable for name, _, python in (each.partition("=") for each in named) if name != "none"
    }
    if unknown := set(peers) - set(PEER_MODULES):
        parser.error(f"no peer is named {unknown.pop()}")

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        shapes = options.shape or workloads.SHAPES
        for file in options.files or [workloads.write(s, Path(folder), options.scale, options.seed) for s in shapes]:
            results[file.stem] = measure(options.model, file, peers, options.repeats, options.checkout)
            print(file.stem, {name: round(time, 1) for name, time in results[file.stem][0].items()}, file=sys.stderr)
    print("\n".join(table(results, list(peers))))
    if options.chart:
        title = f"{options.model.rpartition('/')[2]} at float32: seconds for each workload, shorter is faster"
        options.chart.write_text(chart.bars(title, {name: times for name, (times, _) in results.items()}))


if __name__ == "__main__":
    main()
