"""llguidance's matchers, each of which follows one answer through its grammar."""

from llguidance import LLExecutor, LLMatcher
from tokenizers import Tokenizer

from infer.engine.core.errors import BadRow
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.structured.grammars import grammar_of, in_brief
from infer.engine.structured.vocabulary import for_llguidance

_MOST_GRAMMARS = 64


class Matchers:
    """Hands out matchers. A grammar is compiled once, and then copied."""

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
