"""Rotary position embeddings (RoPE): the tables of cosines and sines, under each scaling."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from infer.engine.models.configs.rotary import Rotary

_ROWS_AT_ONCE = 1024  # of a table, which in float64 would take several times its own memory

Scaling = Callable[[Tensor, Rotary], tuple[Tensor, float]]
"""From the plain frequencies to the scaled ones, and an amplitude."""


def _plain(frequencies: Tensor, rotary: Rotary) -> tuple[Tensor, float]:
    return frequencies, 1.0


def _linear(frequencies: Tensor, rotary: Rotary) -> tuple[Tensor, float]:
    return frequencies / rotary.parameters["factor"], 1.0


def _proportional(frequencies: Tensor, rotary: Rotary) -> tuple[Tensor, float]:
    """Only the fastest waves turn."""
    turning = torch.arange(len(frequencies)) < rotary.turning_pairs
    return turning * frequencies / rotary.parameters.get("factor", 1.0), 1.0


def _llama3(frequencies: Tensor, rotary: Rotary) -> tuple[Tensor, float]:
    """Slows the waves that turned few times in the training context, and leaves those that turned often."""
    parameters, turns = rotary.parameters, rotary.trained / (2 * math.pi / frequencies)
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    unchanged = ((turns - few) / (many - few)).clamp(0, 1)
    return (1 - unchanged) * frequencies / parameters["factor"] + unchanged * frequencies, 1.0


def _yarn(frequencies: Tensor, rotary: Rotary) -> tuple[Tensor, float]:
    """Blends as Llama 3 does, but by a wave's place in the head, and sharpens attention to make up for it."""
    parameters, factor, pairs = rotary.parameters, _stretch(rotary), len(frequencies)
    first, last = (
        pairs * math.log(rotary.trained / (2 * math.pi * turns)) / math.log(rotary.theta)
        for turns in (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1)
    )
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / ((last - first) or 0.001)).clamp(0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    over, under = parameters.get("mscale"), parameters.get("mscale_all_dim")
    amplitude = parameters.get("attention_factor") or (gain(over) / gain(under) if over and under else gain(1))
    return slowed * frequencies / factor + (1 - slowed) * frequencies, amplitude


def _longrope(frequencies: Tensor, rotary: Rotary, factors: str = "short_factor") -> tuple[Tensor, float]:
    """Each wave has a factor of its own, and another in a sequence that is longer than the training context."""
    usual = math.sqrt(1 + math.log(max(_stretch(rotary), 1)) / math.log(rotary.trained))
    return frequencies / torch.tensor(rotary.parameters[factors]), rotary.parameters.get("attention_factor", usual)


def _stretch(rotary: Rotary) -> float:
    return rotary.parameters.get("factor") or rotary.context / rotary.trained


# Dynamic scaling begins past the model's context, where no sequence goes.
SCALINGS: dict[str, Scaling] = {
    "default": _plain,
    "dynamic": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}


def rotation_table(rotary: Rotary, context: int, short_context: int | None) -> Tensor:
    """[rows, 2 * pairs] float32: cosines, then sines, by position. Of the pairs that do not turn it has only the first.

    Under longrope, the first `short_context` rows are for short sequences, and those for long ones follow them.
    """
    plain = 1.0 / rotary.theta ** (torch.arange(0, rotary.width, 2).float() / rotary.width)
    plain = plain[: rotary.turning_pairs + 1]
    short = SCALINGS[rotary.scaling](plain, rotary)
    if short_context is None or context <= short_context:
        return _rows(context, *short)
    long = _longrope(plain, rotary, "long_factor") if rotary.scaling == "longrope" else short
    return torch.cat([_rows(short_context, *short), _rows(context, *long)])


class RotationTables:
    """A model's tables: one for each kind of RoPE that its layers ask for."""

    def __init__(self, context: int, short_context: int | None, device: torch.device) -> None:
        self._context, self._short_context, self._device = context, short_context, device
        self._first_long_row = short_context or 0
        self._tables: dict[tuple[Rotary | None, int], tuple[Tensor, Tensor | None]] = {}

    def add(self, rotary: Rotary | None, head_size: int) -> int:
        """Returns its place in `look_up`'s result."""
        if (key := (rotary, head_size)) not in self._tables:
            self._tables[key] = self._table(rotary) if rotary else (self._unturned(head_size), None)
        return list(self._tables).index(key)

    def look_up(self, positions: Tensor, long_rope: Tensor | None) -> list[Tensor]:
        """Each table's rows for a step's tokens: [tokens, width]."""
        rows = positions if long_rope is None else positions + long_rope * self._first_long_row
        return [
            table[rows] if columns is None else table[rows[:, None], columns]
            for table, columns in self._tables.values()
        ]

    def _table(self, rotary: Rotary) -> tuple[Tensor, Tensor | None]:
        """A table, and if it leaves out some pairs, the column that stands for each. That saves Gemma 4 400 MB."""
        table = rotation_table(rotary, self._context, self._short_context).to(self._device)
        if (kept := table.shape[1] // 2) == rotary.width // 2:
            return table, None
        cosines = torch.arange(rotary.width // 2, device=self._device).clamp(max=kept - 1)
        return table, torch.cat([cosines, cosines + kept])

    def _unturned(self, width: int) -> Tensor:
        """For layers without RoPE. It takes up one row."""
        row = (torch.arange(width, device=self._device) < width // 2).float()
        return row.expand(self._first_long_row + self._context, width)


def _rows(count: int, frequencies: Tensor, amplitude: float) -> Tensor:
    table = torch.empty(count, 2, len(frequencies))
    for first in range(0, count, _ROWS_AT_ONCE):
        rows = table[first : first + _ROWS_AT_ONCE]
        # The angles are rounded as in training. Their cosines are taken wide, so that no library's last bit shows.
        angles = torch.outer(torch.arange(first, first + len(rows)).float(), frequencies).double()
        rows[:, 0], rows[:, 1] = angles.cos(), angles.sin()
    return table.flatten(1).mul_(amplitude)
