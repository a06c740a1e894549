"""The multiple-choice recipe beside lm-evaluation-harness: do they pick the same, and how long does each take?

    python benchmarks/multiple_choice.py --harness-python PYTHON [--questions FILE] [--scoring likelihood-per-char]

PYTHON is an interpreter that has `lm_eval[hf]`. A FILE is JSON Lines, with `question` and a list of texts `choices`.
The harness is told that our pick is the right answer, so its own accuracy is the agreement. Both run in float32 on the
CPU. The times are of the whole commands, and the exit status is 1 if any pick differs.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workloads
from compare import output_of

Json = dict[str, Any]
Question = tuple[str, list[str]]

RECIPE = "Question: {{ question }}\nAnswer:"
METRICS = {"likelihood": "acc", "likelihood-per-char": "acc_norm"}

_CAPITALS = {
    "France": "Paris",
    "Colombia": "Bogotá",
    "Iceland": "Reykjavík",
    "Moldova": "Chișinău",
    "Japan": "東京",
    "Greece": "Αθήνα",
    "Egypt": "القاهرة",
    "Mexico": "Mexico City",
    "India": "New Delhi",
    "Togo": "Lomé",
}
_THINGS = ["apples", "stamps", "buttons", "tickets", "marbles", "candles", "spoons", "postcards"]
_PEOPLE = ["A cook", "A gardener", "The pilot", "A child", "The carpenter", "A nurse", "The driver"]
_DEEDS = ["picks up the", "walks past the", "carefully cleans the", "points at the", "sets down the", "measures the"]
_OBJECTS = ["wooden table", "heavy box", "kitchen knife", "blue door", "old map", "garden hose", "empty bucket"]
_ENDS = ["and smiles at the camera.", "before leaving the room.", "while the others watch.", "and then starts again."]
_AWKWARD = [
    ["New York", "New", "New York City", "New York"],
    ["yes", "Yes", " yes", "yes ", "YES"],
    ["1", "10", "100", "1.0", "1,000"],
    ['") and so on', "... or not at all", "!! it is so", "'s own idea", "?) of course"],
    ["🙂", "🙁 no", "naïve", "nai\u0308ve", "\u00a0fine"],
    ["\nfirst line", "two\nlines", "\ttabbed", "  two blanks"],
    ["same old", "same old", "same old"],
    ["the only choice"],
]


def _sum(rng: random.Random) -> Question:
    a, b, things = rng.randint(2, 400), rng.randint(2, 90), rng.choice(_THINGS)
    question = f"A box holds {a} {things}, and {b} more are put in. How many {things} does it hold now?"
    return question, [str(a + b + error) for error in (0, *rng.choices([-10, -1, 1, 2, 10, 100], k=3))]


def _capital(rng: random.Random) -> Question:
    countries = rng.sample(list(_CAPITALS), rng.randint(2, 5))
    return f"What is the capital of {countries[0]}?", [_CAPITALS[each] for each in countries]


def _story(rng: random.Random) -> Question:
    def sentence() -> str:
        return " ".join(map(rng.choice, (_PEOPLE, _DEEDS, _OBJECTS, _ENDS)))

    return f"{sentence()} {sentence()} What happens next?", [f"{sentence()} {sentence()}" for _ in range(4)]


def _lettered(rng: random.Random) -> Question:
    options = "".join(f"\n{letter}. {each}" for letter, each in zip("ABCD", rng.sample(_OBJECTS, 4), strict=True))
    return f"{workloads.note(rng, 4)}\nWhich of these fits the note best?{options}", list("ABCD")


def _awkward(rng: random.Random) -> Question:
    ending = rng.choice(["?", '?"', " (", ":", "? ", "?\n", "  ", " é"])
    return f"{rng.choice(_PEOPLE)} is asked about the {rng.choice(_OBJECTS)}{ending}", list(rng.choice(_AWKWARD))


def made_up(count: int, *, with_empty: bool) -> list[Json]:
    """They are shaped like the usual benchmarks' questions, and a fifth are awkward. Their answers play no part."""
    rng, rows = random.Random(0), []
    kinds: list[Callable[[random.Random], Question]] = [_sum, _capital, _story, _lettered, _awkward]
    for number in range(count):
        question, choices = kinds[number % len(kinds)](rng)
        choices += [""] * (with_empty and number % 23 == 4)
        rows.append({"question": question, "choices": rng.sample(choices, len(choices))})
    return rows


