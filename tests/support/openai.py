"""Lines of an OpenAI batch file, and the `openai` package's verdict on a reply."""

import json

HI = [{"role": "user", "content": "Hi"}]


def chat(**body):
    return _request("/v1/chat/completions", {"messages": HI} | body)


def completions(**body):
    return _request("/v1/completions", {"prompt": "Hi"} | body)


def responses(**body):
    return _request("/v1/responses", {"input": "Hi"} | body)


def body_of(reply):
    return reply["response"]["body"]


def validated(reply):
    """Strictly, so that no value passes by being converted."""
    from openai.types import Completion, ErrorObject
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

    assert list(reply) == ["id", "custom_id", "response", "error"]
    assert (reply["response"]["status_code"] == 200) == (reply["error"] is None)
    body = body_of(reply)
    if reply["error"]:
        return ErrorObject.model_validate_json(json.dumps(body["error"]), strict=True)
    kind = {"chat.completion": ChatCompletion, "text_completion": Completion, "response": Response}[body["object"]]
    return kind.model_validate_json(json.dumps(body), strict=True)


def _request(url, body):
    return {"custom_id": "r", "method": "POST", "url": url, "body": body}
