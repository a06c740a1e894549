"""Runs one model through the fused decoder and on the transformers back end, and compares their speeds.

    python benchmarks/transformers_backend.py [FILE] [--model MODEL] [--repeats N]

With no file it makes the `mixed` workload. It runs on the CPU at float32, and loading is left out.
"""

import argparse
import json
import tempfile
from pathlib import Path

import workloads
from compare import require_same_work, run_infer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=1, help="the best time counts")
    options, times = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        file = options.file or workloads.write("mixed", Path(folder), 1, 0)
        rows = [json.loads(line) for line in file.read_bytes().splitlines()]
        for _ in range(options.repeats):
            fused, hf = (run_infer(options.model, file, "--model-impl", way) for way in ("fused", "transformers"))
            require_same_work("the transformers back end", hf, rows, fused)
            times.append((fused.seconds, hf.seconds))
    ours, theirs = map(min, zip(*times, strict=True))
    print(f"{file.stem}: fused {ours:.1f} s, transformers {theirs:.1f} s, which is {ours / theirs:.0%} of the speed")


if __name__ == "__main__":
    main()
