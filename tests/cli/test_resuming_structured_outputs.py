"""Reasoning, tool calls, schemas, labels and prompt logprobs are unchanged by a stop and a kill."""

import json
import signal

import pytest

from support.command import wait_for
from support.openai import chat
from support.talkers import PRINTS_TOOLS, answers, talker

CALL = '{"name": "now", "arguments": {"zone": "UTC"}}'
TOOLS = [{"type": "function", "function": {"name": "now"}}]
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 150, "maxItems": 150}
LONG = [
    {"prompt": "Call", "tools": TOOLS, "stop": "mm", "thinking_token_budget": 300},
    chat(tools=TOOLS, thinking_token_budget=300, logprobs=True),
    {"prompt": "Count", "guided_json": DIGITS, "temperature": 20, "n": 2, "thinking_token_budget": 0},
    {"prompt": "Score", "prompt_logprobs": 1, "thinking_token_budget": 300},
]
ROWS = [*LONG, *({"prompt": f"Row {n}", "labels": ["a", "bc"]} for n in range(4))]


@pytest.mark.slow
def test_a_stop_a_kill_and_a_resume_give_the_records_of_an_unbroken_run(job, tmp_path):
    script = ["</think>", "\n\n", "<tool_call>", CALL, "</tool_call>"]
    job.model = talker(tmp_path / "model", ["<|assistant|>", "<think>", "Hmm", "Hmm"], script, template=PRINTS_TOOLS)
    unbroken = answers(job, ROWS, row_settings=True)
    assert (unbroken[0]["reasoning"], unbroken[0]["tool_calls"][0]["function"]["name"]) == ("Hmm" * 300, "now")
    assert len({tuple(json.loads(sample["text"])) for sample in unbroken[2]["samples"]}) == 2

    for number in (signal.SIGTERM, signal.SIGKILL):
        trace = tmp_path / f"steps {number}"
        process = job.start(
            "--seed", 1, "--device", "cpu", "--row-settings", faults={"delay": 0.03, "trace": str(trace)}
        )
        wait_for(lambda trace=trace: trace.exists() and trace.read_text().count("\n") > 40)
        process.send_signal(number)
        assert process.wait() in (75, -signal.SIGKILL)
    half_written = job.half_written()
    assert [0 < half_written[index, 0] < 300 for index in range(len(LONG))] == [True] * len(LONG)
    job.infer_inline("resume", job.output.name, "--device", "cpu")
    assert job.records() == unbroken
