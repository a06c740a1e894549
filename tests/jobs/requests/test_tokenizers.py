"""Grammars and labels with tokenizers that add a space, change the text, or differ from their model."""

import pytest
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, WordLevel

from support import models
from support.talkers import answers


def sentencepiece():
    merges = [("▁", "y"), ("▁y", "e"), ("▁ye", "s")]
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(0xD0)), *"▁yes", *map("".join, merges)]
    tokenizer = Tokenizer(BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(models.CONTROL_TOKENS)
    return tokenizer


def changed(added=(), **parts):
    tokenizer = models.make_tokenizer()
    tokenizer.add_tokens(list(added))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


TOKENIZERS = {
    "sentencepiece": sentencepiece,
    "nfc": lambda: changed(normalizer=normalizers.NFC()),
    "leading space": lambda: changed(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "larger than the model": lambda: changed(["yes", *(f"word{n}" for n in range(40)), "<think>", "</think>"]),
}


def use(job, folder, tokenizer):
    job.model = models.random_model(folder, eos_token_id=tokenizer.token_to_id("</s>"))
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_an_answer_is_the_very_text_that_its_grammar_forces(job, tmp_path, kind):
    use(job, tmp_path / "model", TOKENIZERS[kind]())
    texts = [" yes", "Not yes, but e\u0301 and more", "<s>struck</s> <unk> <think>"]
    asked = {"messages": [{"role": "user", "content": ""}]}
    rows = [asked | {"guided_choice": [text], "logprobs": logprobs} for logprobs in (None, 0) for text in texts]
    assert [record["text"] for record in answers(job, rows)] == texts * 2


def test_a_label_that_the_tokenizer_cannot_spell_is_an_error(job, tmp_path):
    tokenizer = Tokenizer(WordLevel({"<unk>": 0, "yes": 1, "no": 2}, unk_token="<unk>"))
    tokenizer.add_special_tokens(models.CONTROL_TOKENS)
    use(job, tmp_path / "model", tokenizer)
    known, unknown = answers(job, [{"prompt": "no", "labels": ["yes", other]} for other in ("no", "maybe")])
    assert sum(known["label_probs"].values()) == pytest.approx(1)
    assert "'maybe', which has no tokens of its own" in unknown["error"]["message"]
