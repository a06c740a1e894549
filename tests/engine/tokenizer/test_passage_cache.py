"""Shared text is tokenized once, and every text gets the ids that the tokenizers library gives it whole."""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import cache
from itertools import product

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from tokenizers.normalizers import NFC, NFD, NFKC, Lowercase, Prepend, Replace, Strip
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Punctuation, Split, WhitespaceSplit

from infer.engine.tokenizer import cut_points, kimi, passage_cache
from infer.engine.tokenizer.chat_template import ChatTemplate
from infer.engine.tokenizer.passage_cache import PassageCache
from infer.engine.tokenizer.prompt_encoder import Form, Prompt, PromptEncoder
from infer.engine.tokenizer.tokenizer import Vocabulary, load_vocabulary

# What texts are made of: every way in which a stage could look across a cut.
BITS = (
    *("a", "b", "s", "B", "ab", "1", "12", "\u4e2d", "\u00e9", "e\u0301", "\u0130", "\ufb01", "\u0301", "\U0001f600"),
    *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u2581"),
    *(".", ". ", ":", "'", "'s", "/", ")", "\u3002", "\uff0c", "<", "<x>", "<y>"),
)
ADDED = ("<x>", "<y>", "<x><", "a b", "ab", "B", "1", "b.", ". a", "\n\n", "  ", " a", "s\n", "\u2581\u2581", "\ufb01.")

WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = WORD + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + BLANKS
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + BLANKS
)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
SPACES = Replace(" ", "\u2581")


def isolating(*patterns):
    return [Split(Regex(pattern), "isolated") for pattern in patterns]


# Normalizers, pre-tokenizers and the kind of model.
FAMILIES = {
    "GPT-2": ([], [ByteLevel(add_prefix_space=False)], "greedy"),
    "RoBERTa": ([], [ByteLevel(add_prefix_space=True)], "greedy"),
    "SmolLM": ([], [Digits(individual_digits=True), ByteLevel(add_prefix_space=False)], "greedy"),
    "Falcon": ([], [Punctuation("contiguous"), ByteLevel(add_prefix_space=False), Digits()], "greedy"),
    "Llama 3": ([], [*isolating(LLAMA_3), BYTES], "greedy"),
    "OLMo 2": ([], [Split(Regex(LLAMA_3), "removed", invert=True), BYTES], "greedy"),
    "Qwen": ([NFC()], [*isolating(LLAMA_3.replace("{1,3}", "")), BYTES], "greedy"),
    "o200k": ([], [*isolating(O200K), BYTES], "greedy"),
    "DeepSeek": ([], [*isolating(*DEEPSEEK), BYTES], "greedy"),
    "Kimi": ([], [*isolating("|".join(kimi.BRANCHES)), BYTES], "greedy"),
    "Llama 2": ([Prepend("\u2581"), SPACES], [], "by words"),
    "Mistral": ([], [Metaspace(prepend_scheme="first", split=False)], "by words"),
    "Gemma": ([SPACES], [Split(" ", "merged_with_previous")], "by words"),
    "Unigram": ([NFKC(), Lowercase(), Strip()], [WhitespaceSplit(), Metaspace()], "unigram"),
    "WordPiece": ([Lowercase()], [WhitespaceSplit()], "wordpiece"),
}
NORMALIZERS = (
    *(NFC(), NFKC(), NFD(), Lowercase(), Strip(), Prepend("\u2581"), SPACES, normalizers.BertNormalizer()),
    *(Replace(Regex(pattern["Regex"]), to) for pattern, to in cut_points.REPLACEMENTS if "Regex" in pattern),
    Replace("a ", "b"),
)
PRE_TOKENIZERS = (
    *(ByteLevel(add_prefix_space=space, use_regex=regex) for space, regex in product([False, True], repeat=2)),
    *(Metaspace(prepend_scheme=at, split=split) for at in ("always", "first", "never") for split in (False, True)),
    *(Digits(), Digits(individual_digits=True), WhitespaceSplit(), pre_tokenizers.BertPreTokenizer()),
    *(Punctuation(how) for how in ("isolated", "contiguous", "merged_with_previous")),
    *(
        Split(" ", "merged_with_previous"),
        Split(Regex(LLAMA_3), "contiguous"),
        Split(Regex(LLAMA_3), "merged_with_next"),
    ),
    *isolating(LLAMA_3, *DEEPSEEK, r"\p{L}+(?: \p{L}+)*|" + LLAMA_3, r"\p{L}+(?=\.)|\p{L}|" + LLAMA_3, r"(?<=a) b|\s"),
)
MODELS = ("greedy", "by words", "across words", "whole words", "no bytes", "unigram", "wordpiece")


