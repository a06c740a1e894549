"""Structured outputs: each sequence's progress through its thinking and its grammar, and the bitmasks that follow."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from infer.engine.core.batch import GrammarBitmask
from infer.engine.core.request import Thought, Tokens
from infer.engine.core.sequence import Sequence
from infer.engine.structured.reasoning import LONGEST_GAP, Phase, Tags, Thinking
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.engine.tokenizer.token_bytes import TokenBytes

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from infer.engine.structured.matchers import Matchers


class Allowed(NamedTuple):
    """The tokens that may come next: the matcher's and these."""

    matcher: "LLMatcher | None"
    tokens: list[int]


class StructuredState:
    """A grammar holds for the answer alone. But a model that has not begun to answer may still begin to think."""

    def __init__(self, manager: "StructuredManager", sequence: Sequence, thinking: Thinking | None) -> None:
        self._manager = manager
        self.stop_tokens = sequence.stop_tokens
        self.has_grammar = sequence.sampling.has_grammar
        self.overran = False  # its bitmask showed that nothing can follow, so the next token will be dropped
        self._sampling = sequence.sampling
        self._thinking = thinking
        self._matcher: LLMatcher | None = None  # made late, since thousands of sequences may be waiting
        self._gap = 0

    @property
    def phase(self) -> Phase:
        return self._thinking.phase if self._thinking else Phase.ANSWER

    @property
    def answer_start(self) -> int:
        return self._thinking.answer_start if self._thinking else 0

    @property
    def lead(self) -> str:
        return self._thinking.lead if self._thinking and not self.has_grammar else ""

    @property
    def trims(self) -> bool:
        """Whether blanks at the answer's start belong to the gap before it."""
        return bool(self._thinking and self._thinking.has_thought) and not self.has_grammar and not self.lead

    @property
    def owes_an_answer(self) -> bool:
        return self.has_grammar and self.phase is Phase.THINKING

    @property
    def is_incomplete(self) -> bool:
        """Its answer does not fit the grammar yet. A stop token that the mask allows now is part of the text."""
        return self.has_grammar and self.phase is not Phase.THINKING and not self._grammar.is_accepting()

    @property
    def may_loop(self) -> bool:
        """Whether something else will end a loop, and leave a better answer."""
        return self.has_grammar or bool(self._thinking and self._thinking.will_be_closed)

    @property
    def constrains(self) -> bool:
        return (self.has_grammar and self.phase is not Phase.THINKING) or bool(self._rest_of_a_tag())

    def allowed(self) -> Allowed:
        if tag := self._rest_of_a_tag():
            return Allowed(None, tag[:1])
        if self._thinking and self.phase is Phase.MAY_OPEN:
            return Allowed(self._grammar, self._thinking.rest_of_opener()[:1])
        return Allowed(self._grammar, self._blanks())

    def forced(self) -> list[int]:
        """Jump-forward decoding: the tokens that must come next. A bitmask would allow each of them alone."""
        if tag := self._rest_of_a_tag():
            return tag[:1]
        return self._grammar.compute_ff_tokens() if self.has_grammar and self.phase is Phase.ANSWER else []

    def take(self, output: Tokens) -> bool:
        """Takes the latest token, or drops one that overran. Returns whether the grammar has ended. Raises BadRow."""
        if self.overran:
            output.pop()
            self._require_no_error()
            return True
        if (thinking := self._thinking) and thinking.phase is not Phase.ANSWER:
            if not self._begins_the_grammar(thinking, output[-1]):
                self._gap += thinking.phase is Phase.GAP
                thinking.take(output)
                return False
            thinking.phase = Phase.ANSWER
        if not self.has_grammar:
            return False
        self._grammar.consume_token(output[-1])
        self._require_no_error()
        return self._grammar.is_stopped()

    def text(self, prompt: Tokens, output: Tokens) -> str:
        """The answer, without the thinking."""
        if self.phase is Phase.THINKING:
            return ""
        start = self.answer_start
        if self.has_grammar:  # the very bytes that it has matched, of which a decoder might drop a space
            return b"".join(map(self._manager.token_bytes.bytes_of, output[start:])).decode(errors="replace")
        text = self._manager.detokenizer.text(prompt + output[:start], output[start:])
        return text.lstrip() if self.trims else self.lead + text

    def close(self, output: Tokens) -> Thought | None:
        if self._matcher:
            self._manager.matchers.give_back(self._sampling, self._matcher)
            self._matcher = None
        return self._thinking.thought(output) if self._thinking else None

    @property
    def _grammar(self) -> "LLMatcher":
        if self._matcher is None:
            self._matcher = self._manager.matchers.take(self._sampling)
        return self._matcher

    def _blanks(self) -> list[int]:
        """Those that may still come between the thinking and the answer."""
        return self._manager.blanks if self.phase is Phase.GAP and self._gap < LONGEST_GAP else []

    def _begins_the_grammar(self, thinking: Thinking, token: int) -> bool:
        if not self.has_grammar or thinking.phase is Phase.THINKING or thinking.is_opening():
            return False
        return token not in self._blanks() and bool(self._grammar.validate_tokens([token]))

    def _require_no_error(self) -> None:
        if self._grammar.is_error():
            raise self._manager.matchers.failure(self._grammar)

    def _rest_of_a_tag(self) -> list[int]:
        if not self._thinking:
            return []
        if self.has_grammar and self._thinking.is_opening():
            return self._thinking.rest_of_opener()
        return self._thinking.due_closer()


