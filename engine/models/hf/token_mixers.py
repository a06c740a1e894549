"""Routes a transformers model's token mixers, attention and gated delta nets, to the engine.

These are the only places where tokens interact. All else works token by token, so it can run on a packed batch. A gated
delta net (the linear attention of Qwen3.5 and its kin) is recognised by its attributes and not by its class. The probe
then checks that it computes the same.
"""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from infer.engine.models.hf.network import Network
from infer.kernels.interface import DeltaWeights
from infer.kernels.specs import DeltaSpec

PAGED = "infer"
"""Our name in transformers' attention registry. No mask function is registered under it, so no masks are built."""

# The attributes of a gated delta net, whose input projections come in one of two forms.
_PARTS = {"conv1d", "A_log", "dt_bias", "norm", "out_proj", "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"}
_SPLIT_INPUTS = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}
_FUSED_INPUTS = {"in_proj_qkvz", "in_proj_ba", "fix_query_key_value_ordering"}


class Mixer(Protocol):
    """Computes the token mixing of one forward pass: over the paged cache in a job, and as a tracer in the probe."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """Takes [1, heads, tokens, size] each, and returns [1, tokens, heads, value size]."""

    def recur(self, x: Tensor, decay: Tensor, strength: Tensor, weights: DeltaWeights) -> Tensor:
        """Runs `Kernels.delta_rule` on the states of the next recurrent layer."""


class ForwardContext:
    """It is attached to every module, since not every family passes extra arguments down to attention."""

    mixer: Mixer
    long_rows: Tensor  # [tokens] bool, whether a token's sequence is longer than the model's short context

    def __init__(self, network: Network) -> None:
        for module in network.modules():
            module.forward_context = self


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    forward_context: ForwardContext = vars(module)["forward_context"]
    return forward_context.mixer.attend(query, key, value, attention_mask, options), None


AttentionInterface.register(PAGED, attend)


def batch_delta_nets(network: Network) -> None:
    for layer in network.modules():
        if _has(layer, _PARTS) and (_has(layer, _SPLIT_INPUTS) or _has(layer, _FUSED_INPUTS)):
            sizes = layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
            taps = layer.conv1d.weight[:, 0].T.float().contiguous()
            weights = DeltaWeights(DeltaSpec(*sizes, len(taps)), taps, layer.A_log.float().exp(), layer.dt_bias.float())
            layer.forward = partial(_delta_net_forward, layer, weights)


def _has(layer: Any, parts: set[str]) -> bool:
    return all(hasattr(layer, part) for part in parts)


def _delta_net_forward(layer: Any, weights: DeltaWeights, hidden_states: Tensor, *others: Any, **named: Any) -> Tensor:
    x, gate, strength, decay = _project(layer, hidden_states)
    mixed = layer.forward_context.mixer.recur(x[0], decay[0], strength[0], weights).to(x.dtype)
    normalised = layer.norm(mixed.reshape(-1, weights.spec.value_size), gate.reshape(-1, weights.spec.value_size))
    result: Tensor = layer.out_proj(normalised.view(1, len(mixed), -1))
    return result


def _project(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if hasattr(layer, "in_proj_qkv"):
        return layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    return torch.cat([part.flatten(2) for part in qkv], dim=-1), z, b, a
