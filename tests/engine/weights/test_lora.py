"""A merged adapter gives PEFT's own result, or is refused. The base model never answers in its place."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from infer.engine.core.errors import Refusal
from infer.engine.weights import hub
from infer.engine.weights.loader import Weights
from support.adapters import PROJECTIONS, peft_logprobs, random_adapter, resizing
from support.engines import complete, make_engine, request
from support.families import restack, save_family
from support.models import SMOLLM, VOCABULARY, random_model
from support.shrinking import save_random, tiny_config

PROMPT = list(range(5, 45))
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
CASES = {
    "plain": ({}, {}),
    "some-layers": ({}, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
    "rslora": ({}, {"use_rslora": True}),
    "dora": (BIASED, {"use_dora": True, "target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]}),
    "patterns": ({}, {"rank_pattern": {"q_proj": 2, r"^model.layers.1.mlp.*": 7}, "alpha_pattern": {"[kv]_proj": 20}}),
    "trained-biases": (BIASED, {"bias": "all"}),
    "biases-of-its-own": (BIASED, {"lora_bias": True}),
    "saved-modules": ({}, {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "tied-saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "kept-tied": (TIED, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    "kept-tied-saved": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


def assert_agrees_with_peft(model, adapter, tolerance=1e-3, prompt=PROMPT, prepare=lambda base: None, **options):
    asked = request(0, prompt, max_tokens=12, logprobs=0, temperature=4, stop_loops=False)
    (answer,) = complete(make_engine(model, adapter=adapter, **options), [asked]).values()
    ours = torch.tensor([score.logprob for score in answer.scores])
    torch.testing.assert_close(
        ours, peft_logprobs(model, adapter, prompt, answer.tokens, prepare), rtol=0, atol=tolerance
    )
    assert (ours - peft_logprobs(model, None, prompt, answer.tokens, prepare)).abs().max() > 10 * tolerance


@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_agrees_with_peft(tmp_path, case):
    model = random_model(tmp_path / "model", **CASES[case][0])
    assert_agrees_with_peft(model, random_adapter(tmp_path / "adapter", model, **CASES[case][1]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte"]}, id="gpt2"),
        pytest.param("gpt2", {"target_modules": ["c_attn", "lm_head"], "bias": "all"}, id="gpt2-head"),
        *(
            pytest.param(family, {"target_modules": "all-linear"}, id=family, marks=pytest.mark.slow)
            for family in ("gpt_neox", "opt", "olmo2", "qwen3_5_text", "phi3", "gemma2")
        ),
        pytest.param(
            "gpt_neox", {"target_modules": ["dense"], "modules_to_save": ["embed_out", "lm_head"]}, id="neox-head"
        ),
    ],
)
def test_an_adapter_serves_other_families_too(tmp_path, family, settings):
    model = save_random(tmp_path / "model", tiny_config(family))
    assert_agrees_with_peft(model, random_adapter(tmp_path / "adapter", model, size=0.05, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM, "distilbert/distilgpt2"])
def test_an_adapter_on_real_weights_agrees_with_peft(tmp_path, name):
    hub.fetch_weights(source := hub.locate(name, None), lambda done, total: None)
    adapter = random_adapter(tmp_path, source.folder, size=0.01, target_modules="all-linear")
    assert_agrees_with_peft(source.folder, adapter, kv_cache_tokens=256)


STACKS = ["experts.gate_up_proj", "experts.down_proj"]
MOE_CASES = {
    "mixtral": ("mixtral", {}, {"target_modules": "all-linear"}),
    "qwen3_moe": ("qwen3_moe", {}, {"target_modules": "all-linear", "use_rslora": True}),
    "shared-experts": ("qwen2_moe", {}, {"target_modules": "all-linear"}),
    "attention-alone": ("qwen3_moe", {}, {"target_modules": PROJECTIONS[:4]}),
    "square-gate-up": ("olmoe", {"intermediate_size": 32}, {"target_modules": "all-linear"}),
    "square-down": ("gpt_oss", {"intermediate_size": 64}, {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "one-stack-here-and-both-there": (
        "mixtral",
        {},
        {
            "target_modules": [],
            "target_parameters": [STACKS[1], "0.mlp.experts.gate_up_proj", "2.mlp.gate.weight"],
            "alpha_pattern": {"down_proj": 2, "gate.weight": 30},
        },
    ),
}


@pytest.mark.parametrize("case", MOE_CASES)
def test_an_adapter_of_a_moe_agrees_with_peft(tmp_path, case):
    family, sizes, settings = MOE_CASES[case]
    model = save_random(tmp_path / "model", tiny_config(family, **sizes))
    assert_agrees_with_peft(model, random_adapter(tmp_path / "adapter", model, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "gemma4 with everything", "deepseek_v3", "minimax_m2", "gpt_oss"])
def test_an_adapter_reaches_every_part_of_a_fused_layer(tmp_path, family):
    model = save_family(tmp_path / "model", family)
    settings = {"target_modules": "all-linear", "target_parameters": STACKS}
    assert_agrees_with_peft(model, random_adapter(tmp_path / "adapter", model, size=0.05, **settings))


def test_an_adapter_of_experts_also_fits_a_checkpoint_that_stacks_them(tmp_path):
    restack(model := save_random(tmp_path / "model", tiny_config("qwen3_moe")))
    assert_agrees_with_peft(model, random_adapter(tmp_path / "adapter", model, target_modules="all-linear"))


@pytest.mark.parametrize("stacked", [False, True])
def test_older_versions_of_peft_add_to_the_experts_the_other_way_round(tmp_path, stacked):
    model = save_random(tmp_path / "model", tiny_config("qwen3_moe"))
    adapter = random_adapter(tmp_path / "adapter", model, target_modules=[], target_parameters=STACKS)
    if stacked:
        restack(model)

    def merged():
        weights = Weights(model, lambda done, total: None, adapter)
        return {key: weights.take(key, *shape) for key, shape in weights.shapes.items()}

    def turned(own):
        for key in [key for key in own if "lora_A" in key]:
            a, b = own[key].unflatten(0, (4, -1)), own[other := key.replace("_A", "_B")].unflatten(1, (-1, 4))
            own[key], own[other] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
        return {key: tensor.contiguous() for key, tensor in own.items()}

    expected = merged()
    rewrite(adapter / "adapter_model.safetensors", turned)
    torch.testing.assert_close(merged(), expected)


@pytest.mark.parametrize(
    ("sizes", "parameters", "message"),
    [
        pytest.param({}, STACKS[1:], "which way round", id="square"),
        pytest.param({}, [STACKS[0], "experts.down_proj_bias"], "other than gate_up_proj and", id="biases"),
        pytest.param({"num_local_experts": 3}, STACKS, r"is \[4, .* the model's is \[3,", id="fewer"),
    ],
)
def test_an_adapter_of_experts_that_could_be_misplaced_is_refused(tmp_path, sizes, parameters, message):
    model = save_random(tmp_path / "model", tiny_config("gpt_oss", intermediate_size=64))
    adapter = random_adapter(tmp_path / "adapter", model, target_modules=[], target_parameters=parameters)
    other = save_random(tmp_path / "other", tiny_config("gpt_oss", intermediate_size=64, **sizes))
    with pytest.raises(Refusal, match=message):
        Weights(other, lambda done, total: None, adapter)


@pytest.mark.parametrize("experts", [3, 5])
def test_an_adapter_is_refused_by_a_checkpoint_with_more_or_fewer_single_experts(tmp_path, experts):
    model = save_random(tmp_path / "model", tiny_config("mixtral"))
    adapter = random_adapter(tmp_path / "adapter", model, target_modules=[], target_parameters=STACKS)
    other = save_random(tmp_path / "other", tiny_config("mixtral", num_local_experts=experts))
    with pytest.raises(Refusal, match="no such weight"):
        Weights(other, lambda done, total: None, adapter)


RESIZED = {
    "more": ({}, 5, {}, "auto"),
    "fewer": ({}, -5, {}, "auto"),
    "tied": (TIED, 5, {}, "auto"),
    "tied-and-saved": (TIED, 5, {"modules_to_save": ["embed_tokens", "lm_head"]}, "auto"),
    "tied-and-adapted": (TIED, 5, {"target_modules": ["embed_tokens", "q_proj"]}, "auto"),
    "transformers": ({}, 5, {"target_modules": ["embed_tokens", "lm_head"]}, "transformers"),
    "transformers-tied": (TIED, 5, {"modules_to_save": ["embed_tokens"]}, "transformers"),
}


@pytest.mark.parametrize("case", RESIZED)
def test_an_adapter_may_resize_the_vocabulary(tmp_path, case):
    config, more, settings, impl = RESIZED[case]
    model, prepare = random_model(tmp_path / "model", **config), resizing(VOCABULARY + more)
    adapter = random_adapter(tmp_path / "adapter", model, prepare=prepare, **settings)
    assert_agrees_with_peft(model, adapter, prompt=[*PROMPT, VOCABULARY + more - 1], prepare=prepare, impl=impl)


def test_an_embedding_that_was_altered_before_training_is_still_the_tied_head(tmp_path):
    model = random_model(tmp_path / "model", **TIED)
    altered = {"prepare": lambda base: base.lm_head.weight.data.mul_(0.7), "target_modules": ["embed_tokens"]}
    assert_agrees_with_peft(model, random_adapter(tmp_path / "adapter", model, **altered))


def test_changes_finer_than_bfloat16_are_not_rounded_away(tmp_path):
    model = random_model(tmp_path / "model")
    stored = model / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(stored).items()}, stored, {"format": "pt"})
    adapter = random_adapter(tmp_path / "adapter", model, size=0.0005)
    assert_agrees_with_peft(model, adapter, tolerance=1e-4, kernels="cpu")


@pytest.mark.parametrize("dora", [False, True])
def test_gpt2_stores_its_matrices_the_other_way_round(tmp_path, dora):
    from peft import PeftModel
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
    base.transformer.save_pretrained(model := tmp_path / "model")  # with no prefix, as the real one is
    adapter = random_adapter(tmp_path / "adapter", model, target_modules="all-linear", use_dora=dora)
    merged = PeftModel.from_pretrained(base, adapter).merge_and_unload()
    weights = Weights(model, lambda done, total: None, adapter)
    for name, expected in merged.transformer.state_dict().items():
        torch.testing.assert_close(weights.take(name, *expected.shape), expected)
    weights.require_adapter_used()


@pytest.fixture(scope="module")
def pristine_adapter(tmp_path_factory, tiny):
    return random_adapter(tmp_path_factory.mktemp("adapter"), tiny)


@pytest.fixture
def adapter(tmp_path, pristine_adapter):
    return shutil.copytree(pristine_adapter, tmp_path / "adapter")


def rewrite(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("prefix", "in_adapter"), [("language_model.model.", "model.language_model."), ("model.language_model.", "model.")]
)
def test_a_vision_wrappers_prefixes_do_not_matter(tmp_path, tiny, adapter, prefix, in_adapter):
    name, shape = "layers.1.mlp.up_proj.weight", (48, 32)
    expected = Weights(tiny, lambda done, total: None, adapter).take(name, *shape)
    wrapped = random_model(tmp_path / "wrapped")
    rewrite(wrapped / "model.safetensors", lambda own: renamed("model.", prefix)(own) | {name: torch.zeros(shape)})
    rewrite(adapter / "adapter_model.safetensors", renamed("model.layers", f"{in_adapter}layers"))
    assert torch.equal(Weights(wrapped, lambda done, total: None, adapter).take(name, *shape), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        pytest.param(renamed("_proj", "_linear"), "the model has no such weight", id="no-name-matches"),
        pytest.param(renamed("layers.1.mlp.up", "layers.2.mlp.up"), "layers.2.mlp.up_proj", id="one-name-does-not"),
        pytest.param(lambda own: own | {"base_model.model.score.weight": torch.ones(2, 32)}, "score", id="classifier"),
        pytest.param(lambda own: {}, "no tensors", id="empty"),
        pytest.param(lambda own: {k: v for k, v in own.items() if "up_proj.lora_B" not in k}, "missing", id="half"),
        pytest.param(lambda own: {k: torch.empty(0) for k in own}, "gives it rank 4", id="ungathered"),
        pytest.param(lambda own: {k: v.repeat(1, 1 + ("_A" in k)) for k, v in own.items()}, "--model", id="wider"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, adapter, change, message):
    rewrite(adapter / "adapter_model.safetensors", change)
    with pytest.raises(Refusal, match=message):
        make_engine(tiny, adapter=adapter)


def test_an_adapter_is_refused_if_the_model_leaves_part_of_it_unused(tmp_path, adapter):
    model = random_model(tmp_path / "model")
    rewrite(model / "model.safetensors", lambda own: own | {"visual.proj.weight": torch.ones(8, 8)})
    tower = {"visual.proj.lora_A.weight": torch.ones(4, 8), "visual.proj.lora_B.weight": torch.ones(8, 4)}
    rewrite(adapter / "adapter_model.safetensors", lambda own: own | tower)
    with pytest.raises(Refusal, match=r"visual\.proj\.weight, which the text model does not use"):
        make_engine(model, adapter=adapter)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING, not LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alora_invocation_tokens": [1, 2]}, "only after certain tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "adds layers"),
        ({"use_dora": True}, "use_dora"),
        ({"r": 8}, "rank 8"),
        ({"lora_alpha": "big"}, "malformed"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
    ],
)
def test_what_cannot_be_merged_is_refused(tiny, adapter, settings, message):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(Refusal, match=message):
        make_engine(tiny, adapter=adapter)


def test_an_adapter_that_adds_tokens_must_bring_both_embedding_and_head(tmp_path, tiny):
    adapter = random_adapter(tmp_path, tiny, prepare=resizing(VOCABULARY + 2))
    rewrite(adapter / "adapter_model.safetensors", lambda own: {k: v for k, v in own.items() if "lm_head" not in k})
    with pytest.raises(Refusal, match=r"but lacks lm_head\.weight"):
        make_engine(tiny, adapter=adapter)


def test_a_saved_module_may_come_with_its_original(tmp_path, tiny):
    adapter = random_adapter(tmp_path, tiny, modules_to_save=["lm_head"])
    expected = load_file(path := adapter / "adapter_model.safetensors")["base_model.model.lm_head.weight"].clone()
    original = {"base_model.model.lm_head.original_module.weight": torch.zeros_like(expected)}
    rewrite(path, lambda own: renamed("lm_head.", "lm_head.modules_to_save.")(own) | original)
    assert torch.equal(
        Weights(tiny, lambda done, total: None, adapter).take("lm_head.weight", *expected.shape), expected
    )
