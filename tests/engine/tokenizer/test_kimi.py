"""Kimi's tiktoken.model gives the tokens that its own code does, and no other family's is taken for it."""

import pytest

from infer.engine.core.errors import Refusal
from infer.engine.tokenizer.tokenizer import load_vocabulary
from support.models import TOKENIZER, change_config
from support.vocabularies import tiktoken, with_tiktoken

BYTES = [bytes([byte]) for byte in range(256)]
# As tiktoken splits them with the pattern in Kimi's code.
SPLITS = (
    ("\u4f7f\u7528", "Python", "\u8c03\u7528", "API", "\u63a5\u53e3", "\u3002"),
    ("a", " ", "\u4e2d\u3007", "\u306e\u30ab", "\u5b57", "'s"),
    ("camel", "Case", " HTTPServer", " WE'VE", " cafe\u0301", " ", "123", "456", "7"),
    ("x", "  ", " y", " \n\n", "}\n", "//", " \U0001f600\U0001f680", "  "),
)


def test_text_is_split_as_kimi_splits_it(tmp_path):
    """Every run of bytes is a token, so each split is one, and a split in another place gives others."""
    texts = ["".join(splits).encode() for splits in SPLITS]
    runs = {text[start:end] for text in texts for end in range(len(text) + 1) for start in range(end - 1)}
    pieces = [*BYTES, *sorted(runs)]
    tokenizer = load_vocabulary(with_tiktoken(tmp_path, pieces)).tokenizer
    for splits in SPLITS:
        ids = tokenizer.encode("".join(splits)).ids
        assert tuple(pieces[each].decode() for each in ids) == splits
        assert tokenizer.decode(ids) == "".join(splits)


def test_the_lowest_rank_is_merged_first_and_a_word_that_is_a_token_stays_whole(tmp_path):
    tokenizer = load_vocabulary(with_tiktoken(tmp_path, [*BYTES, b"bc", b"ab", b"bcd", b"xyz"])).tokenizer
    assert [tokenizer.encode(word).ids for word in ("abc", "abcd", "xyz")] == [[97, 256], [97, 258], [259]]


@pytest.mark.parametrize("code", ["tokenization_moonshot", "moonshotai/Kimi-K2-Instruct--tokenization_kimi"])
def test_control_tokens_keep_their_ids_across_the_unnamed_ones_and_no_bos_is_added(tmp_path, code):
    (with_tiktoken(tmp_path, BYTES, code) / "chat_template.jinja").write_text("<|im_end|>")
    loaded = load_vocabulary(tmp_path)
    ids = loaded.tokenizer.encode("a<|im_end|><|reserved_token_260|><|tool_call_begin|>[PAD]").ids
    assert ids == [97, 258, 260, 267, 511]
    assert loaded.tokenizer.decode(ids, skip_special_tokens=True) == "a<|tool_call_begin|>"
    assert (loaded.bos, loaded.eos, loaded.chat_template) == (256, 257, "<|im_end|>")


def test_another_familys_file_is_refused_until_it_has_a_tokenizer_json(tmp_path):
    path = with_tiktoken(tmp_path, BYTES, "tokenization_other") / "tokenizer_config.json"
    path.write_text(path.read_text().replace('"TikTokenTokenizer"', '"OtherTokenizer"'))
    with pytest.raises(Refusal, match=r"does not say how to split text.*Add the model's tokenizer\.json"):
        load_vocabulary(tmp_path)
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    path.write_text(path.read_text().replace("auto_map", "removed"))
    assert load_vocabulary(tmp_path).tokenizer.encode("the").ids == TOKENIZER.encode("the").ids


@pytest.mark.parametrize(("family", "settings"), [("deepseek_v3", None), ("kimi_k2", "{}")])
def test_a_tokenizer_json_beside_kimis_files_is_read_in_their_place(tmp_path, family, settings):
    yarn = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
    change_config(with_tiktoken(tmp_path, BYTES), model_type=family, rope_scaling=yarn, rope_theta=5e4)
    assert load_vocabulary(tmp_path).tokenizer.encode("the").ids == list(b"the")
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(settings)
    assert load_vocabulary(tmp_path).tokenizer.encode("the").ids == TOKENIZER.encode("the").ids


@pytest.mark.parametrize(
    "content",
    [b"", b"version 1\noid sha256:0\nsize 2795286\n", tiktoken(BYTES)[9:], tiktoken(BYTES[:200]), tiktoken(BYTES * 2)],
    ids=["empty", "a pointer", "no beginning", "no end", "repeated"],
)
def test_a_damaged_file_is_refused_until_it_is_copied_again(tmp_path, content):
    path = with_tiktoken(tmp_path, BYTES) / "tiktoken.model"
    path.write_bytes(content)
    with pytest.raises(Refusal, match=r"tiktoken\.model.*again"):
        load_vocabulary(tmp_path)
    path.write_bytes(tiktoken(BYTES))
    assert load_vocabulary(tmp_path).eos == 257


def test_a_name_that_is_given_twice_is_refused_since_it_would_shift_the_later_ids(tmp_path):
    path = with_tiktoken(tmp_path, BYTES) / "tokenizer_config.json"
    path.write_text(path.read_text().replace("<|im_end|>", "[EOS]"))
    with pytest.raises(Refusal, match="Rename token 258"):
        load_vocabulary(tmp_path)
    path.write_text(path.read_text().replace('"258": {"content": "[EOS]"', '"258": {"content": "[END]"'))
    assert load_vocabulary(tmp_path).tokenizer.encode("[END][PAD]").ids == [258, 511]
