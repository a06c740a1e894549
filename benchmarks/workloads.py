"""Five common shapes of batch job, made from generated text. Every row fixes its answer's length."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_PLACES = ["depot", "bakery", "library", "clinic", "orchard", "workshop", "museum", "harbour office", "print shop"]
_THINGS = ["crates", "invoices", "lamps", "tickets", "cables", "jars", "maps", "pallets", "badges", "filters"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "the weekend"]
_EVENTS = [
    "On {day} the {place} received {a} {things} and sent back {b}.",
    "A count at the {place} found {a} {things}, of which {b} were damaged.",
    "The {place} ordered {a} {things} at {b} dollars each, to arrive by {day}.",
    "By {day}, {b} of the {a} {things} had left the {place}.",
    "Staff at the {place} moved {a} {things} upstairs in {b} trips.",
    "Nobody at the {place} could account for {b} {things} after {day}.",
]


def note(rng: random.Random, sentences: int) -> str:
    def sentence() -> str:
        words = {"place": rng.choice(_PLACES), "things": rng.choice(_THINGS), "day": rng.choice(_DAYS)}
        return rng.choice(_EVENTS).format(a=rng.randint(20, 400), b=rng.randint(2, 19), **words)

    return " ".join(sentence() for _ in range(sentences))


def examples(rng: random.Random, count: int) -> str:
    return "".join(f"Report: {note(rng, 4)}\nSummary: {note(rng, 5)}\n\n" for _ in range(count))


def mixed(rng: random.Random, scale: int) -> Iterator[Row]:
    """Nothing shared, varied prompts, and answers with a long tail."""
    for number in range(96 * scale):
        length = min(320, 8 + int(rng.expovariate(1 / 60)))
        yield {"prompt": f"{number}: {note(rng, rng.choice([2, 3, 3, 5, 7, 15]))}\nSummary:", "max_tokens": length}


def fewshot(rng: random.Random, scale: int) -> Iterator[Row]:
    """An evaluation: the same solved examples before every question."""
    solved = examples(rng, 10)
    for _ in range(96 * scale):
        yield {"prompt": f"{solved}Report: {note(rng, 3)}\nSummary:", "max_tokens": rng.randint(32, 96)}


def classify(rng: random.Random, scale: int) -> Iterator[Row]:
    """Labelling: fixed instructions, a short item, and one token out."""
    shown = [note(rng, 3) for _ in range(6)]
    solved = "".join(f"Report: {text}\nDamage: {'yes' if 'damaged' in text else 'no'}\n\n" for text in shown)
    for number in range(256 * scale):
        yield {
            "prompt": f"Does it tell of damage?\n\n{solved}Report {number}: {note(rng, 3)}\nDamage:",
            "max_tokens": 1,
        }


def samples(rng: random.Random, scale: int) -> Iterator[Row]:
    """Sixteen sampled answers to each prompt."""
    for _ in range(10 * scale):
        prompt = f"{examples(rng, 2)}Report: {note(rng, 4)}\nSummary:"
        yield {"prompt": prompt, "max_tokens": 64, "n": 16, "temperature": 0.8, "top_p": 0.95}


def docqa(rng: random.Random, scale: int) -> Iterator[Row]:
    """Twelve questions on each long document, scattered through the file."""
    documents = [f"Log {number}\n\n{note(rng, 60)}" for number in range(10 * scale)]
    questions = [f"What happened {when} {day}?" for when in ("before", "after") for day in _DAYS]
    rows = [
        {"prompt": f"{text}\n\n{question}\nIn short,", "max_tokens": 16} for text in documents for question in questions
    ]
    yield from rng.sample(rows, len(rows))


SHAPES: dict[str, Callable[[random.Random, int], Iterator[Row]]] = {
    shape.__name__: shape for shape in (mixed, fewshot, classify, samples, docqa)
}


def write(shape: str, folder: Path, scale: int, seed: int) -> Path:
    path = folder / f"{shape}.jsonl"
    rows = SHAPES[shape](random.Random(f"{shape} {seed}"), scale)
    path.write_text("".join(json.dumps({"temperature": 0, **row, "ignore_eos": True}) + "\n" for row in rows))
    return path
