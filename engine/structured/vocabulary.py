"""Gives llguidance a model's tokenizer."""

import json
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from infer.engine.core.errors import BadRow
from infer.engine.structured.grammars import in_brief

Json = dict[str, Any]

_OWN_END: Json = {"content": "<|the end of a grammar|>", "special": True}
_OWN_END |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def for_llguidance(tokenizer: Tokenizer, vocabulary: int | None) -> LLTokenizer:
    """The model's tokenizer as llguidance needs it: it must not change the text that a grammar forces.

    It gets a stop token of its own, since a model may have none, or several. The model's are added to the bitmasks.
    """
    description = json.loads(tokenizer.to_str())
    added = description["added_tokens"]
    description["added_tokens"] = [token for token in added if vocabulary is None or token["id"] < vocabulary]
    description["normalizer"] = _only_replacing_spaces(description["normalizer"])
    _add_no_space(description["pre_tokenizer"] or {})
    _rename_control_tokens(description["added_tokens"], description["model"])
    end = max([len(description["model"]["vocab"]), *(token["id"] + 1 for token in description["added_tokens"])])
    description["added_tokens"].append(_OWN_END | {"id": end})
    try:
        return LLTokenizer(json.dumps(description), eos_token=end)
    except ValueError as error:
        problem = f"no grammar can be enforced with this model's tokenizer ({in_brief(str(error))})"
        raise BadRow("grammar_error", f"{problem}. Choose another model") from None


def _only_replacing_spaces(normalizer: Json | None) -> Json:
    """SentencePiece writes a space as a character of its own. Any other step, such as NFC, changes the text."""
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    return {"type": "Sequence", "normalizers": [step for step in steps if step.get("pattern") == {"String": " "}]}


def _add_no_space(pre_tokenizer: Json) -> None:
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = False


def _rename_control_tokens(added: list[Json], model: Json) -> None:
    """So that forced text which spells one, such as HTML's <s>, stays text. llguidance takes any <...> for one."""
    if model["type"] != "BPE":
        return
    controls = [each for each in added if each["special"] or each["content"][:1] + each["content"][-1:] == "<>"]
    names = {token["content"]: f"<|control token {token['id']}|>" for token in controls}
    for token in controls:
        token["content"] = names[token["content"]]
    if names.keys() & model["vocab"].keys():
        model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