def _write(path: Path, rows: list[Json]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _read(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_infer(options: argparse.Namespace, rows: list[Json], folder: Path) -> tuple[float, list[Json]]:
    source, output = _write(folder / "questions.jsonl", rows), folder / "picks.jsonl"
    command = [sys.executable, "-P", "-m", "infer.cli", "run", source, "--model", options.model, "-o", output]
    command += ["--template", options.template, "--labels-field", "choices", "--label-scoring", options.scoring]
    command += ["--device", "cpu", *([] if options.chat else ["--raw"])]
    command += [] if options.delimiter is None else ["--label-delimiter", options.delimiter]
    began = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - began, _read(output)


def run_harness(options: argparse.Namespace, rows: list[Json], folder: Path) -> tuple[float, list[Json]]:
    task = {
        "task": "picks",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(_write(folder / "task.jsonl", rows))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": options.template,
        "doc_to_choice": "choices",
        "doc_to_target": "picked",
        "metric_list": [{"metric": METRICS[options.scoring]}],
    }
    task |= {} if options.delimiter is None else {"target_delimiter": options.delimiter}
    (folder / "picks.yaml").write_text(json.dumps(task))
    command = [options.harness_python, "-c", "from lm_eval.__main__ import cli_evaluate; cli_evaluate(); print('{}')"]
    command += ["--model", "hf", "--model_args", f"pretrained={options.model},dtype=float32", "--device", "cpu"]
    command += ["--tasks", folder / "picks.yaml", "--batch_size", options.batch_size]
    command += ["--log_samples", "--output_path", folder / "harness", *["--apply_chat_template"] * options.chat]
    began = time.perf_counter()
    output_of(*command, HF_DATASETS_CACHE=str(folder / "cache"))
    seconds, (samples,) = time.perf_counter() - began, (folder / "harness").rglob("samples_*.jsonl")
    return seconds, sorted(_read(samples), key=lambda sample: sample["doc_id"])


def differences(records: list[Json], samples: list[Json], metric: str) -> tuple[list[int], float]:
    """The questions on which the picks differ, and the largest difference in a choice's log-likelihood."""
    pairs = list(zip(records, samples, strict=True))
    gaps = [
        abs(ours - float(theirs))
        for record, sample in pairs
        for ours, (theirs, _) in zip(record["choice_logprobs"], sample["filtered_resps"], strict=True)
    ]
    return [record["index"] for record, sample in pairs if not sample[metric]], max(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--harness-python", required=True, metavar="PYTHON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=Path, metavar="FILE")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--scoring", choices=METRICS, default="likelihood")
    parser.add_argument("--template", default=RECIPE)
    parser.add_argument("--delimiter", help="if not the default of both")
    parser.add_argument("--chat", action="store_true", help="apply the chat template")
    parser.add_argument("--batch-size", type=int, default=8, help="the harness's")
    options = parser.parse_args()
    if options.questions:
        rows = _read(options.questions)[: options.count]
    else:  # the harness fails on a continuation that has no tokens
        rows = made_up(options.count, with_empty=options.delimiter != "" and not options.chat)
    with tempfile.TemporaryDirectory() as folder:
        our_time, records = run_infer(options, rows, Path(folder))
        picked = [row | {"picked": record["label_index"]} for row, record in zip(rows, records, strict=True)]
        their_time, samples = run_harness(options, picked, Path(folder))
    others, gap = differences(records, samples, METRICS[options.scoring])
    print("| questions | choices | same pick | largest difference in log-likelihood | infer, s | harness, s |")
    print("|---|---|---|---|---|---|")
    counts = f"{len(rows)} | {sum(len(row['choices']) for row in rows)} | {len(rows) - len(others)}"
    print(f"| {counts} | {gap:.1e} | {our_time:.1f} | {their_time:.1f} |")
    if others:
        sys.exit("\n".join(f"another pick: {json.dumps(rows[n])} {records[n]['choice_logprobs']}" for n in others))


if __name__ == "__main__":
    main()
