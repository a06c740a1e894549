"""Peak memory and speed of reading one large file of each format, as a job does before and while it runs.

    python benchmarks/reading.py [--gigabytes 2] [FORMAT...]

The Parquet file has a single row group, and its text is random, so that it is as large on disk as in memory. Each file
is read twice in a process of its own: once to count and lint its rows, and once to check and hand over each extent.
"""

import argparse
import base64
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from job_layer import Stopwatch, peak_memory

from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.checkpoint.manifest import InputIndex
from infer.jobs.core.options import JobSpec
from infer.jobs.inputs.job_input import Inputs
from infer.jobs.inputs.listing import list_inputs

PROMPT_BYTES = 1000
# What opens the file, a row's template, and what closes it.
TEXT_FORMATS = {
    "jsonl": ("", '{{"id": {}, "prompt": "{}"}}\n', ""),
    "json": ("[", '{{"id": {}, "prompt": "{}"}},', "]"),
    "csv": ("id,prompt\n", "{},{}\n", ""),
    "txt": ("", "{} {}\n", ""),
}
FORMATS = ("parquet", *TEXT_FORMATS, "jsonl.zst")


def prompts(rows: int) -> Iterator[str]:
    rng = random.Random(0)
    return (base64.b64encode(rng.randbytes(PROMPT_BYTES * 3 // 4)).decode() for _ in range(rows))


def write(path: Path, format: str, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if format == "parquet":
        table = pa.table({"id": range(rows), "prompt": pa.array(prompts(rows), pa.large_string(), size=rows)})
        pq.write_table(table, path, row_group_size=rows, compression="none")
        if pq.read_metadata(path).num_row_groups != 1:
            sys.exit("the file has more than one row group")
        return
    opening, row, closing = TEXT_FORMATS[format.removesuffix(".zst")]
    with pa.output_stream(path, buffer_size=2**20) as file:
        file.write(opening.encode())
        for number, prompt in enumerate(prompts(rows)):
            file.write(row.format(number, prompt).encode())
        file.write(closing.encode())


def read(path: Path) -> None:
    spec, began = JobSpec([path], "no model", {}), time.monotonic()
    inputs = Inputs(JobConfig.of(spec), InputIndex())
    inputs.name_files(list_inputs(spec, None))
    inputs.adopt(inputs.scan(None, Stopwatch(stop_at=1)))
    counted = time.monotonic()
    rows = sum(row.problem is None for _, extent in inputs.read(lambda indices: True) for row in extent)
    seconds = {"counting": counted - began, "reading": time.monotonic() - counted}
    print(json.dumps({"rows": rows, "peak": peak_memory("self"), **seconds}))


def measure(format: str, rows: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"in.{format}")
        subprocess.check_call([sys.executable, __file__, "--write", path, format, str(rows)])
        found, size = (
            json.loads(subprocess.check_output([sys.executable, __file__, "--read", path])),
            path.stat().st_size,
        )
    if found["rows"] != rows:
        sys.exit(f"{found['rows']:,} of {rows:,} rows were read")
    speeds = (f"{rows / found[phase]:,.0f}" for phase in ("counting", "reading"))
    return f"| {format} | {size / 10**9:.2f} | {rows:,} | {found['peak']} | {' | '.join(speeds)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=FORMATS, metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write(Path(options.write[0]), options.write[1], int(options.write[2]))
    elif options.read:
        read(options.read)
    else:
        print("| format | file, GB | rows | peak, MB | counting, rows/s | reading, rows/s |")
        print("|---|---|---|---|---|---|")
        for format in options.formats:
            print(measure(format, int(options.gigabytes * 10**9 / PROMPT_BYTES)), flush=True)


if __name__ == "__main__":
    main()
