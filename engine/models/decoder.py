"""The fused decoder, written in terms of the kernel interface. It serves every family in families.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infer.engine.models.decoder_config import DecoderConfig, LayerKind
from infer.engine.models.interface import LayerCaches, ModelInput
from infer.engine.models.layers import Experts, Linear, Mlp
from infer.engine.models.remapped_weights import RemappedWeights
from infer.engine.models.rotary import no_rotation, rotation_table
from infer.engine.weights.loader import Tensors
from infer.kernels.checks import ExpertShape, RotaryShape, Shapes
from infer.kernels.interface import HeadNorm, Kernels
from infer.kernels.specs import AttentionSpec, Routing


def _identity(x: Tensor) -> Tensor:
    return x


class Norm:
    def __init__(self, config: DecoderConfig, weights: Tensors, kernels: Kernels[Any, Any], name: str) -> None:
        self._kernels, self._eps = kernels, config.norm_eps
        self._gain = _gain(config, weights, kernels, name, config.hidden)

    def __call__(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """Any update is first added to `x`, in place."""
        return self._kernels.add_rms_norm(x, update, self._gain, self._eps)


class Layer:
    def __init__(self, config: DecoderConfig, weights: Tensors, kernels: Kernels[Any, Any], number: int) -> None:
        kind, name, hidden = config.kinds[number], f"layers.{number}", config.hidden
        self.heads, self.rotary = heads_of(config, kind), kind.rotary

        def norm(part: str) -> Norm:
            return Norm(config, weights, kernels, f"{name}.{part}_layernorm")

        self.before_attention = norm("input")
        self.after_attention = norm("post_attention") if config.gemma else _identity
        self.before_mlp = norm("pre_feedforward" if config.gemma else "post_attention")
        self.after_mlp = norm("post_feedforward") if config.gemma else _identity
        self.head_norm = None
        if config.head_norm:
            gains = [_gain(config, weights, kernels, f"{name}.self_attn.{of}_norm", config.head_size) for of in "qk"]
            self.head_norm = HeadNorm(torch.stack(gains), config.norm_eps)

        query, kv = config.query_heads * config.head_size, config.kv_heads * config.head_size
        qkv = {f"{name}.self_attn.{part}_proj": size for part, size in (("q", query), ("k", kv), ("v", kv))}
        self.qkv = Linear(weights, kernels, hidden, qkv, config.qkv_bias)
        self.out = Linear(weights, kernels, query, {f"{name}.self_attn.o_proj": hidden}, config.out_bias)
        self.mlp: Callable[[Tensor], Tensor] = (
            Experts(config, config.experts, weights, kernels, f"{name}.mlp")
            if config.experts and kind.has_experts
            else Mlp(config, weights, kernels, f"{name}.mlp")
        )


class Decoder:
    def __init__(
        self,
        config: DecoderConfig,
        weights: Tensors,
        kernels: Kernels[Any, Any],
        context: int,
        all_reduce: Callable[[Tensor], Tensor] = _identity,
    ) -> None:
        """Under tensor parallelism it is one slice of a model, and `all_reduce` adds up the slices' results."""
        self.config = config
        self._all_reduce = all_reduce
        self._kernels = kernels
        weights = RemappedWeights(weights, config)
        self._embedding, self._head = _embedding_and_head(config, weights, kernels)
        self._embedding_scale = torch.tensor(config.hidden**0.5, dtype=kernels.dtype).item() if config.gemma else None
        self.layers = [Layer(config, weights, kernels, number) for number in range(config.layers)]
        self.sampled_kinds = config.cached[-1:]
        self._final_norm = Norm(config, weights, kernels, "norm")
        self._first_long_row = config.short_context or 0  # of a rotation table
        self._rotations = {
            which: no_rotation(config.head_size, self._first_long_row + context, kernels.device)
            if which is None
            else rotation_table(config.rotaries[which], context, config.short_context).to(kernels.device)
            for which in dict.fromkeys(layer.rotary for layer in self.layers)
        }

    def hidden(self, step: ModelInput, caches: LayerCaches) -> Tensor:
        """Write the step's keys and values to the cache, and return the head's input: [sampled, hidden]."""
        kernels, all_reduce, scale = self._kernels, self._all_reduce, self.config.attention_scale
        rows = step.rotary_positions
        if step.long_rope is not None:
            rows = rows + step.long_rope * self._first_long_row
        rotations = {which: table[rows] for which, table in self._rotations.items()}
        residual, update = all_reduce(kernels.embed(step.tokens, self._embedding)), None
        if self._embedding_scale:
            residual *= self._embedding_scale
        for layer, layer_cache in zip(self.layers, caches.attention, strict=True):
            step.on_layer()
            heads, plan, rotation = layer.heads, step.plans[layer.heads], rotations[layer.rotary]
            qkv = layer.qkv(layer.before_attention(residual, update))
            queries = kernels.rotate_and_store(
                qkv, rotation, step.slot_mappings[heads], layer_cache, heads, layer.head_norm
            )
            if layer is self.layers[-1] and step.sampled is not None:
                # Positions that are not sampled from need only their keys and values in the last layer.
                if not len(step.sampled):
                    return residual[:0]
                queries, residual, plan = queries[step.sampled], residual[step.sampled], step.sampled_plans[heads]
            attended = kernels.attention(queries, layer_cache, plan, heads, scale)
            update = layer.after_attention(all_reduce(layer.out(attended)))
            update = layer.after_mlp(all_reduce(layer.mlp(layer.before_mlp(residual, update))))
        return self._final_norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self._kernels.linear(hidden, self._head), self.config.logit_cap
        return self._kernels.soft_cap(logits.float(), cap) if cap else logits


def heads_of(config: DecoderConfig, kind: LayerKind) -> AttentionSpec:
    return AttentionSpec(config.query_heads, config.kv_heads, config.head_size, kind.window, config.attention_cap)


def decoder_shapes(config: DecoderConfig) -> Shapes:
    def rotary_of(kind: LayerKind) -> RotaryShape:
        width = config.head_size if kind.rotary is None else config.rotaries[kind.rotary].width
        return RotaryShape(heads_of(config, kind), width, config.head_norm)

    mixture = config.experts
    return Shapes(
        tuple(dict.fromkeys(heads_of(config, kind) for kind in config.kinds)),
        config.hidden,
        config.intermediate,
        config.vocabulary,
        rotaries=tuple(dict.fromkeys(map(rotary_of, config.kinds))),
        activation=config.activation,
        logit_cap=config.logit_cap,
        experts=mixture and ExpertShape(mixture[0], Routing(mixture[1], mixture[3]), mixture[2]),
    )


def _gain(config: DecoderConfig, weights: Tensors, kernels: Kernels[Any, Any], norm: str, size: int) -> Tensor:
    weight = weights.take(f"{norm}.weight", size).to(kernels.device, torch.float32, copy=True)
    return weight.add_(1) if config.gemma else weight


def _embedding_and_head(config: DecoderConfig, weights: Tensors, kernels: Kernels[Any, Any]) -> tuple[Any, Any]:
    """A tied pair may be stored under either name. If both are stored and they differ, they stay apart."""
    names = ["embed_tokens.weight", "lm_head.weight"]
    if config.tied_head:
        names = [name for name in names if name in weights] or names
    stored = [weights.take(name, config.vocabulary, config.hidden) for name in names]
    embedding = kernels.pack(stored[0])
    tied = len(stored) == 1 or (config.tied_head and torch.equal(*stored))
    return embedding, embedding if tied else kernels.pack(stored[1])