class StructuredManager:
    """Holds the states of an engine's sequences, and what they share. llguidance is imported only for a grammar."""

    def __init__(self, detokenizer: Detokenizer, token_bytes: TokenBytes, context: int, vocabulary: int | None) -> None:
        self.detokenizer = detokenizer
        self.token_bytes = token_bytes
        self.states: dict[Sequence, StructuredState] = {}
        self._vocabulary = vocabulary
        self._context = context
        self._tags = lru_cache(16)(lambda pair: Tags(pair[0], pair[1], detokenizer, token_bytes))

    def open(self, sequence: Sequence) -> None:
        """Gives it a state, if it has a grammar or may think."""
        sampling, thinking = sequence.sampling, None
        if tags := sampling.tags:
            room = min(sampling.max_tokens, self._context - len(sequence.prompt))
            thinking = Thinking(self._tags(tags), sequence.prompt, sampling.thinking_token_budget, room)
        if thinking or sampling.has_grammar:
            self.states[sequence] = StructuredState(self, sequence, thinking)

    def bitmask(self, sequences: list[Sequence]) -> GrammarBitmask | None:
        """For those whose next token is constrained. It is made on the host, while the device runs the forward pass."""
        found = map(self.states.get, sequences if self.states else ())
        if not (states := {row: state for row, state in enumerate(found) if state and state.constrains}):
            return None
        import numpy as np  # only here, since the job's process imports this module

        vocabulary = self._vocabulary or self.detokenizer.tokenizer.get_vocab_size()
        allowed = [state.allowed() for state in states.values()]
        masks = np.zeros((len(states), -(-vocabulary // 32)), np.uint32)
        if matching := [(each.matcher, row) for row, each in enumerate(allowed) if each.matcher]:
            tokenizer = self.matchers.tokenizer
            words = -(-tokenizer.vocab_size // 32)  # the model may have more tokens, or fewer
            made = masks if words == masks.shape[1] else np.zeros((len(masks), words), np.uint32)
            self.matchers.executor.unsafe_compute_mask_ptr(matching, made.ctypes.data, made.strides[0], len(made))
            if made is not masks:
                masks[:, :words] = made[:, : masks.shape[1]]
            if (eos := tokenizer.eos_token) < vocabulary:  # llguidance's own
                masks[:, eos // 32] &= ~np.uint32(1 << eos % 32)
        for mask, state, (matcher, tokens) in zip(masks, states.values(), allowed, strict=True):
            is_whole = matcher and matcher.is_accepting()
            if matcher and (matcher.is_stopped() or (is_whole and not mask.any())):
                state.overran, mask[:] = True, 2**32 - 1
            elif is_whole:
                tokens = [*tokens, *state.stop_tokens]
            for token in tokens:
                if token < vocabulary:
                    mask[token // 32] |= 1 << token % 32
        return GrammarBitmask(list(states), masks.view(np.int32).data)

    @cached_property
    def matchers(self) -> "Matchers":
        from infer.engine.structured.matchers import Matchers

        return Matchers(self.detokenizer.tokenizer, self._vocabulary)

    @cached_property
    def blanks(self) -> list[int]:
        spelled = (self.token_bytes.tokens_of(text) for text in (" ", "\n", "\n\n"))
        return [tokens[0] for tokens in spelled if len(tokens) == 1]
