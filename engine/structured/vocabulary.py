"""Gives llguidance a model's tokenizer."""

import json
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from infer.engine.core.errors import BadRow
from infer.engine.structured.grammars import in_brief
from infer.engine.tokenizer.token_bytes import TokenBytes, byte_level_spelling

Json = dict[str, Any]

_OWN_END: Json = {"content": "<|the end of a grammar|>", "special": True}
_OWN_END |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
_NO_PREFIX: dict[str, Json] = {"ByteLevel": {"add_prefix_space": False}, "Metaspace": {"prepend_scheme": "never"}}


def for_llguidance(tokenizer: Tokenizer, vocabulary: int | None) -> LLTokenizer:
    """The model's tokenizer as llguidance needs it: it must not change the text that a grammar forces.

    It gets a stop token of its own, since a model may have none, or several. The model's are added to the bitmasks.
    """
    description = json.loads(tokenizer.to_str())
    added = description["added_tokens"]
    description["added_tokens"] = [token for token in added if vocabulary is None or token["id"] < vocabulary]
    description["normalizer"] = _only_replacing_spaces(description["normalizer"])
    description["pre_tokenizer"] = _keeping_spaces(description["pre_tokenizer"])
    description["decoder"] = _recognisable(description["decoder"])
    _respell_added_tokens(description["added_tokens"], tokenizer)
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


def _keeping_spaces(pre_tokenizer: Json | None) -> Json:
    """Without adding a space before the text, or dropping those within it."""
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []
    kept = [step | _NO_PREFIX.get(step["type"], {}) for step in steps if step["type"] != "WhitespaceSplit"]
    return {"type": "Sequence", "pretokenizers": kept}


def _recognisable(decoder: Json | None) -> Json | None:
    """llguidance reads tokens' bytes off the decoder. It knows a lone ByteLevel, and one form of SentencePiece's."""
    steps: list[Json] = decoder.get("decoders", [decoder]) if decoder else []
    for step in steps:
        if step["type"] == "ByteLevel":
            return step
        if step["type"] == "Metaspace" or (step["type"] == "Replace" and step["content"] == " "):
            spaces = {"type": "Replace", "pattern": step.get("pattern") or {"String": step["replacement"]}}
            return {"type": "Sequence", "decoders": [spaces | {"content": " "}, {"type": "ByteFallback"}]}
    return decoder


def _respell_added_tokens(added: list[Json], tokenizer: Tokenizer) -> None:
    """So that llguidance finds the bytes in them that TokenBytes does."""
    token_bytes = TokenBytes(tokenizer)
    alphabet = set(byte_level_spelling(bytes(range(256))))
    for token in (token for token in added if not _is_control(token)):
        piece = str(tokenizer.id_to_token(token["id"]))  # normalized, and so perhaps with a space before it
        if token_bytes.is_byte_level and alphabet.issuperset(piece):
            piece = byte_level_spelling(token_bytes.bytes_of(token["id"]))
        token["content"] = piece


def _is_control(token: Json) -> bool:
    """llguidance takes any added <...> for one."""
    return bool(token["special"] or token["content"][:1] + token["content"][-1:] == "<>")


def _rename_control_tokens(added: list[Json], model: Json) -> None:
    """So that forced text which spells one, such as HTML's <s>, stays text."""
    if model["type"] not in ("BPE", "Unigram"):
        return
    controls = list(filter(_is_control, added))
    names = {token["content"]: f"<|control token {token['id']}|>" for token in controls}
    for token in controls:
        token["content"] = names[token["content"]]
    if model["type"] == "Unigram":
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    elif names.keys() & model["vocab"].keys():
        model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
