"""Sets the range that `infer try` gives beside the time that `infer run` then takes, from start to exit.

With no files, it takes the five workloads. Options after `--` go to both commands.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads


def timed(*arguments: object) -> tuple[float, str]:
    command, began = [sys.executable, "-m", "infer.cli", *map(str, arguments)], time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - began, output


def main() -> None:
    own, options = sys.argv[1:], list[str]()
    if "--" in own:
        own, options = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=int, default=1)
    given = parser.parse_args(own)
    print("| job | `try` takes, s | its range, s | the job takes, s | within |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = given.files or [workloads.write(shape, folder, given.scale, 0) for shape in workloads.SHAPES]
        for number, file in enumerate(files):
            job = [file, "--model", given.model, "--quiet", *(options if given.files else ["--raw", *options])]
            trying, printed = timed("try", *job, "--log-format", "json")
            low, high = json.loads(printed.splitlines()[-1])["job"]["seconds"]
            real, _ = timed("run", *job, "-o", folder / f"out-{number}.jsonl")
            within = "yes" if low <= real <= high else "NO"
            print(f"| `{file.stem}` | {trying:.0f} | {low:.0f} to {high:.0f} | {real:.0f} | {within} |", flush=True)


if __name__ == "__main__":
    main()
