"""The checks that end an answer."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from infer.engine.core.options import EngineLimits
from infer.engine.core.request import tokens_of
from infer.engine.core.sequence import Sequence
from infer.engine.sampling import stop_checker
from infer.engine.tokenizer.detokenizer import Detokenizer
from support.engines import request
from support.models import TOKENIZER, VOCABULARY, token


def ending_of(answer, tokenizer=TOKENIZER, prompt=(33,), **settings):
    """(tokens used, finish reason, stop reason, text)."""
    tokens = tokenizer.encode(answer, add_special_tokens=False).ids if isinstance(answer, str) else answer
    each = request(0, prompt, **{"max_tokens": len(tokens)} | settings)
    sequence = Sequence(each, 0, EngineLimits(10**6, 10**6, 0, 16, 1, 1, 1), frozenset([token("</s>")]))
    checks = stop_checker.checks_for(sequence, None, Detokenizer(tokenizer))
    for each_token in tokens:
        sequence.output.append(each_token)
        for check in checks:
            if finish := check(sequence.output):
                return len(sequence.output), *finish
    raise AssertionError("it did not end")


@pytest.mark.parametrize(
    ("answer", "settings", "expected"),
    [
        ("ab</s>", {}, (3, "stop", "</s>", "ab")),
        ("ab</s>c", {"ignore_eos": True}, (4, "length", "max_tokens", "abc")),
        ("abc", {"stop_token_ids": (token("b"),)}, (2, "stop", "b", "a")),
        ("aSTOPXb", {"stop": ("TOP",)}, (2, "stop", "TOP", "aS")),
        ("aSTOPXbc", {"stop": ("Xb",)}, (3, "stop", "Xb", "aSTOP")),
        ("aSTOPXb", {"stop": ("STOPX", "O")}, (2, "stop", "O", "aST")),
        ("a<|other|>b", {"stop": ("<|other|>",)}, (2, "stop", "<|other|>", "a")),
        ("a<|other|>bc", {"stop": ("<|other|>b",)}, (3, "stop", "<|other|>b", "a")),
        ("a<|other|>bc", {"stop": ("c",)}, (4, "stop", "c", "ab")),
        ("é日本語", {"stop": ("本",)}, (8, "stop", "本", "é日")),
        ("a.b.c.d", {"stop": (".",), "min_tokens": 4}, (6, "stop", ".", "a.b.c")),
        ("abc.", {"stop": (".",), "min_tokens": 4}, (4, "length", "max_tokens", "abc.")),
    ],
)
def test_an_answer_ends_where_it_should(answer, settings, expected):
    assert ending_of(answer, **settings) == expected


def test_streamed_text_is_the_start_of_the_whole_text_even_for_broken_characters():
    rng = random.Random(0)
    for _ in range(200):
        tokens = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 30))]
        *_, text = ending_of([*tokens, token("a"), token("STOPX"), token("~")], stop=("aSTOPX~",), ignore_eos=True)
        assert text == TOKENIZER.decode(tokens)


@pytest.mark.parametrize("stop", [(), ("!",)])
def test_an_answer_keeps_its_leading_space_under_sentencepiece(stop):
    tokenizer = Tokenizer(models.WordLevel({"▁It": 0, "▁is": 1, "▁Paris": 2, "!": 3}, unk_token="!"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert ending_of([2, 3], tokenizer, prompt=[0, 1], stop=stop)[3] == (" Paris" if stop else " Paris!")


@pytest.mark.parametrize("period", [1, 2, 7, 64, 300, 1024])
def test_an_exact_loop_is_stopped_soon_after_it_is_certain(period):
    rng = random.Random(period)
    lead, cycle = ([rng.randrange(200) for _ in range(length)] for length in (45, period))
    used, reason, *_ = ending_of(lead + cycle * (6000 // period))
    certain = 45 + max(stop_checker.SHORTEST_LOOP, stop_checker.FEWEST_REPEATS * period)
    assert reason == "repetition"
    assert certain - 2 <= used < certain + 32


@pytest.mark.parametrize("settings", [{"ignore_eos": True}, {"stop_loops": False}, {"min_tokens": 900}])
def test_a_loop_runs_on_when_asked_to(settings):
    assert ending_of([5] * 900, **settings)[:2] == (900, "length")


def test_a_list_that_only_nearly_repeats_is_no_loop():
    assert ending_of("".join(f'{{"row": {i}, "value": null, "unit": "none"}}\n' for i in range(100)))[1] == "length"


def test_finding_loops_agrees_with_trying_every_period():
    rng, found = random.Random(0), 0
    for _ in range(150):
        cycle = [rng.choice([0, 0, 0, 0, 0, 256]) for _ in range(rng.randint(1, 90))]
        tokens = (cycle * 400)[: rng.randint(200, 500)]
        tokens[rng.randrange(len(tokens) // 2)] = 1
        spans = {
            period: max(stop_checker.SHORTEST_LOOP, stop_checker.FEWEST_REPEATS * period) for period in range(1, 200)
        }
        expected = any(s <= len(tokens) and tokens[-s:-p] == tokens[p - s :] for p, s in spans.items())
        assert stop_checker.ends_in_loop(tokens_of(tokens)) == expected
        found += expected
    assert 20 < found < 130


def test_byte_fallback_loses_no_whole_character_and_no_leading_space():
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁the": 256}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    answer = [256, *"日本語".encode()[:-1]]
    assert Detokenizer(tokenizer).text(tokens_of(list("日本語".encode())), tokens_of(answer)) == " the日本\ufffd"
