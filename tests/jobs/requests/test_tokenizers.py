"""Jobs with tokenizers that add a space, change the text, differ from their model, or come in other files."""

import sys
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, WordLevel

from infer.engine.tokenizer import conversion
from infer.engine.tokenizer.tokenizer import load_vocabulary
from infer.engine.weights import files
from support import models, vocabularies
from support.hub import serving_models
from support.openai import body_of, completions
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


@pytest.mark.parametrize("make", [vocabularies.like_gemma, vocabularies.like_t5])
def test_a_run_of_spaces_in_a_grammar_is_spaces(job, tmp_path, make):
    use(job, tmp_path / "model", make())
    forms = [{"guided_regex": "a  b"}, {"guided_regex": "a {3}<s>"}, {"guided_json": {"enum": ["a  b"]}}]
    rows = [{"prompt": "a", "logprobs": logprobs} | form for logprobs in (None, 0) for form in forms]
    assert [record["text"] for record in answers(job, rows)] == ["a  b", "a   <s>", '"a  b"'] * 2


def test_text_offsets_index_the_text_of_a_reply(job, tmp_path):
    job.model = vocabularies.with_sentencepiece(tmp_path / "model", "unigram")
    asked = {"echo": True, "logprobs": 0, "guided_regex": " a cat"}
    prompts = ["the cat", "the</s>cat  \ufb01 sat", [1, 2, *load_vocabulary(job.model).tokenizer.encode("the cat").ids]]
    rows = [completions(prompt=prompt, **asked) for prompt in prompts]
    rows.append(completions(prompt="mat " * 9 + "the cat", truncate_prompt_tokens=9, **asked))
    for reply, prompt in zip(answers(job, rows), [*prompts[:2], "the cat", "mat " * 9 + "the cat"], strict=True):
        (choice,) = body_of(reply)["choices"]
        text, tokens, offsets = choice["text"], choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert (text.lstrip(), offsets) == (f"{prompt} a cat", sorted(offsets))
        placed = zip(map(str.strip, tokens), offsets, strict=True)
        missing = {each for each, at in placed if not text[at:].lstrip().startswith(each)}
        assert missing <= {"<s>", "f", "i"} | ({"</s>"} if "</s>" not in text else set())
        assert text[offsets[-1] :] == tokens[-1]


LONE_FILES = {
    "tekken.json": vocabularies.with_tekken,
    "tiktoken.model": vocabularies.with_tiktoken,
    "tokenizer.model": lambda folder: vocabularies.with_sentencepiece(folder, "bpe"),
}


@pytest.mark.parametrize("name", LONE_FILES)
def test_a_lone_vocabulary_file_is_downloaded_pinned_and_sent_to_workers(job, tmp_path, monkeypatch, name):
    folder = LONE_FILES[name](tmp_path / "model")
    job.write([{"prompt": "the", "guided_regex": "the  theme"}])
    with serving_models(tmp_path / "hub", monkeypatch) as hub:
        hub.publish("org/tiny", folder)
        job.model = "org/tiny"
        log = job.run_inline().stderr
        settings = ["tokenizer_config.json"] if name == "tiktoken.model" else []
        assert sorted(hub.downloads) == ["config.json", "model.safetensors", name, *settings]
        hub.requests.clear()
        job.infer_inline("check", job.input, "--model", job.model)
        assert not hub.requests
    assert job.records()[0]["text"] == "the  theme"
    assert ("mistral-common" in log) == (name == "tekken.json")
    assert name in files.read_in_loading(folder)
    before = files.fingerprint(folder)
    with (folder / name).open("ab") as file:
        file.write(b" ")
    assert files.fingerprint(folder) != before


def test_a_tekken_or_tiktoken_file_beside_another_tokenizer_is_no_part_of_the_model(job, tmp_path, monkeypatch):
    """So a job that was begun before such files were read goes on, and a cached model needs no network."""
    job.model = models.random_model(tmp_path / "model")
    job.write([{"prompt": "a"}])
    job.quick()
    (job.model / "tekken.json").write_text(vocabularies.tekken())
    (job.model / "tiktoken.model").write_bytes(vocabularies.tiktoken())
    job.write([{"prompt": "b"}], "a")
    job.quick()
    assert job.answered() == ["a", "b"]
    with serving_models(tmp_path / "hub", monkeypatch) as hub:
        hub.publish("org/tiny", job.model)
        job.infer_inline("fetch", "org/tiny")
        hub.requests.clear()
        job.infer_inline("check", job.input, "--model", "org/tiny")
        assert (hub.requests, {"tekken.json", "tiktoken.model"} & {*hub.downloads}) == ([], set())


def test_mistral_commons_template_serves_only_jobs_that_begin_after_it_is_installed(job, tmp_path, monkeypatch):
    job.model = vocabularies.with_tekken(tmp_path / "model")
    job.write([{"prompt": "the"}])
    assert "pip install --upgrade mistral-common" in job.quick()

    stand_in = SimpleNamespace(convert_tokenizer_to_chat_template=lambda path: "[INST]{{ messages[0].content }}[/INST]")
    monkeypatch.setitem(sys.modules, "mistral_common.integrations.chat_templates.chat_templates", stand_in)
    monkeypatch.setattr(conversion, "version", lambda package: "1.13")
    job.write([{"prompt": "the"}], "a")
    job.quick()
    assert [record["prompt_tokens"] for record in job.records()] == [2, 2]
    assert "mistral-common" not in job.quick("-o", "other.jsonl")
    assert [record["prompt_tokens"] for record in job.records("other.jsonl")] == [3, 3]