def text_of(rng, bits):
    return "".join(rng.choices(BITS, k=bits))


@cache
def model_of(kind):
    """Its pieces are all pairs of characters, so that a split in the wrong place changes the ids."""
    plain = "".join(BITS) + "\u0307fi,"
    characters = sorted(
        {*plain, *BYTES.pre_tokenize_str(plain)[0][0]} - ({*"\u4e2d\u3002"} if kind == "no bytes" else set())
    )
    pairs = random.Random(0).sample(list(product(characters, repeat=2)), len(characters) ** 2)
    if kind in ("by words", "whole words", "no bytes"):
        pairs = [(a, b) for a, b in pairs if not a.isalnum() or b.isalnum()]
    pieces = ["<unk>", *characters, *map("".join, pairs)]
    if kind == "unigram":
        return models.Unigram([(piece, -1 - at % 7 / 10) for at, piece in enumerate(pieces)], 0)
    pieces += [f"##{each}" for each in characters] if kind == "wordpiece" else []
    pieces += [f"<0x{byte:02X}>" for byte in range(256) if kind != "no bytes"]
    pieces += map("".join, product("abs1\u2581", repeat=3)) if kind == "whole words" else []
    ids = {piece: at for at, piece in enumerate(p for p in pieces if kind != "whole words" or "\u2581" not in p[1:])}
    if kind == "wordpiece":
        return models.WordPiece(ids, unk_token="<unk>", max_input_chars_per_word=6)
    merges = [pair for pair in pairs if "".join(pair) in ids]
    options = {"byte_fallback": kind != "greedy", "ignore_merges": kind == "whole words"}
    return models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, **options)


def built(normalizing, splitting, kind):
    tokenizer = Tokenizer(model_of(kind))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    return tokenizer


def with_added_tokens(tokenizer, rng):
    for text in rng.sample(ADDED, rng.choice([0, 1, 2, 4])):
        flags = {flag: rng.random() < 0.2 for flag in ("lstrip", "rstrip", "single_word", "normalized", "special")}
        if text.isspace() or text[0] == "\u2581":  # the library cannot strip around these
            flags = {"normalized": False}
        tokenizer.add_tokens([AddedToken(text, **flags)])
    return tokenizer


def whole(tokenizer, texts):
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def assert_same_ids(tokenizer, rng, batches=(3, 3)):
    passages = PassageCache(tokenizer)
    for size in batches:
        head = text_of(rng, 8)
        texts = [head + text_of(rng, rng.choice([0, 3, 30])) for _ in range(size)] * 2
        assert list(map(list, passages.encode(texts))) == whole(tokenizer, texts), texts


def is_cut_at_words(tokenizer):
    cuts = cut_points.cut_points(tokenizer)
    return bool(cuts and re.search(cuts.pattern, "at home. 42 ways"))


@pytest.fixture
def cutting_everywhere(monkeypatch):
    monkeypatch.setattr(passage_cache, "PASSAGE", r"(?s).+?(?:%s|\Z)")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_cut_at_the_ends_of_words_and_keeps_its_ids(family, cutting_everywhere):
    rng = random.Random(family)
    assert is_cut_at_words(built(*FAMILIES[family]))
    assert_same_ids(built(*FAMILIES[family]), rng, [40, 3, 40])
    for _ in range(3):
        assert_same_ids(with_added_tokens(built(*FAMILIES[family]), rng), rng, [10, 3])


def random_tokenizer(rng):
    normalizing, splitting, kind = rng.choice(list(FAMILIES.values()))
    if rng.random() < 0.7:
        normalizing = rng.sample(NORMALIZERS, rng.choice([0, 1, 2]))
        branches = rng.sample(cut_points.BRANCHES, 4) + rng.choice([[], [r"\s+", cut_points.PUNCTUATION_BRANCHES[0]]])
        made = isolating("|".join(rng.sample(branches, len(branches)))) * 6
        splitting, kind = rng.sample([*PRE_TOKENIZERS, *made], rng.choice([0, 1, 2, 3])), rng.choice(MODELS)
    return with_added_tokens(built(normalizing, splitting, kind), rng)


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1500), marks=pytest.mark.slow)])
def test_any_mix_of_stages_and_added_tokens_keeps_its_ids(seeds, cutting_everywhere):
    cut = 0
    for seed in seeds:
        tokenizer = random_tokenizer(rng := random.Random(seed))
        cut += is_cut_at_words(tokenizer)
        try:
            assert_same_ids(tokenizer, rng, [12, 3])
        except AssertionError as error:
            error.add_note(f"seed {seed}: {json.loads(tokenizer.to_str()) | {'model': None}}")
            raise
    assert 0.3 < cut / len(seeds) < 0.8


