"""The makers' checkpoints name and lay out some tensors otherwise than transformers saves them. Both must load."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.agreement import crowd, judge_of, largest_error
from support.engines import complete, make_engine
from support.families import CONFIGS, restack, save_family
from support.models import change_config

pytestmark = pytest.mark.slow


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: each.contiguous().clone() for key, each in change(load_file(path)).items()}
    path.unlink()  # a judge may have it mapped
    save_file(tensors, path, {"format": "pt"})


def assert_agrees(folder, judge):
    requests = crowd(max_tokens=3)
    assert largest_error(judge, requests, complete(make_engine(folder, impl="fused"), requests)) < 1e-4


@pytest.mark.parametrize("units", [20, 24, 48], ids=["oblong", "square gate and up", "square down"])
def test_qwen3_vl_stores_its_experts_transposed(tmp_path, units):
    text = CONFIGS["qwen3_vl_moe"]["text_config"] | {"moe_intermediate_size": units}
    judge = judge_of(save_family(tmp_path, "qwen3_vl_moe", text_config=text))
    held = judge.state_dict()
    rewrite(tmp_path, lambda _: {key: each.mT if ".experts." in key else each for key, each in held.items()})
    assert_agrees(tmp_path, judge)


def test_qwen3_5_stacks_its_experts_and_has_a_layer_that_predicts_further_tokens(tmp_path):
    judge = judge_of(save_family(tmp_path, "qwen3_5_moe"))
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in restack(tmp_path)
    rewrite(
        tmp_path,
        lambda own: own | {key.replace("model.language_model", "mtp"): -own[key] for key in own if ".layers.0." in key},
    )
    assert_agrees(tmp_path, judge)


def test_kimi_k25_calls_its_layers_layers(tmp_path):
    judge = judge_of(save_family(tmp_path, "kimi_k25"))
    rewrite(tmp_path, lambda own: {key.replace("model.blocks.", "model.layers."): own[key] for key in own})
    assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in load_file(tmp_path / "model.safetensors")
    assert_agrees(tmp_path, judge)


def test_gemma_4s_experts_may_be_stored_apart_as_quantizers_leave_them(tmp_path):
    def apart(own):
        for stack in [key for key in own if ".experts." in key]:
            module, _, name = stack.rpartition(".")
            parts = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
            for number, expert in enumerate(own.pop(stack)):
                own |= {
                    f"{module}.{number}.{part}.weight": rows
                    for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
                }
        return own

    judge = judge_of(save_family(tmp_path, "gemma4 with experts"))
    rewrite(tmp_path, apart)
    assert_agrees(tmp_path, judge)


@pytest.mark.parametrize(("family", "model_type"), [("deepseek_v3", "kimi_k2"), ("minimax_m2", "minimax_m2")])
def test_a_checkpoint_in_blocks_of_fp8_with_an_extra_layer_needs_none_of_its_own_code(tmp_path, family, model_type):
    """Blocks of 16 are cut short at most of these matrices' edges."""
    stored = load_file(save_family(tmp_path, family) / "model.safetensors")
    floats, quantized, generator = dict(stored), dict(stored), torch.Generator().manual_seed(0)
    for key in filter(re.compile(r"_proj|\.w[123]\.").search, stored):
        rows, columns = stored[key].shape
        scales = 0.05 + torch.rand(-(-rows // 16), -(-columns // 16), generator=generator) / 5
        quantized |= {key: (8 * stored[key]).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        floats[key] = quantized[key].float() * torch.kron(scales, torch.ones(16, 16))[:rows, :columns]
    rewrite(tmp_path, lambda _: floats)
    judge = judge_of(tmp_path)
    extra = {key.replace(".3.", ".4.", 1): each for key, each in quantized.items() if key.startswith("model.layers.3.")}
    extra["model.layers.4.embed_tokens.weight"] = -stored["model.embed_tokens.weight"]
    rewrite(tmp_path, lambda _: quantized | extra)
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    change_config(tmp_path, model_type=model_type, quantization_config=quantization, num_nextn_predict_layers=1)
    assert_agrees(tmp_path, judge)
