"""Loading a tokenizer from each kind of file, and the bytes of its tokens."""

import json
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, WordPiece

from infer.engine.core.errors import Refusal
from infer.engine.structured.vocabulary import for_llguidance
from infer.engine.tokenizer.token_bytes import TokenBytes
from infer.engine.tokenizer.tokenizer import load_vocabulary
from support import vocabularies
from support.models import TEMPLATE, TOKENIZER, make_tokenizer, random_model, token
from support.vocabularies import with_sentencepiece, with_tekken

TEXTS = ["the theme", " two  spaces ", "Caf\u00e9 \ufb01 \u65e5\n\tx<sep>y", "1234"]


def configure(model, **keys):
    path = model / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def test_a_response_template_is_loaded_and_cached(tmp_path):
    model = random_model(tmp_path / "model")
    assert load_vocabulary(model).response_template is None
    rules = {"start_anchor": "<|assistant|>", "fields": {"content": {"close": "<|end|>"}}}
    configure(model, response_template=rules)
    assert [load_vocabulary(model).response_template for _ in ("fresh", "cached")] == [rules, rules]


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "MistralCommonBackend"])
def test_a_byte_level_tokenizer_keeps_its_spaces_whatever_class_it_names(tmp_path, name):
    configure(random_model(tmp_path), tokenizer_class=name)
    tokenizer = load_vocabulary(tmp_path).tokenizer
    assert tokenizer.encode("a b  the").ids == TOKENIZER.encode("a b  the").ids
    assert tokenizer.decode(TOKENIZER.encode("a b  the").ids) == "a b  the"


def test_no_transformers_that_loses_those_spaces_can_be_installed():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (wanted,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "transformers")
    assert list(wanted.specifier.filter(["5.17.0", "5.22.1", "5.22.2"])) == ["5.22.2"]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}], ids=bool)
def test_a_sentencepiece_model_gives_its_own_tokens(tmp_path, kind, settings):
    with_sentencepiece(tmp_path, kind, settings and settings | {"chat_template": TEMPLATE})
    (tmp_path / "tokenizer.model.v3").write_bytes(b"as Mistral's folders have")
    original, loaded = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")), load_vocabulary(tmp_path)
    assert [loaded.tokenizer.encode(text).ids for text in TEXTS] == original.encode(TEXTS, add_bos=not settings)
    assert (loaded.bos, loaded.eos, loaded.chat_template) == (1, 2, settings and TEMPLATE)
    assert loaded.tokenizer.get_added_tokens_decoder()[original.piece_to_id("<|end|>")].special


def test_a_tokenizer_model_that_is_damaged_or_wrongly_converted_is_refused(tmp_path, monkeypatch):
    from transformers import TokenizersBackend

    with_sentencepiece(tmp_path, "bpe", {"chat_template": "not yet cached"})
    monkeypatch.setattr(TokenizersBackend, "encode", lambda *arguments, **options: [0])
    with pytest.raises(Refusal, match="Upgrade transformers"):
        load_vocabulary(tmp_path)
    (tmp_path / "tokenizer.model").write_text("version 1, and a pointer to the real file")
    with pytest.raises(Refusal, match="is not a SentencePiece model"):
        load_vocabulary(tmp_path)
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    assert load_vocabulary(tmp_path).tokenizer.encode("the").ids[-1] == token("the")


@pytest.mark.parametrize("controls", [None, ["<unk>", "<s>", "</s>", "[THINK]", "[INST]"]], ids=["early", "listed"])
def test_a_tekken_file_has_its_control_tokens_and_then_its_ranks(tmp_path, controls):
    with_tekken(tmp_path, controls)
    (tmp_path / "chat_template.jinja").write_text("[INST]")
    loaded = load_vocabulary(tmp_path)
    ranks = [vocabularies.TEKKEN_PIECES.index(piece) for piece in (b"the", b" ", b" the", b"\xc3", b"\xa9")]
    expected = [1, 4 if controls else 3, *(vocabularies.TEKKEN_CONTROLS + rank for rank in ranks)]
    assert loaded.tokenizer.encode("[INST]the  the\u00e9").ids == expected
    assert (loaded.bos, loaded.eos, loaded.chat_template) == (1, 2, "[INST]")


def byte_level():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["caf\u00e9", "\u0120\u0120x", "a\u2581b", "   "])
    return tokenizer, [b"caf\xc3\xa9", b"  x", b"a\xe2\x96\x81b", b"   "]


def like_gemma():
    return vocabularies.like_gemma(), [b"  ", b"   "]


def like_llama_2():
    tokenizer = vocabularies.like_gemma()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_tokens([AddedToken("two words", normalized=True)])
    return tokenizer, [b" two words"]


def like_t5():
    return vocabularies.like_t5(), [b" a", b"b"]


@pytest.mark.parametrize("make", [byte_level, like_gemma, like_llama_2, like_t5])
def test_every_token_has_the_bytes_that_a_grammar_takes_it_for(make):
    tokenizer, last = make()
    ours, theirs = TokenBytes(tokenizer), for_llguidance(tokenizer, None)
    tokens = [each for each in range(tokenizer.get_vocab_size()) if not theirs.is_special_token(each)]
    spelled = list(map(ours.bytes_of, tokens))
    assert spelled == [theirs.decode_bytes([each]) for each in tokens]
    assert spelled[-len(last) :] == last


@pytest.mark.parametrize(
    ("model", "decoder", "expected"),
    [
        (WordPiece({"play": 0, "##ing": 1, ".": 2}), decoders.WordPiece(), [b" play", b"ing", b"."]),
        (BPE({"play": 0, "ing</w>": 1}, []), decoders.BPEDecoder(), [b"play", b"ing "]),
        (BPE({"_play": 0, "ing": 1}, []), decoders.Metaspace("_"), [b" play", b"ing"]),
    ],
)
def test_a_tokens_bytes_have_its_spaces_and_none_of_its_markers(model, decoder, expected):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoder
    assert list(map(TokenBytes(tokenizer).bytes_of, range(len(expected)))) == expected
