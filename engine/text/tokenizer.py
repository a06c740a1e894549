"""Loads a model's tokenizer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from infer.engine.errors import Refusal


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

    def _id_of(self, name: str) -> int | None:
        return self.tokenizer.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None


def load_vocabulary(folder: Path) -> Vocabulary:
    """Through transformers, because its tokenizer classes rebuild parts of what tokenizer.json describes."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise Refusal(f"{folder} has no tokenizer.json. Save the model's tokenizer there too")
    try:
        loaded: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        tokenizer: Tokenizer = loaded.backend_tokenizer
    except Exception as error:
        raise Refusal(f"cannot load the tokenizer in {folder}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    template = loaded.chat_template
    special_tokens = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    return Vocabulary(tokenizer, special_tokens, template.get("default") if isinstance(template, dict) else template)