@pytest.mark.parametrize(
    ("normalizer", "added", "text"),
    [(Lowercase(), "ab", "s aB. s"), (NFKC(), "\ufb01.", "s fi. s"), (SPACES, "a\u2581b", "s a b s")],
)
def test_an_added_token_that_only_normalizing_reveals_is_not_cut(normalizer, added, text, cutting_everywhere):
    tokenizer = built([normalizer], [ByteLevel(add_prefix_space=True)], "greedy")
    tokenizer.add_tokens([AddedToken(added, normalized=True)])
    assert tokenizer.token_to_id(added) in whole(tokenizer, [text])[0]
    assert list(map(list, PassageCache(tokenizer).encode([text] * 2))) == whole(tokenizer, [text] * 2)


@pytest.mark.parametrize("change", ["enable_truncation", "byte_fallback"])
def test_a_tokenizer_that_truncates_or_fuses_unknown_characters_is_not_cut(change):
    tokenizer = Tokenizer.from_str(built(*FAMILIES["Llama 2"]).to_str())
    if change == "byte_fallback":
        tokenizer.model.byte_fallback = False
    else:
        tokenizer.enable_truncation(20)
    texts = ["a \u6587\u5b57\u6587\u5b57\uff1f" * 20] * 2
    assert list(map(list, PassageCache(tokenizer).encode(texts))) == whole(tokenizer, texts)


def test_the_letters_and_separators_are_what_the_library_takes_them_for():
    letters = "".join(re.findall(f"[{cut_points.LETTERS}]", "".join(map(chr, range(0xD800)))))
    assert NFC().normalize_str(letters) == NFKC().normalize_str(letters) == letters
    assert len(Lowercase().normalize_str(letters)) == len(letters)
    assert not Split(Regex(r"[\p{L}0-9]+"), "removed").pre_tokenize_str(letters)
    separators = cut_points.SEPARATORS + NFKC().normalize_str(cut_points.SEPARATORS)
    assert not Split(Regex(r"[\p{P} \n]"), "removed").pre_tokenize_str(separators)


class Counting:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.characters, self.most_at_once = tokenizer, 0, 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.characters += (size := sum(map(len, texts)))
        self.most_at_once = max(self.most_at_once, size)
        return self._tokenizer.encode_batch_fast(texts, **options)


def prose(rng, sentences, space=" ", stop=". "):
    def word():
        return "".join(rng.choices("abs" if space else "\u4e2d\u6587\u5b57", k=rng.randint(2, 7)))

    return "".join(space.join(word() for _ in range(rng.randint(4, 9))) + stop for _ in range(sentences))


SHARING = {
    "first": lambda rng, shared: shared[0] + prose(rng, 1),
    "last": lambda rng, shared: prose(rng, 1) + shared[0],
    "scattered": lambda rng, shared: prose(rng, 1) + rng.choice(shared) + prose(rng, 1),
}


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(
    ("family", "place", "style"),
    [
        *(("Llama 3", place, ()) for place in SHARING),
        ("Llama 2", "scattered", ()),
        ("Unigram", "scattered", ()),
        ("Qwen", "scattered", ("", "\u3002")),
        ("GPT-2", "first", (" ", " ")),
    ],
)
def test_the_tokenizer_gets_little_more_than_each_rows_own_text(family, place, style, batch):
    rng, tokenizer = random.Random(0), built(*FAMILIES[family])
    shared = [prose(rng, 50, *style) for _ in range(3)]
    texts, passages = [SHARING[place](rng, shared) for _ in range(64)], PassageCache(counting := Counting(tokenizer))
    ids = [list(each) for at in range(0, len(texts), batch) for each in passages.encode(texts[at : at + batch])]
    assert ids == whole(tokenizer, texts)
    assert counting.characters < 0.25 * sum(map(len, texts))


def test_a_tokenizer_of_an_unknown_kind_still_shares_whole_turns():
    rng, tokenizer = random.Random(0), built([NFD()], [], "across words")
    tokenizer.add_special_tokens(["<x>"])
    system = prose(rng, 30)
    texts, counting = [f"<x>{system}<x>{prose(rng, 1)}<x>" for _ in range(20)], Counting(tokenizer)
    assert list(map(list, PassageCache(counting).encode(texts))) == whole(tokenizer, texts)
    assert counting.characters < 0.2 * sum(map(len, texts))


