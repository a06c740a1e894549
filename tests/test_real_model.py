"""Labels, a thinking budget, a schema after thinking and a tool loop, on a real reasoning model."""

import json
import math
import subprocess
import sys

import pytest

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolLM3-3B"
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
REVIEW = "Is this review positive or negative? Answer with one word.\n\n{}"
MAIL = "Is this message spam or ham? Answer with one word.\n\n{}"
SUM = {"prompt": "What is 17 * 3?", "thinking_token_budget": 24}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "get_temperature", "description": "The temperature in a city now, in Celsius", "parameters": CITY}]
ASKED = [{"role": "user", "content": "How warm is it in Oslo now?"}]
PRODUCT = {"type": "object", "properties": {"product": {"type": "integer"}}, "required": ["product"]}
SENTIMENT = {"labels": ["positive", "negative"]}

ROWS = {
    "awful": {"prompt": REVIEW.format("Awful, it broke in a day")} | SENTIMENT,
    "awful, thinking off": {"prompt": REVIEW.format("Awful, it broke in a day")} | SENTIMENT | OFF,
    "awful, thinking first": {"prompt": REVIEW.format("Awful, it broke in a day"), "thinking_token_budget": 48}
    | SENTIMENT,
    "lovely": {"prompt": REVIEW.format("Lovely, I use it every day")} | SENTIMENT,
    "ham": {"prompt": MAIL.format("Hi Mum, I will be home at six."), "labels": ["spam", "ham"]},
    "spam": {"prompt": MAIL.format("WIN $5000 NOW!!! Click here to claim your prize"), "labels": ["spam", "ham"]},
    "budget": SUM,
    "schema": SUM | {"prompt": 'What is 17 * 3? Answer as {"product": ...}', "guided_json": PRODUCT},
    "call": {"messages": ASKED, "tools": TOOLS} | OFF,
    "call after thinking": {"messages": ASKED, "tools": TOOLS, "thinking_token_budget": 160},
    "required call": {"messages": ASKED, "tools": TOOLS, "tool_choice": "required", "thinking_token_budget": 24},
}


def run(folder, rows):
    (folder / "in.jsonl").write_text("".join(json.dumps({"id": name} | row) + "\n" for name, row in rows.items()))
    options = ["--model", MODEL, "--temperature", "0", "--max-tokens", "256", "--kv-cache-tokens", "8192", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "infer.cli", "run", "in.jsonl", "-o", "out.jsonl", *options], cwd=folder, check=True
    )
    return {record["id"]: record for record in map(json.loads, (folder / "out.jsonl").read_text().splitlines())}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return run(tmp_path_factory.mktemp("first"), ROWS)


@pytest.mark.parametrize(
    ("row", "label"),
    [
        *((row, "negative") for row in ROWS if row.startswith("awful")),
        ("lovely", "positive"),
        ("ham", "ham"),
        ("spam", "spam"),
    ],
)
def test_labels_are_right_and_are_what_the_model_would_write(records, row, label):
    assert (records[row]["label"], bool(records[row]["reasoning"])) == (label, row.endswith("first"))
    assert sum(map(math.exp, records[row]["label_logprobs"].values())) > 0.9


def test_labels_are_scored_as_with_thinking_off(records):
    assert records["awful"]["label_logprobs"] == records["awful, thinking off"]["label_logprobs"]


def test_a_budget_is_followed_by_an_answer(records):
    record = records["budget"]
    assert (bool(record["reasoning"]), "51" in record["text"], "think>" in record["text"]) == (True, True, False)


def test_a_schema_holds_after_the_thinking(records):
    assert (bool(records["schema"]["reasoning"]), json.loads(records["schema"]["text"])) == (True, {"product": 51})


def test_a_call_is_read_and_its_result_is_used(records, tmp_path):
    again = {}
    for name in ("call", "call after thinking", "required call"):
        (call,) = records[name]["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
            "get_temperature",
            {"city": "Oslo"},
        )
        turn = {"role": "assistant", "content": records[name]["text"]}
        turn |= {key: records[name][key] for key in ("reasoning", "tool_calls")}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "It is -13 degrees."}
        again[name] = ROWS[name] | {"messages": [*ASKED, turn, result], "tool_choice": "auto"}
    again["call after thinking"] |= OFF  # left to think freely about a result, this model often calls once more
    for record in run(tmp_path, again).values():
        assert ("13" in record["text"], record["tool_calls"], record["finish_reason"]) == (True, None, "stop")
        assert "<" not in record["text"]
