"""Parses the RoPE parameters in config.json, under their old keys or their new ones, as transformers does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ROTARY_TYPES = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
    "yarn": (),
}
"""Each type of RoPE scaling, with the parameters that it requires."""

LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Rotary:
    scaling: str  # transformers' rope_type
    width: int  # how many of a head's leading elements are rotated
    theta: float
    trained: int  # the training context, before scaling
    context: int
    parameters: dict[str, Any] = field(hash=False)  # transformers' rope_parameters

    @property
    def turning_pairs(self) -> int:
        """Under proportional scaling, the slower pairs stand still."""
        share = self.parameters["partial_rotary_factor"] if self.scaling == "proportional" else 1
        return int(share * self.width // 2)

    @property
    def longest_context(self) -> int:
        """The longest sequence that the scaling allows. Many configurations still state the unscaled context."""
        if self.scaling not in ("linear", "yarn"):
            return self.context
        return max(self.context, int(self.trained * self.parameters.get("factor", 1)))


def read_rotary(settings: Mapping[str, Any], layer_type: str, head_size: int, old_names: Mapping[str, str]) -> Rotary:
    """`old_names` are the family's own for types of scaling."""
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(settings[key] or {}, dict):
            raise ValueError(f"{key} is not an object")
    stated = settings["rope_scaling"] or settings["rope_parameters"] or {}
    context, theta = settings["max_position_embeddings"], settings["rope_theta"]
    trained = settings["original_max_position_embeddings"]
    if "rope_local_base_freq" in settings:  # Gemma 3, where `rope_scaling` applies only to layers without a window
        stated, trained = dict((settings["rope_parameters"] or {}).get(layer_type) or {}), None
        if layer_type == "sliding_attention":
            theta = settings["rope_local_base_freq"]
        else:
            stated |= settings["rope_scaling"] or {}
        stated.pop("truncate", None)  # transformers does not look for it under a layer's type
    elif stated.keys() & LAYER_TYPES:
        stated = stated[layer_type]
    parameters = {name: value for name, value in dict(stated).items() if value is not None}

    scaling = parameters.get("rope_type", parameters.get("type", "default"))
    scaling = old_names.get(scaling, scaling)
    _check(scaling, parameters)
    fraction = parameters.setdefault("partial_rotary_factor", settings["partial_rotary_factor"] or 1.0)
    width = head_size if scaling == "proportional" else int(head_size * fraction)
    if scaling == "longrope" and {len(parameters[name]) for name in ROTARY_TYPES[scaling]} != {width // 2}:
        raise ValueError(f"longrope needs {width // 2} short factors and as many long ones")
    trained = trained or parameters.get("original_max_position_embeddings") or context
    return Rotary(scaling, width, float(parameters.get("rope_theta") or theta), trained, context, parameters)


def _check(scaling: str, parameters: dict[str, Any]) -> None:
    if missing := [name for name in ROTARY_TYPES.get(scaling, ()) if name not in parameters]:
        raise ValueError(f"{scaling} rotary scaling needs {' and '.join(missing)}")
    for name, value in parameters.items():
        numbers = value if name in ROTARY_TYPES["longrope"] else [value]
        is_positive = all(isinstance(each, int | float) and 0 < each < math.inf for each in numbers)
        if name.endswith(("factor", "theta", "embeddings")) and not is_positive:
            raise ValueError(f"the rotary {name} is {value!r}")