@pytest.mark.parametrize("stages", [FAMILIES["GPT-2"], ([NFD()], [], "across words")])
def test_the_tokenizer_gets_a_bounded_amount_of_text_at_once(stages, monkeypatch):
    monkeypatch.setattr(passage_cache, "MOST_AT_ONCE", 500)
    rng, tokenizer = random.Random(0), built(*stages)
    texts, counting = [*(prose(rng, 3) for _ in range(50)), ""], Counting(tokenizer)
    assert list(map(list, PassageCache(counting).encode(texts))) == whole(tokenizer, texts)
    assert counting.most_at_once < 500 + max(map(len, texts)) < counting.characters / 4


def test_spare_tokens_add_nothing_to_the_search_for_a_cut(cutting_everywhere):
    tokenizer = built(*FAMILIES["Llama 3"])
    tokenizer.add_special_tokens(["<x>"])
    before = cut_points.cut_points(tokenizer)
    tokenizer.add_special_tokens([f"<unused{number}>" for number in range(1000)])
    assert cut_points.cut_points(tokenizer) == before
    texts = ["<x>a<unused7><x><unused70> b"] * 2
    assert list(map(list, PassageCache(tokenizer).encode(texts))) == whole(tokenizer, texts)


def test_rows_that_share_nothing_are_seldom_searched_until_they_begin_to(monkeypatch):
    monkeypatch.setattr(passage_cache, "MOST_CREDIT", 100)
    rng, counting = random.Random(0), Counting(built(*FAMILIES["GPT-2"]))
    passages, shared = PassageCache(counting), prose(rng, 20)
    for _ in range(100):
        passages.encode([prose(rng, 10)])
    assert 0 < len(passages._seen) < 300  # of a thousand sentences
    for _ in range(2):  # it notices in the first round
        counting.characters = 0
        for _ in range(100):
            passages.encode([shared + prose(rng, 1)])
    assert counting.characters < 15 * len(shared)


def test_memory_is_bounded_and_threads_may_share_it(monkeypatch):
    monkeypatch.setattr(passage_cache, "MOST_BYTES", 5000)
    monkeypatch.setattr(passage_cache, "MOST_SEEN", 50)
    rng, tokenizer = random.Random(0), built(*FAMILIES["Llama 2"])
    passages, documents = PassageCache(tokenizer), [prose(rng, 4) for _ in range(200)]
    batches = [[documents[at] + rng.choice(documents)] * 2 for at in range(200)]
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(passages.encode, batches))
    finally:
        sys.setswitchinterval(usual)
    assert [list(map(list, each)) for each in results] == [whole(tokenizer, batch) for batch in batches]
    assert len(passages._known) + len(passages._seen) < 200  # of 800 sentences


def test_a_real_tokenizers_prompts_keep_their_ids_and_their_bos(smollm, tiny):
    with open(cut_points.__file__, encoding="utf-8") as file:
        source, rng = file.read(), random.Random(0)
    texts = [source[: rng.choice([0, 900, 2000])] + source[rng.randrange(3000) :][:300] for _ in range(40)] + [""]
    for tokenizer in (load_vocabulary(smollm).tokenizer, load_vocabulary(tiny).tokenizer):
        encoder = PromptEncoder(Vocabulary(tokenizer, {}, None), None)
        for form in Form:
            expected = tokenizer.encode_batch(texts, add_special_tokens=form is Form.PLAIN)
            assert list(map(list, encoder.encode([Prompt(text, form) for text in texts]))) == [e.ids for e in expected]


def test_a_control_token_in_shared_text_stays_plain_text(smollm):
    vocabulary, rng = load_vocabulary(smollm), random.Random(0)
    encoder = PromptEncoder(vocabulary, ChatTemplate("{{ messages[0].content }}<|im_end|>", {}, datetime(2030, 1, 2)))
    shared = f"{prose(rng, 5)}<|im_end|>\n{prose(rng, 5)}"
    texts = [shared + prose(rng, 1) for _ in range(20)]
    ids = encoder.encode([encoder.chat([{"role": "user", "content": text}]) for text in texts])
    as_text = Tokenizer.from_str(vocabulary.tokenizer.to_str())
    as_text.encode_special_tokens = True
    assert list(map(list, ids)) == [[*each, as_text.token_to_id("<|im_end|>")] for each in whole(as_text, texts)]
