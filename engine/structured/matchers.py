"""llguidance's matchers, each of which follows one answer through a grammar.

A model's tokenizer, as llguidance needs it. It must not change the text that a grammar forces.
"""

import json
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from infer.engine.core.errors import BadRow
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.structured.grammars import grammar_of, in_brief

_MOST_GRAMMARS = 64


class Matchers:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int | None) -> None:
        self.tokenizer = for_llguidance(tokenizer, vocabulary)
        self.executor = LLExecutor()
        self._fresh: dict[str, LLMatcher] = {}  # by grammar, the latest last

    def take(self, sampling: SamplingParams) -> LLMatcher:
        grammar = grammar_of(sampling) or ""
        self._keep(grammar, fresh := self._fresh.get(grammar) or LLMatcher(self.tokenizer, grammar, log_level=0))
        return fresh.deep_copy()

    def give_back(self, sampling: SamplingParams, matcher: LLMatcher) -> None:
        """A matcher builds its automaton as it goes, so copies of a used one make their masks sooner."""
        if not matcher.is_error() and matcher.reset():
            self._keep(grammar_of(sampling) or "", matcher)

    @staticmethod
    def failure(matcher: LLMatcher) -> BadRow:
        problem = in_brief(matcher.get_error())
        return BadRow("grammar_error", f"the grammar could not be followed ({problem}). Make it simpler")

    def _keep(self, grammar: str, matcher: LLMatcher) -> None:
        self._fresh.pop(grammar, None)
        self._fresh[grammar] = matcher
        if len(self._fresh) > _MOST_GRAMMARS:
            del self._fresh[next(iter(self._fresh))]


Json = dict[str, Any]

_OWN_END: Json = {"content": "<|the end of a grammar|>", "special": True}
_OWN_END |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def for_llguidance(tokenizer: Tokenizer, vocabulary: int | None) -> LLTokenizer:
    """It gets a stop token of its own, since a model may have none, or several. The masks see to the model's."""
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
