"""Has transformers load a folder's tokenizer, converting SentencePiece's or Mistral's file if there is no other."""

import json
import tempfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from infer.engine.core.model_config import PROCESSOR_TEMPLATE, TEKKEN, read_json, small_files, vocabulary_file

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
    """transformers' tokenizer. The two files are not left to AutoTokenizer, whose Llama class ignores their rules."""
    from transformers import AutoTokenizer, TokenizersBackend

    name, settings = vocabulary_file(small_files(folder)), _settings(folder)
    if name == TEKKEN:
        loaded = _from_tekken(folder)
    elif name == _SENTENCEPIECE and "auto_map" not in settings:  # a tokenizer's own code may number tokens anew
        loaded = _from_sentencepiece(folder)
    else:  # never as mistral_common's class, which has no backend
        kind = TokenizersBackend if settings.get("tokenizer_class") == "MistralCommonBackend" else AutoTokenizer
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


def _settings(folder: Path) -> dict[str, Any]:
    return read_json(path) if (path := folder / "tokenizer_config.json").exists() else {}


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
