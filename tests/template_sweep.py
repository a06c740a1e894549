"""Runs a folder of chat templates through plain, thinking, calling and tool-result turns.

    .venv/bin/python tests/template_sweep.py FOLDER

For each template, transformers renders a known turn. A scripted runner then writes that turn in a real job, and the
record must give back what was rendered. Each cell of the table is one of:

    read       the record is right
    forced     a required call came back, but not in the template's own spelling
    refused    the job or the row was refused, with a reason
    -          transformers renders no such turn with this template
    MISREAD    anything else. The exit code is then 1
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from infer.engine.core.errors import Refusal
from support.parrot import parrot_model, parroted, question

THOUGHT, ANSWER, JSON = "Let me weigh it.", "It is 51.", '{"sum": 51}'
SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
KINDS = {"city": "string", "days": "integer", "exact": "boolean", "hours": "array", "zip": "string"}
PROPERTIES = {key: {"type": kind, "description": f"The {key}"} for key, kind in KINDS.items()}
PROPERTIES["hours"]["items"] = {"type": "integer"}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up", "parameters": PARAMETERS}}
    for name in ("get_weather", "get_time")
]
CALLS = [("get_weather", {"city": "São Paulo, SP", "days": 3, "exact": True, "hours": [6, 18], "zip": "01310"})]
CALLS += [("get_time", {"city": "Oslo"})]
SIMPLE = [("get_weather", {"city": "Oslo", "days": 3})]
NARROW = [
    {
        "name": "get_weather",
        "parameters": {
            "properties": {"city": {"enum": ["Lima", "Oslo"]}, "days": {"enum": [1, 3]}},
            "required": ["city", "days"],
        },
    }
]
SWITCHES = [{}, *({"enable_thinking": each, "thinking": each} for each in (True, False))]


class Case(NamedTuple):
    content: str = ""
    reasoning: str | None = None
    calls: list = []  # noqa: RUF012
    after_result: bool = False
    row: dict = {}  # noqa: RUF012


CASES = {
    "plain": Case(ANSWER),
    "thinking": Case(ANSWER, THOUGHT),
    "schema": Case(JSON, THOUGHT, row={"guided_json": SCHEMA}),
    "call": Case(calls=CALLS[:1]),
    "two calls": Case(calls=CALLS),
    "text, call": Case(ANSWER, calls=CALLS[:1]),
    "thinking, call": Case("", THOUGHT, CALLS[:1]),
    "required": Case(calls=SIMPLE, row={"tool_choice": "required", "parallel_tool_calls": False, "tools": NARROW}),
    "result": Case(ANSWER, after_result=True),
}


def spellings(content, reasoning, calls):
    """The assistant's message in each of the ways in which templates read one."""
    keys = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], reasoning) if reasoning else {}
    thoughts = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
    blocks = [{"type": "thoughts", "text": reasoning}, {"type": "response", "text": content}]
    contents = [content, content or None, [*thoughts, {"type": "text", "text": content}], {"blocks": blocks}]
    for each, encode in product(contents, (dict, json.dumps)):
        listed = [
            {"id": f"call{at:05}", "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
            for at, (name, arguments) in enumerate(calls)
        ]
        yield {"role": "assistant", "content": each} | keys | ({"tool_calls": listed} if calls else {})


def rendered(template, messages, tools, variables, asking):
    """The user's text is given as text, or else as a part."""
    variables = variables | {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": asking}
    first, *rest = messages
    for content in (first["content"], [{"type": "text", "text": first["content"]}]):
        with suppress(Exception):
            (text,), _ = render_jinja_template(
                [[first | {"content": content}, *rest]], tools, None, template, **variables
            )
            if first["content"] in text:
                return text
    return ""


def scripted(template, number, case):
    """A row, what the model writes for it, and the reasoning in that. None if transformers renders no such turn."""
    tools = TOOLS if case.calls or case.after_result else None
    chat = [{"role": "user", "content": question(number)}]
    if tools and "get_time" not in rendered(template, chat, tools, {}, True):  # as DeepSeek-V3's users must
        chat.insert(0, {"role": "system", "content": "You can call get_weather and get_time."})
    if case.after_result:
        result = {"role": "tool", "tool_call_id": "call00000", "content": "Rain"}
        chats = [[*chat, each, result] for each in spellings("", None, SIMPLE) if isinstance(each["content"], str)]
        chat = next((each for each in chats if "Rain" in rendered(template, each, tools, {}, True)), chats[0])
    last = "Rain" if case.after_result else question(number)
    for is_strict, reasoning, variables in product((True, False), dict.fromkeys([case.reasoning, THOUGHT]), SWITCHES):
        asked = rendered(template, chat, tools, variables, True).rpartition(last)
        for message in spellings(case.content, reasoning, case.calls) if asked[1] else ():
            whole = rendered(template, [*chat, message], tools, variables, False).rpartition(last)[2]
            if script := _written(asked[2], whole, case, reasoning, is_strict):
                row = {"messages": chat, "tools": tools, "chat_template_kwargs": variables} | case.row
                return row, script, THOUGHT if THOUGHT in script else None
    return None


def _written(prompt, whole, case, reasoning, is_strict):
    """Where a template strips the <think> that its generation prompt opens, the thinking is put back."""
    if (
        case.content not in whole
        or not all(name in whole for name, _ in case.calls)
        or re.search("""["']type["']: ["'](text|thoughts)""", whole)
    ):
        return None
    if '\\"city' in whole or (case.content and case.calls and whole.index(case.content) > whole.index("get_weather")):
        return None
    has_its_thought = (reasoning or "") in whole
    if is_strict:
        return whole.removeprefix(prompt) if has_its_thought and whole.startswith(prompt) else None
    pieces = (re.findall(r"<[^<>]*>|.", each, re.DOTALL) for each in (prompt, whole))
    same = next((at for at, (a, b) in enumerate(zip(*pieces, strict=False)) if a != b), None)
    shared = "".join(re.findall(r"<[^<>]*>|.", prompt, re.DOTALL)[:same])
    opened, own = prompt.removeprefix(shared).strip(), whole.removeprefix(shared)
    if opened == "<think>" and THOUGHT not in own:
        return f"{THOUGHT}\n</think>\n\n{own.removeprefix('</think>')}"
    is_closed = not opened or bool(re.search(r"</think>$|<channel\|>$|END_THINKING\|>$", opened))
    return own if has_its_thought and is_closed != (THOUGHT in own) else None


def outcome(case, script, reasoning, record):
    if record["error"]:
        return "refused"
    calls = (
        [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in record["tool_calls"] or []]
        if case.calls
        else []
    )
    # A template may print the text beside a call as thinking, and a turn may end after its first call.
    said = " ".join(filter(None, [record.get("reasoning"), record["text"].strip()]))
    is_one_turn = not re.search(r"get_weather.*assistant.*get_time", script, re.DOTALL)
    is_right = calls in (case.calls, case.calls[: None if is_one_turn else 1]) and record["finish_reason"] == "stop"
    if "tool_choice" in case.row and calls == [("get_weather", {"city": "Lima", "days": 1})]:  # the lowest tokens
        return "forced"
    if case.calls and case.content:
        return "read" if is_right and said == " ".join(filter(None, [reasoning, case.content])) else "MISREAD"
    return (
        "read"
        if is_right and (record.get("reasoning"), record["text"].strip()) == (reasoning, case.content)
        else "MISREAD"
    )


def sweep(template, folder):
    """The outcome of each case, and what went with those that were not read."""
    made = {name: scripted(template, number, case) for number, (name, case) in enumerate(CASES.items())}
    scripts = [each[1] if each else "" for each in made.values()]
    outcomes, notes = dict.fromkeys(CASES, "-"), {}
    if not (made := {name: each for name, each in made.items() if each}):
        return outcomes, notes
    model = parrot_model(folder / "model", template, "".join(scripts))
    needs_tools = {} if "plain" in made else {"tools": TOOLS}
    try:
        records = parroted(model, [row for row, _, _ in made.values()], scripts, **needs_tools)
    except Refusal as refusal:
        return outcomes | dict.fromkeys(made, "refused"), {"the job": str(refusal)}
    for (name, (_, script, reasoning)), record in zip(made.items(), records, strict=True):
        outcomes[name] = outcome(CASES[name], script, reasoning, record)
        if outcomes[name] != "read":
            shown = {key: record.get(key) for key in ("reasoning", "text", "tool_calls", "finish_reason")}
            notes[name] = record["error"]["message"] if record["error"] else f"{script!r} gave {shown}"
    return outcomes, notes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="of .jinja files")
    paths, totals, all_notes = sorted(parser.parse_args().folder.glob("*.jinja")), Counter(), []
    print(f"| template | {' | '.join(CASES)} |\n|{'---|' * (1 + len(CASES))}")
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            outcomes, notes = sweep(path.read_text(encoding="utf-8"), Path(folder))
        print(f"| {path.stem} | {' | '.join(outcomes.values())} |", flush=True)
        totals.update(outcomes.values())
        all_notes += [f"{path.stem}, {name}: {note}" for name, note in notes.items()]
    print("", *all_notes, "", f"{len(paths)} templates: {dict(totals)}", sep="\n")
    return 1 if totals["MISREAD"] or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
