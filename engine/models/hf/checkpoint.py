"""Reads a transformers model's parameters from a checkpoint, by transformers' own rules for renaming and fusing."""

from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from infer.engine.core.errors import Refusal
from infer.engine.models.hf.network import Network, within
from infer.engine.weights.files import by_plain_name, plain
from infer.engine.weights.loader import Weights

Parameters = Iterator[tuple[tuple[str, ...], Tensor]]
"""A stream of tensors, each with the names of all the parameters that are tied to it."""

_Readers = dict[str, Callable[[], Tensor]]


def read_parameters(network: Network, weights: Weights, unused: tuple[str, ...]) -> Parameters:
    """Yields one tensor at a time, to bound memory. Experts that are stored apart are stacked a layer at a time."""
    wanted = {name: tensor for name, tensor in network.state_dict().items() if not within(name, unused)}
    readers, converters = _sources(network, weights, wanted)
    missing = wanted.keys() & to_be_loaded(network)
    for names, tensor in _read(network, readers, converters, unused):
        if names[0] not in wanted:
            continue
        if tensor.shape != wanted[names[0]].shape:
            raise Refusal(
                f"{names[0]} is {list(tensor.shape)} in the weights, but config.json calls for "
                f"{list(wanted[names[0]].shape)}. The weights and the configuration must be of the same model"
            )
        missing -= set(names)
        yield names, tensor
    if missing:
        raise Refusal(f"the weights lack {min(missing)}. Is it a whole causal language model?")


def to_be_loaded(network: Network) -> dict[str, Tensor]:
    """The parameters, and the persistent buffers that the model's initializer left unset."""
    stored = network.state_dict(keep_vars=True).items()
    return {name: tensor for name, tensor in stored if isinstance(tensor, nn.Parameter) or tensor.isnan().any()}


def tied_groups(network: Network, unused: tuple[str, ...] = ()) -> dict[str, tuple[str, ...]]:
    """Maps each parameter's name to all the names that are tied to the same tensor."""
    groups: dict[int, list[str]] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        if not within(name, unused):
            groups.setdefault(id(tensor), []).append(name)
    return {name: tuple(group) for group in groups.values() for name in group}


def _sources(network: Network, weights: Weights, wanted: Collection[str]) -> tuple[_Readers, dict[str, Any]]:
    """By parameter: readers for those that are stored as they are, and transformers' converters for the rest."""
    rules = get_model_conversion_mapping(network)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    conversions = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in conversions for pattern in rule.source_patterns}
    everything, by_short_name = network.state_dict(), {plain(name): name for name in wanted}
    readers: _Readers = {}
    converters: dict[str, Any] = {}
    for key in sorted(by_plain_name(weights.shapes).values(), key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, conversions, network.base_model_prefix, everything)
        if name not in everything:
            name, pattern = (key, None) if key in everything else (by_short_name.get(plain(name), name), pattern)
        if name not in wanted:
            continue
        read = partial(weights.take, key, *weights.shapes[key])
        if pattern is None:
            readers[name] = read
        else:
            if name not in converters:
                converters[name] = deepcopy(by_pattern[pattern])
            converters[name].add_tensor(name, key, pattern, read)
    return readers, converters


def _read(network: Network, readers: _Readers, converters: dict[str, Any], unused: tuple[str, ...]) -> Parameters:
    groups = tied_groups(network, unused)
    for group in dict.fromkeys(groups[name] for name in readers):
        # A tied pair may be stored under either name. If both are stored and they differ, they stay apart.
        (_, first), *others = ((name, readers[name]()) for name in group if name in readers)
        apart = {name: other for name, other in others if not torch.equal(first, other)}
        yield tuple(name for name in group if name not in apart), first
        yield from (((name,), other) for name, other in apart.items())
    for first_name, converter in converters.items():
        for name, made in converter.convert(first_name, model=network, config=network.config).items():
            yield groups.get(name, (name,)), made[0] if isinstance(made, list) else made
