"""A record is easy to read, and its text stays text."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from infer.cli.display.records import print_record
from infer.jobs.outputs.openai_replies import reply_to

CALL = {"id": "abc", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
PROBS = {"ham": 0.25, "spam": 0.75}


def sample(text="Paris.", reason="stop", stop=None, **more):
    return {"text": text, "finish_reason": reason, "stop_reason": stop, "completion_tokens": 3} | more


def record(*args, **more):
    return {"index": 4, "id": "a", "prompt_tokens": 37, "error": None, "input": None} | sample(*args, **more)


@pytest.fixture
def shown(capsys):
    def show(*args, **options):
        print_record(*args, **options)
        return capsys.readouterr().out

    return show


def test_a_record_has_a_heading_its_columns_and_its_answer(shown):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "A\nB"}]
    columns = {"stars": 5, "review": "Good\r\nand cheap", "messages": chat}
    assert shown(record("One.\n\nTwo.", input=columns, reasoning="Hm.")) == (
        '== index 4 | id "a" | stop | 37 prompt + 3 output tokens ==\n'
        "  Input:\n    stars: 5\n    review:\n      Good\n      and cheap\n"
        "    messages:\n      user: Hi\n      assistant:\n        A\n        B\n"
        "  Thinking:\n    Hm.\n  Answer:\n    One.\n\n    Two.\n\n"
    )


def test_a_prompt_takes_the_place_of_the_columns(shown):
    page = shown(record(input={"review": "Good"}), "Judge this:\nfine")
    assert "  Prompt:\n    Judge this:\n    fine\n" in page
    assert "Good" not in page


def test_json_is_indented_and_otherwise_as_written(shown):
    value = {"a": [1, {"b": 'x", {y'}], "empty": {}, "none": [], "é": None}
    body = shown(record(json.dumps(value, ensure_ascii=False))).partition("Answer:\n")[2]
    assert (
        body == "".join(f"    {line}\n" for line in json.dumps(value, indent=2, ensure_ascii=False).split("\n")) + "\n"
    )
    assert '"a": 1.50,\n      "a": 1e400' in shown(record('{"a":1.50,"a":1e400}'))
    assert '    {"a": 1,\n' in shown(record('{"a": 1,'))


@pytest.mark.parametrize(
    ("fields", "remarks"),
    [
        (sample(), []),
        (sample("Pa", "length", "max_tokens"), ["cut off at max_tokens"]),
        (sample("", "length", "context"), ["the answer is empty", "cut off at the end of the context"]),
        (sample("no no", "repetition"), ["cut off, since it fell into a loop"]),
        (sample(" \n"), ['the answer is empty: it is only " \\n"']),
        (sample("", "length", "max_tokens", completion_tokens=0), ["no answer was asked for"]),
        (sample("", tool_calls=[CALL]), []),
        (sample(truncated_tokens=1), ["the prompt was truncated by 1 token"]),
    ],
)
def test_what_is_wrong_with_an_answer_is_marked(shown, fields, remarks):
    assert re.findall(r"^  \[(.*)\]$", shown(record() | fields), re.MULTILINE) == remarks


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_long_input_loses_its_middle_and_an_answer_nothing(shown, separator):
    text = separator.join(f"w{number}" for number in range(2000))
    page = shown(record("ok"), text)
    head, left_out, tail = re.search(
        r"Prompt:\n(.*)\n  \[([\d,]+) characters left out\]\n(.*)\n  Answer", page, re.S
    ).groups()
    head, tail = (part.replace("\n    ", "\n").removeprefix("    ") for part in (head, tail))
    assert text.startswith(head)
    assert text.endswith(tail)
    assert len(head) + int(left_out.replace(",", "")) + len(tail) == len(text)
    assert "w1000" not in page + shown(record(input={"text": text}))
    assert all("w1000" in each for each in (shown(record(text)), shown(record(), text, whole=True)))


def test_a_long_chat_loses_its_middle(shown):
    long = record(input={"conversations": [{"from": "human", "value": f"turn {number}."} for number in range(100)]})
    assert "human: turn 14.\n  [70 turns left out]\n      human: turn 85." in shown(long)
    assert "turn 50." in shown(long, whole=True)


def test_equal_samples_are_shown_once(shown):
    page = shown(record(samples=[sample("yes"), sample("no"), sample("yes"), sample("yes", "length", "max_tokens")]))
    assert re.findall("-- (.*) --", page) == ["Samples 1, 3 of 4", "Sample 2 of 4", "Sample 4 of 4"]
    assert "| stop, length |" in page
    assert shown(record(samples=[sample()] * 3)).count("Paris.") == 1


def test_a_vote_and_a_choice_are_shown(shown):
    voted = record(samples=[sample("It is 7"), sample("7"), sample("8")], majority="7", votes=2)
    assert shown(voted).endswith("  Majority, with 2 of 3 votes:\n    7\n\n")
    assert "[no sample has an answer to vote with]" in shown(voted | {"majority": None, "votes": 0})
    chosen = record(label="spam", label_probs=PROBS, label_index=1, choice_logprobs=[-2.5, -1.25])
    assert "Choice: number 1, counting from 0. Logprobs in order: -2.500, -1.250" in shown(chosen)


def test_an_error_has_its_advice(shown):
    page = shown(record(None, "error", error={"code": "empty_prompt", "message": "a.csv, line 2: Add one"}))
    assert page == '== index 4 | id "a" | error ==\n  Error (empty_prompt):\n    a.csv, line 2: Add one\n\n'


@pytest.mark.parametrize("url", ["/v1/chat/completions", "/v1/responses"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reasoning": "Hm.", "tool_calls": [CALL]}, 'Tool call:\n    weather {\n      "city": "Oslo"\n    }'),
        (
            {"label": "spam", "label_probs": PROBS},
            "Label:\n    spam\n  Probabilities:\n     75.0%  spam\n     25.0%  ham",
        ),
        ({"finish_reason": "length", "stop_reason": "max_tokens"}, "[cut off at max_tokens]"),
        ({"finish_reason": "error", "error": {"code": "invalid_request", "message": "Mend it"}}, "    Mend it"),
    ],
)
def test_an_openai_reply_reads_like_any_record(shown, url, fields, words):
    own = record() | fields
    assert words in shown(own)
    assert shown(reply_to(own | {"reply": {"url": url, "model": "m", "repeated": {}}})) == shown(own)


def test_text_stays_text(shown):
    tricks = "[red]x[/red] :smile: \x1b[2J\x9b\r\u202e\u2066\u2028\x85\ud800\n== index 9 ==\n  Answer:\n  [cut off]"
    kept = "a\u00a0b\tc\u3000\U0001f468\u200d\U0001f469"
    everywhere = {"id": tricks, "input": {tricks: tricks}, "reasoning": tricks, "source": {"file": tricks, "row": 0}}
    page = shown(record(tricks + kept, **everywhere)) + shown(record(label=tricks, label_probs={tricks: 1.0}))
    assert kept in page
    assert page.replace(kept, "").replace("\n", "").isprintable()
    assert "[red]x[/red] :smile: \\x1b[2J" in page
    ours = [line.split()[0] for line in page.split("\n") if line and not line.startswith("    ")]
    assert ours == ["==", "Input:", "Thinking:", "Answer:", "==", "Label:", "Probabilities:"]


def printing(text, times=1, **environment):
    code = (
        f"from infer.cli.display.records import print_record\nfor _ in range({times}): print_record({record(text)!a})"
    )
    return {"args": [sys.executable, "-c", code], "env": os.environ | environment, "stderr": subprocess.PIPE}


def test_a_terminal_gets_colour_and_lines_that_keep_their_indent():
    reader, writer = pty.openpty()
    text = "[red]:smile: " + "word " * 20 + "字" * 50
    subprocess.run(**printing(text, TERM="xterm", COLUMNS="40", NO_COLOR=""), stdout=writer, check=True)
    os.close(writer)
    data = b""
    with suppress(OSError), open(reader, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            data += chunk
    assert b"\x1b[1;36m== index 4" in data
    lines = data.decode().partition("Answer:\x1b[0m\r\n")[2].split("\r\n")[:-2]
    assert all(line.startswith("    ") and len(line) + line.count("字") <= 40 for line in lines)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")


def test_a_narrow_encoding_and_a_reader_that_leaves_are_no_errors():
    with subprocess.Popen(**printing("é字 " * 100, 1000, PYTHONIOENCODING="latin-1"), stdout=subprocess.PIPE) as child:
        lines = [child.stdout.readline() for _ in range(3)]
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)
    assert lines[2] == b"    " + b"\xe9\\u5b57 " * 100 + b"\n"
