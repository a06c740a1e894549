"""Has transformers load a folder's tokenizer, converting SentencePiece's, Mistral's or Kimi's file if need be."""

import json
import tempfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from infer.engine.core.model_config import PROCESSOR_TEMPLATE, TEKKEN, TIKTOKEN, read_json, small_files, vocabulary_file
from infer.engine.tokenizer import kimi

_SENTENCEPIECE = "tokenizer.model"
_PROBE = "A first line, with 2 words  apart.\n    Then café, 日本 and 1234"
# Early tekken.json files do not list their control tokens, which are these, from id 0.
_EARLY_TEKKEN_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_TEKKEN_NAMES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def load(folder: Path) -> Any:
    """transformers' tokenizer. Files to convert are not left to AutoTokenizer, which ignores their rules."""
    from transformers import AutoTokenizer, TokenizersBackend

    name, settings = vocabulary_file(small_files(folder)), _settings(folder)
    if name == TIKTOKEN:
        return _from_tiktoken(folder)
    if name == TEKKEN:
        loaded = _from_tekken(folder)
    elif name == _SENTENCEPIECE and "auto_map" not in settings:  # a tokenizer's own code may number tokens anew
        loaded = _from_sentencepiece(folder)
    else:
        kind = AutoTokenizer if _suits_auto_tokenizer(folder) else TokenizersBackend
        return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False, mistral_format=False)
    loaded.add_bos_token = settings.get("add_bos_token", True)  # as Llama, Gemma and Mistral were trained
    return loaded


def template_source(folder: Path) -> str | None:
    """The version of mistral_common, if it is installed and the chat template is to come from it."""
    try:
        return version("mistral_common") if _is_bare_tekken(folder) else None
    except PackageNotFoundError:
        return None


def _is_bare_tekken(folder: Path) -> bool:
    """tekken.json holds no chat template, and Mistral publishes some models with no other file that does."""
    if TEKKEN not in small_files(folder) or _settings(folder).get("chat_template"):
        return False
    return not any((folder / name).exists() for name in ("chat_template.jinja", PROCESSOR_TEMPLATE))


def _suits_auto_tokenizer(folder: Path) -> bool:
    """Mistral's class has no backend, Kimi's is remote code, and AutoTokenizer fails on Kimi K2's config.json."""
    has_own_class = _settings(folder).get("tokenizer_class") in ("MistralCommonBackend", "TikTokenTokenizer")
    return not has_own_class and _settings(folder, "config.json").get("model_type") != "kimi_k2"


def _settings(folder: Path, name: str = "tokenizer_config.json") -> dict[str, Any]:
    return read_json(path) if (path := folder / name).exists() else {}


def _converted(folder: Path, vocabulary: Path) -> Any:
    from transformers import TokenizersBackend

    return TokenizersBackend.from_pretrained(folder, vocab_file=str(vocabulary), local_files_only=True)


def _from_tekken(folder: Path) -> Any:
    content = read_json(folder / TEKKEN)
    if content.get("special_tokens") is None:
        content["special_tokens"] = [{"rank": n, "token_str": name} for n, name in enumerate(_EARLY_TEKKEN_CONTROLS)]
    with tempfile.TemporaryDirectory() as scratch:
        (whole := Path(scratch, TEKKEN)).write_text(json.dumps(content))
        loaded = _converted(folder, whole)
    for role, name in _TEKKEN_NAMES.items():
        if getattr(loaded, role) is None and name in loaded.get_added_vocab():
            setattr(loaded, role, name)
    if template_source(folder):
        with suppress(Exception):  # it is older than the file, or than this function. The job warns of no template
            from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

            loaded.chat_template = convert_tokenizer_to_chat_template(folder / TEKKEN)
    return loaded


def _from_tiktoken(folder: Path) -> Any:
    from transformers import TokenizersBackend

    with tempfile.TemporaryDirectory() as scratch:
        kimi.converted(folder / TIKTOKEN, _settings(folder)).save(path := str(Path(scratch, "tokenizer.json")))
        return TokenizersBackend.from_pretrained(folder, tokenizer_file=path, local_files_only=True)


def _from_sentencepiece(folder: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    path = folder / _SENTENCEPIECE
    try:
        original = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise ValueError(f"{path.name} is not a SentencePiece model. Copy it again, or add a tokenizer.json") from None
    loaded = _converted(folder, path)
    if loaded.encode(_PROBE, add_special_tokens=False) != original.encode(_PROBE):
        problem = f"transformers {version('transformers')} converts {path.name} to one that gives other tokens"
        raise ValueError(f"{problem}. Upgrade transformers, or add the model's tokenizer.json")
    return loaded
