"""Loads a model's tokenizer."""

import hashlib
import json
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import SMALL_FILES
from infer.kernels.cache_folder import cache_folder

_CACHE_FORM = 2  # raised when the same files are read in another way


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # bos_token and the like, which chat templates use as variables
    chat_template: str | None

    @property
    def bos(self) -> int | None:
        return self._id_of("bos_token")

    @property
    def eos(self) -> int | None:
        return self._id_of("eos_token")

    @property
    def unknown(self) -> int | None:
        """The token for text that it cannot spell. A byte-level tokenizer has none, whatever its settings name."""
        name = getattr(self.tokenizer.model, "unk_token", None)
        return self.tokenizer.token_to_id(name) if name else None

    def _id_of(self, name: str) -> int | None:
        return self.tokenizer.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None


def load_vocabulary(folder: Path) -> Vocabulary:
    """Importing transformers takes seconds and hundreds of megabytes, so what it makes of the files is cached."""
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise Refusal(f"{folder} has no tokenizer.json. Save the model's tokenizer there too")
    cache = cache_folder()
    if cache is None:
        return _as_transformers_reads(folder)
    path = cache / f"tokenizer-{_digest(folder)}.json"
    with suppress(Exception):  # missing or damaged
        text, special_tokens, template = json.loads(path.read_bytes())
        return Vocabulary(Tokenizer.from_str(text), special_tokens, template)
    vocabulary = _as_transformers_reads(folder)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        partial = cache / f".tokenizer-{secrets.token_hex(8)}.partial"
        try:
            content = [vocabulary.tokenizer.to_str(), vocabulary.special_tokens, vocabulary.chat_template]
            partial.write_text(json.dumps(content))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return vocabulary


def _digest(folder: Path) -> str:
    digest = hashlib.sha256(f"{_CACHE_FORM} {version('transformers')} {version('tokenizers')}".encode())
    for name in SMALL_FILES:
        if (folder / name).exists():
            digest.update(name.encode() + (folder / name).read_bytes())
    return digest.hexdigest()[:32]


def _as_transformers_reads(folder: Path) -> Vocabulary:
    """Its tokenizer classes rebuild parts of what tokenizer.json describes, and we are to agree with it."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        loaded: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        tokenizer: Tokenizer = loaded.backend_tokenizer
    except Exception as error:
        raise Refusal(f"cannot load the tokenizer in {folder}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    template = loaded.chat_template
    special_tokens = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    if isinstance(template, dict):  # several, by name
        template = _joined(template.get("default") or next(iter(template.values()), None), template.get("tool_use"))
    return Vocabulary(tokenizer, special_tokens, template)


def _joined(usual: str | None, for_tools: str | None) -> str | None:
    """One template that chooses between two, as transformers does. The empty values keep Jinja from trimming them."""
    if not usual or not for_tools or usual == for_tools:
        return usual
    first, second = (source.removesuffix("\n") for source in (for_tools, usual))
    return "{% if tools %}{{ '' }}" + first + "{{ '' }}{% else %}{{ '' }}" + second + "{{ '' }}{% endif %}"
