"""Records in OpenAI's batch form.

The journal holds every record in infer's own form, which is all that totals, retries and exports know. That of a
request begins with the little else that its reply needs, and becomes the reply on its way out.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from infer.jobs import json_values
from infer.jobs.openai.fields import CHAT, COMPLETIONS, RESPONSES
from infer.jobs.records import REPLY, Record, Sample, samples_in

Json = dict[str, Any]

_STORED_OPENING = b'{"%s":' % REPLY.encode()
_OUR_FAULTS = ("nan_logits", "engine_crash")
_CREATED = 0  # records hold no clock times, so that equal jobs give equal records


def presented(stored: bytes) -> bytes:
    """A record of either form, as the output has it."""
    return json_values.dumps(reply_to(json_values.loads(stored))) if stored.startswith(_STORED_OPENING) else stored


def reply_to(record: Record) -> Json:
    """A failure is told twice: OpenAI's readers look for it in the status code, and vLLM's in `error`."""
    index, error = record["index"], record["error"]
    if error:
        status = 500 if error["code"] in _OUR_FAULTS else 400
        kind = "server_error" if status == 500 else "invalid_request_error"
        body = {"error": {"message": error["message"], "type": kind, "param": None, "code": error["code"]}}
    else:
        status, body = 200, _BODIES[record[REPLY]["url"]](record, record[REPLY])
    response = {"status_code": status, "request_id": f"req_{index}", "body": body}
    return {"id": f"batch_req_{index}", "custom_id": record["id"], "response": response, "error": error}


def _chat(record: Record, asked: Json) -> Json:
    def choice(number: int, sample: Sample) -> Json:
        message = {"role": "assistant", "content": asked.get("echo", [""])[0] + sample["text"], "refusal": None}
        entries = sample.get("logprobs")
        logprobs = None if entries is None else {"content": _token_logprobs(entries), "refusal": None}
        return {"index": number, "message": message, "logprobs": logprobs} | _ending(sample)

    choices = [choice(*each) for each in enumerate(samples_in(record))]
    body = _with_choices(record, f"chatcmpl-{record['index']}", "chat.completion", choices)
    return body | {"prompt_token_ids": asked["prompt_token_ids"][0]} if "prompt_token_ids" in asked else body


def _completion(record: Record, asked: Json) -> Json:
    samples, choices = samples_in(record), []
    for number, sample in enumerate(samples):
        echo, prompt = (
            asked[name][number * len(asked[name]) // len(samples)] if name in asked else None
            for name in ("echo", "prompt_token_ids")
        )
        entries = sample.get("logprobs")
        logprobs = None if entries is None else _parallel_logprobs(entries, len(echo or ""))
        choice = {"index": number, "text": (echo or "") + sample["text"], "logprobs": logprobs} | _ending(sample)
        choices.append(choice if prompt is None else choice | {"prompt_token_ids": prompt})
    return _with_choices(record, f"cmpl-{record['index']}", "text_completion", choices)


def _response(record: Record, asked: Json) -> Json:
    index, sample = record["index"], samples_in(record)[0]
    status = "completed" if sample["finish_reason"] == "stop" else "incomplete"
    logprobs = _token_logprobs(sample.get("logprobs") or [])
    content = [{"type": "output_text", "text": sample["text"], "annotations": [], "logprobs": logprobs}]
    return {
        "id": f"resp_{index}",
        "object": "response",
        "created_at": _CREATED,
        "model": asked["model"],
        "status": status,
        "error": None,
        "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
        "output": [
            {"type": "message", "id": f"msg_{index}", "status": status, "role": "assistant", "content": content}
        ],
        "parallel_tool_calls": False,
        "tool_choice": "none",
        "tools": [],
        **asked["repeated"],
        "usage": {
            "input_tokens": record["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": record["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": record["prompt_tokens"] + record["completion_tokens"],
        },
    }


_BODIES: dict[str, Callable[[Record, Json], Json]] = {CHAT: _chat, COMPLETIONS: _completion, RESPONSES: _response}


def _with_choices(record: Record, id_: str, kind: str, choices: list[Json]) -> Json:
    counts = {name: record[name] for name in ("prompt_tokens", "completion_tokens")}
    head = {"id": id_, "object": kind, "created": _CREATED, "model": record[REPLY]["model"]}
    return head | {"choices": choices, "usage": counts | {"total_tokens": sum(counts.values())}}


def _ending(sample: Sample) -> Json:
    """OpenAI has no word for a loop that was cut short, so vLLM's `stop_reason` tells of it."""
    reason = sample["finish_reason"]
    ending = {"finish_reason": "stop" if reason == "stop" else "length", "stop_reason": sample["stop_reason"] or reason}
    return ending | {"token_ids": sample["token_ids"]} if "token_ids" in sample else ending


def _token_logprobs(entries: list[Json]) -> list[Json]:
    def token(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"], "bytes": entry["bytes"]}

    return [token(entry) | {"top_logprobs": list(map(token, entry["top"]))} for entry in entries]


def _parallel_logprobs(entries: list[Json], offset: int) -> Json:
    """Each position's alternatives include the token that was drawn."""
    tokens = [_key(entry) for entry in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{_key(each): each["logprob"] for each in (*entry["top"], entry)} for entry in entries],
        "text_offset": list(accumulate((_characters(entry) for entry in entries), initial=offset))[:-1],
    }


def _key(entry: Json) -> str:
    """Parts of characters would all be one replacement character, and overwrite each other as keys."""
    token: str = entry["token"]
    if "\ufffd" not in token or list(token.encode()) == entry["bytes"]:
        return token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])


def _characters(entry: Json) -> int:
    """Those that begin in this token."""
    return sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
