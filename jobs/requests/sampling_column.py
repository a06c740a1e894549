"""Ray Data's `sampling_params` column: an object with the arguments of vLLM's SamplingParams."""

import shlex
from collections.abc import Collection
from typing import Any

from infer.engine.core.errors import BadRow
from infer.engine.core.settings import BadSetting, adding
from infer.jobs.core.column_names import Columns
from infer.jobs.requests import cells

FIELD = "sampling_params"

_OTHER_NAMES = {"guided_decoding": "structured_outputs", "max_new_tokens": "max_tokens"}
_NO_EFFECT = ("detokenize", "output_kind", "spaces_between_special_tokens", "skip_clone", "flat_logprobs")
# The values at which the fields that are not honoured ask for nothing.
_IDLE: dict[str, Any] = {"skip_special_tokens": True, "include_stop_str_in_output": False, "best_of": 1}


def settings_in(columns: Columns, honoured: Collection[str], ignored: Collection[str]) -> Columns:
    """Raises BadSetting, or BadRow for a field that is neither `honoured` nor `ignored`."""
    given = cells.structure(columns.get(FIELD) or {})
    if not isinstance(given, dict):
        raise BadSetting(FIELD, f"must be an object, not {repr(given)[:60]}")
    fields = {_OTHER_NAMES.get(k, k): value for k, value in cells.without_nulls(given).items() if k not in ignored}
    for name, value in fields.items():
        if name not in honoured and name not in _NO_EFFECT and value not in ([], {}, _IDLE.get(name)):
            advice = adding(shlex.join(["--ignore-field", name[:256]]))
            raise BadRow(
                "unsupported_field", f"`{name[:60]}` in `{FIELD}` is not supported. To run without it, {advice}"
            )
    return {name: value for name, value in fields.items() if name in honoured}
