"""Tiny tokenizers of other kinds than `models` has, and tiny models whose folders hold only their own files."""

import base64
import io
import json
from functools import cache

from sentencepiece import SentencePieceTrainer
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram

from support.models import CONTROL_TOKENS, random_model

TEKKEN_CONTROLS = 24
TEKKEN_PIECES = [*(bytes([byte]) for byte in range(0xE8)), b"th", b"the", b" the"]
KIMI_CONTROLS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_call_begin|>", 255: "[PAD]"}  # after the ranks
_CORPUS = ["the theme of these two lines is that there are spaces in them", "a cat sat on a mat, 12 or 34 times. Hi"]


def like_gemma():
    """Its runs of spaces are added tokens as well as pieces."""
    merges = [("▁", "▁"), ("▁▁", "▁")]
    pieces = [*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(0xF0)), *"ab▁", *map("".join, merges)]
    tokenizer = Tokenizer(BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("▁▁", "▁▁▁")])
    return tokenizer


def like_t5():
    pieces = ["<unk>", *CONTROL_TOKENS, *'▁"<>sa', "▁a", "b"]
    tokenizer = Tokenizer(Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>", *CONTROL_TOKENS])
    return tokenizer


def with_sentencepiece(folder, kind, settings=None):
    _without_a_tokenizer(folder, "llama")
    (folder / "tokenizer.model").write_bytes(_trained(kind))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_tekken(folder, controls=None):
    """Without `controls`, it is a file of the early kind."""
    _without_a_tokenizer(folder, "mistral")
    (folder / "tekken.json").write_text(tekken(controls))
    return folder


def tekken(controls=None):
    sizes = {"default_vocab_size": TEKKEN_CONTROLS + len(TEKKEN_PIECES), "default_num_special_tokens": TEKKEN_CONTROLS}
    pieces = [*TEKKEN_PIECES, b"past the size"]
    content = {
        "config": {"pattern": r" ?\p{L}+|[^\p{L}]", "version": "v3", "num_vocab_tokens": len(pieces), **sizes},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(piece).decode()} for n, piece in enumerate(pieces)],
    }
    listed = [{"rank": n, "token_str": name, "is_control": True} for n, name in enumerate(controls or ())]
    return json.dumps(content | {"special_tokens": listed} if controls else content)


def with_tiktoken(folder, pieces=TEKKEN_PIECES, code="tokenization_kimi"):
    """As Moonshot lays a model out."""
    _without_a_tokenizer(folder, "llama")
    (folder / "tiktoken.model").write_bytes(tiktoken(pieces))
    added = {len(pieces) + n: {"content": name, "special": "tool" not in name} for n, name in KIMI_CONTROLS.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    settings |= {"tokenizer_class": "TikTokenTokenizer"}
    settings |= {"auto_map": {"AutoTokenizer": [f"{code}.TikTokenTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('this code must not run')")
    return folder


def tiktoken(pieces=TEKKEN_PIECES):
    return b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))


def _without_a_tokenizer(folder, family):
    random_model(folder, model_type=family, bos_token_id=1, eos_token_id=2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()


@cache
def _trained(kind):
    """The BPE keeps text as it is, as Llama's does. The Unigram normalizes it, as T5's does."""
    as_it_is = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False} if kind == "bpe" else {}
    SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=(written := io.BytesIO()),
        model_type=kind,
        vocab_size=80,
        hard_vocab_limit=False,
        control_symbols=CONTROL_TOKENS[2:],
        user_defined_symbols=["<sep>"],
        num_threads=1,
        minloglevel=2,
        **as_it_is,
    )
    return written.getvalue()
