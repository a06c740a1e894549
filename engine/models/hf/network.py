"""Has transformers build a model's modules, with no memory behind their parameters.

Keeps a long row from changing the rotary frequencies of the rows beside it.

Under LongRoPE, transformers chooses the frequencies by the largest position in the call. So the module is called
once for short rows and once for long ones, and each token takes its own row's. Dynamic scaling needs nothing: it
begins past the model's context, where no sequence goes.
"""

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from infer.engine.core.model_config import read_json
from infer.engine.models.hf.config import Code, Unsupported

Network = Any
"""One of transformers' models with a language modelling head."""

_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")  # training may leave them on


def build(code: Code, dtype: torch.dtype, attention: str, vocabulary: int | None = None) -> Network:
    """Its buffers are real, and its parameters are on the meta device."""
    transformers.logging.set_verbosity(logging.ERROR)
    config = _config(code)
    if vocabulary:
        config.get_text_config().vocab_size = vocabulary
    network = _on_meta(config, code, dtype, attention)
    for parameter in network.parameters():
        parameter._is_hf_initialized = True
    for name, buffer in list(network.named_buffers(remove_duplicate=False)):
        # As in from_pretrained, the model's initializer fills them. Any that it forgets spoils the results visibly.
        put(network, name, torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu"))
    for module in network.modules():
        module._is_hf_initialized = False
    network.initialize_weights()
    return network.eval()


def _config(code: Code) -> Any:
    raw = read_json(code.folder / "config.json")
    if raw.get("model_type") not in transformers.CONFIG_MAPPING and not (code.trusted and "auto_map" in raw):
        unknown = f"transformers {transformers.__version__} does not know its type, {raw.get('model_type')!r}"
        if "auto_map" in raw:
            raise Unsupported(f"{unknown}, and it brings its own Python code. To run that, add --trust-remote-code")
        raise Unsupported(f"{unknown}. If it is a new one, upgrade transformers")
    config = AutoConfig.from_pretrained(os.fspath(code.folder), trust_remote_code=code.trusted)
    if config.is_encoder_decoder:
        raise Unsupported("it has an encoder, and only decoders are run")
    for part in configs_in(config):
        vars(part).pop("quantization_config", None)  # weights arrive as plain floats
        part.return_dict = True
        for name in _EXTRA_OUTPUTS:
            if getattr(part, name, False):
                setattr(part, name, False)
    return config


def _on_meta(config: Any, code: Code, dtype: torch.dtype, attention: str) -> Network:
    """A vision wrapper is built whole, since it may do more to the logits than its text model does."""
    own_code = getattr(config, "auto_map", {}) if code.trusted else {}
    makers: tuple[Any, ...] = (AutoModelForImageTextToText, AutoModelForCausalLM)
    named = [maker for maker in makers if maker.__name__ in own_code]
    for maker in named or [maker for maker in makers if type(config) in maker._model_mapping]:
        with torch.device("meta"):
            network = maker.from_config(
                config, dtype=dtype, attn_implementation="eager", trust_remote_code=code.trusted
            )
        switch(network, _attn_implementation=attention, _experts_implementation="eager")
        return network
    raise Unsupported(f"transformers has no class that generates text for its type ({config.model_type!r})")


def configs_in(config: Any) -> Iterator[Any]:
    yield config
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            yield from configs_in(part)


def switch(network: Network, **settings: str) -> None:
    """Choose implementations, which modules look up in their configuration at every call."""
    configs = {id(config): config for module in network.modules() if (config := vars(module).get("config"))}
    for config in configs.values():
        for name, value in settings.items():
            setattr(config, name, value)


def put(network: Network, name: str, tensor: Tensor) -> None:
    """Make `tensor` the parameter or buffer of this name, as it is."""
    module, attribute = owner_of(network, name)
    (module._buffers if attribute in module._buffers else module._parameters)[attribute] = tensor


def owner_of(network: Network, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return network.get_submodule(path), attribute


def within(name: str, modules: tuple[str, ...]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def short_context(network: Network) -> int | None:
    """The length past which a row takes the long frequencies, if the model has any."""
    return next((length for _, length in _switching(network)), None)


def freeze_rotary(network: Network) -> None:
    if limit := short_context(network):
        for module, _ in _switching(network):
            module.forward = partial(_by_row, module, module.forward, limit)


def _switching(network: Network) -> Iterator[tuple[Any, int]]:
    for module in network.modules():
        if hasattr(module, "rope_type") and (settings := getattr(module.config, "rope_parameters", None)):
            each = [settings, *(value for value in settings.values() if isinstance(value, dict))]
            if long := next((one for one in each if one.get("rope_type") == "longrope"), None):
                yield module, long["original_max_position_embeddings"]


def _by_row(
    module: Any, forward: Callable[..., Any], limit: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    with_a_long_one = torch.cat([position_ids, torch.full_like(position_ids[..., :1], limit)], dim=-1)
    short, long = (forward(x, each, *args, **kwargs) for each in (position_ids.clamp(max=limit - 1), with_a_long_one))
    long_rows = module.socket.long_rows[:, None]
    return tree_map(lambda short, long: torch.where(long_rows, long[..., :-1, :], short), short, long)
