"""What a call of `LLM.generate` costs beyond its own work, once the model is loaded.

python benchmarks/second_call.py HuggingFaceTB/SmolLM2-135M-Instruct

Each call has one short row. Its own work is the time for which the engine's process is in a step, and the rest of its
time is what it adds. The first call with each set of options is shown apart from the median of the later ones.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from infer.engine.core.child_process import Channel
from infer.engine.engine import Engine
from infer.jobs.api import LLM, CallOptions
from infer.jobs.runtime import launch
from infer.jobs.workers.process import ProcessWorker
from infer.jobs.workers.serve import run_engine

CALLS: dict[str, CallOptions] = {
    "plain": {},
    "other sampling": {"temperature": 0.7, "top_p": 0.9, "seed": 1},
    "a system message and a template": {"system": "Be brief.", "template": "Answer this: {{ prompt }}"},
    "other variables of the chat template": {"chat_template_kwargs": {"enable_thinking": False}},
    "labels": {"labels": ["yes", "no"]},
    "a schema": {"json_schema": {"type": "object", "properties": {"answer": {"type": "boolean"}}}},
    "another schema": {"json_schema": {"type": "object", "properties": {"count": {"type": "integer"}}}},
}


def run_timed_engine(job: Channel) -> None:
    """The engine's process. It appends each step's seconds to a file."""
    step = Engine.step

    def timed(*arguments: Any) -> Any:
        began, completions = time.perf_counter(), step(*arguments)
        with Path(os.environ["STEP_SECONDS"]).open("a") as file:
            print(time.perf_counter() - began, file=file)
        return completions

    with mock.patch.object(Engine, "step", timed):
        run_engine(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calls", type=int, default=6, help="with each set of options")
    options = parser.parse_args()
    machinery = launch.Machinery(partial(ProcessWorker, target="second_call:run_timed_engine"))
    with tempfile.NamedTemporaryFile("r") as steps, mock.patch.object(launch, "Machinery", return_value=machinery):
        os.environ["STEP_SECONDS"] = steps.name
        with LLM(options.model, workers=1) as llm:
            steps.read()  # those of loading
            print("| options | own work, ms | the first call adds | a later one adds |\n|---|---|---|---|")
            for name, own in CALLS.items():
                work, added = [], []
                for number in range(options.calls):
                    began = time.perf_counter()
                    (record,) = llm.generate([f"Is {number} an even number?"], **own | {"max_tokens": 4})
                    seconds = time.perf_counter() - began
                    assert not record["error"], record
                    work.append(1000 * sum(map(float, steps.read().split())))
                    added.append(1000 * seconds - work[-1])
                print(
                    f"| {name} | {statistics.median(work):.0f} | {added[0]:.0f} | {statistics.median(added[1:]):.0f} |"
                )


if __name__ == "__main__":
    main()
