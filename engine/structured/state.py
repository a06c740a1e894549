"""Structured outputs: each sequence's progress through its thinking and its grammar, and the bitmasks that follow."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from infer.engine.core.batch import GrammarBitmask
from infer.engine.core.errors import BadRow
from infer.engine.core.request import Thought, Tokens, tokens_of
from infer.engine.core.sequence import Sequence
from infer.engine.core.turn_format import TurnFormat
from infer.engine.structured.reasoning import ChannelThinking, Thinking
from infer.engine.structured.turn_tokens import Phase, TurnTokens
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
        self._turn = sequence.turn
        self._thinking = thinking
        self._matcher: LLMatcher | None = None  # made late, since thousands of sequences may be waiting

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
        return bool(self.answer_start) and not self.has_grammar and not self.lead

    @property
    def has_thought(self) -> bool:
        return bool(self._thinking and self._thinking.closed)

    @property
    def is_undecided(self) -> bool:
        """What it has written may yet be the beginning of a marker."""
        return self.phase is Phase.BETWEEN and not self.has_thought

    @property
    def owes_an_answer(self) -> bool:
        return self.has_grammar and not self._is_at_the_grammar

    @property
    def is_incomplete(self) -> bool:
        """Its answer does not fit the grammar yet. A stop token that the mask allows now is part of the text."""
        return self.has_grammar and self._is_at_the_grammar and not self._grammar.is_accepting()

    @property
    def is_being_closed(self) -> bool:
        return bool(self._thinking and self._thinking.due)

    @property
    def may_loop(self) -> bool:
        """Whether something else will end a loop, and leave a better answer."""
        return self.has_grammar or bool(self._thinking and self._thinking.will_be_closed)

    @property
    def constrains(self) -> bool:
        thinking = self._thinking
        if thinking is None or thinking.phase is Phase.ANSWER:
            return self.has_grammar
        if thinking.due:
            return True
        return self.has_grammar and thinking.phase is Phase.BETWEEN and thinking.openings() is not None

    def allowed(self) -> Allowed:
        thinking = self._thinking
        if thinking is None or thinking.phase is Phase.ANSWER:
            return Allowed(self._grammar, [])
        if thinking.due:
            return Allowed(None, thinking.due[:1])
        return Allowed(self._grammar if thinking.may_answer else None, thinking.openings() or [])

    def banned(self, output: Tokens) -> list[int]:
        return self._thinking.banned(output) if self._thinking and not self.has_grammar else []

    def forced(self) -> list[int]:
        """Jump-forward decoding: the tokens that must come next. A bitmask would allow each of them alone."""
        if self._thinking and self.phase is not Phase.ANSWER:
            return self._thinking.due[:1]
        return self._grammar.compute_ff_tokens() if self.has_grammar else []

    def take(self, output: Tokens) -> bool:
        """Takes the latest token, or drops one that overran. Returns whether the answer has ended. Raises BadRow."""
        if self.overran:
            output.pop()
            self._require_no_error()
            return True
        if (thinking := self._thinking) and thinking.phase is not Phase.ANSWER:
            if not self._begins_the_grammar(thinking, output[-1]):
                thinking.take(output)
                return False
            thinking.phase = Phase.ANSWER
        if not self.has_grammar:
            return bool(thinking and thinking.ends_the_answer(output[-1]) and self.stop_tokens)
        self._grammar.consume_token(output[-1])
        self._require_no_error()
        return self._grammar.is_stopped()

    def text(self, prompt: Tokens, output: Tokens) -> str:
        """The answer, without the thinking and the markers around it."""
        thinking, start = self._thinking, self.answer_start
        if thinking and (text := thinking.unanswered()) is not None:
            return text.strip()
        if self.has_grammar:  # the very bytes that it has matched, of which a decoder might drop a space
            return b"".join(map(self._manager.token_bytes.bytes_of, output[start:])).decode(errors="replace")
        text = self._manager.detokenizer.text(prompt + output[:start], output[start:])
        text = text.lstrip() if self.trims else self.lead + text
        closer = self._turn.answer_closer if self._turn and thinking and thinking.is_wrapped else ""
        return text.rstrip().removesuffix(closer).rstrip() if closer else text

    def close(self, output: Tokens) -> Thought | None:
        if self._matcher:
            self._manager.matchers.give_back(self._sampling, self._matcher)
            self._matcher = None
        return self._thinking.thought(len(output)) if self._thinking else None

    @property
    def _grammar(self) -> "LLMatcher":
        if self._matcher is None:
            self._matcher = self._manager.matchers.take(self._sampling)
        return self._matcher

    @property
    def _is_at_the_grammar(self) -> bool:
        return not self._thinking or self.phase is Phase.ANSWER or self._thinking.may_answer

    def _begins_the_grammar(self, thinking: Thinking, token: int) -> bool:
        if not self.has_grammar or not thinking.may_answer or thinking.is_gap(token):
            return False
        return bool(self._grammar.validate_tokens([token]))

    def _require_no_error(self) -> None:
        if self._grammar.is_error():
            raise self._manager.matchers.failure(self._grammar)


class StructuredManager:
    """Holds the states of an engine's sequences, and what they share. llguidance is imported only for a grammar."""

    def __init__(self, detokenizer: Detokenizer, token_bytes: TokenBytes, context: int, vocabulary: int | None) -> None:
        self.detokenizer = detokenizer
        self.token_bytes = token_bytes
        self.states: dict[Sequence, StructuredState] = {}
        self._vocabulary = vocabulary
        self.vocabulary = vocabulary or detokenizer.tokenizer.get_vocab_size()
        self._context = context
        self.turn_tokens = lru_cache(16)(self._turn_tokens)

    def open(self, sequence: Sequence) -> None:
        """Gives it a state, if it has a grammar or may write something before its answer."""
        sampling, thinking = sequence.sampling, None
        if turn := sequence.turn:
            room = min(sampling.max_tokens, self._context - len(sequence.prompt))
            thinking = (ChannelThinking if turn.channels else Thinking)(
                self.turn_tokens(turn), sequence.prompt, sampling.thinking_token_budget, room, sampling.has_grammar
            )
        if thinking or sampling.has_grammar:
            self.states[sequence] = StructuredState(self, sequence, thinking)

    def accepts(self, sequence: Sequence, known: Tokens) -> bool:
        """Whether a saved answer fits the grammar. One that an earlier release began may not."""
        if not (known and sequence.sampling.has_grammar):
            return True
        self.open(sequence)
        state, output = self.states.pop(sequence), tokens_of()
        try:
            for token in known[:-1] if known[-1] in sequence.stop_tokens else known:
                output.append(token)
                if state.take(output):
                    break
        except BadRow:
            return False
        finally:
            state.close(output)
        return True

    def bitmask(self, sequences: list[Sequence]) -> GrammarBitmask | None:
        """For those whose next token is constrained. It is made on the host, while the device runs the forward pass."""
        found = map(self.states.get, sequences if self.states else ())
        if not (states := {row: state for row, state in enumerate(found) if state and state.constrains}):
            return None
        import numpy as np  # only here, since the job's process imports this module

        vocabulary = self.vocabulary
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

    def _turn_tokens(self, turn: TurnFormat) -> TurnTokens:
        return TurnTokens(turn, self.detokenizer.tokenizer, self.token_bytes)
