"""Loading reads a model's defaults, and refuses a model that cannot be run rightly."""

import json
import os

import pytest

from infer.engine.core.errors import Refusal
from infer.engine.model_choice import read_config
from support.engines import make_engine
from support.models import change_config, random_model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "no attention"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "no_such_family"}, "does not know its type"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"intermediate_size": 64}, "calls for floats"),
    ],
)
def test_a_model_that_cannot_be_run_rightly_is_refused(tmp_path, changes, message):
    change_config(random_model(tmp_path), **changes)
    with pytest.raises(Refusal, match=message):
        make_engine(tmp_path)


def test_damaged_weights_are_refused(tmp_path):
    os.truncate(random_model(tmp_path) / "model.safetensors", 5000)
    with pytest.raises(Refusal, match="copy it again"):
        make_engine(tmp_path)


@pytest.mark.parametrize(
    ("stored", "defaults"),
    [
        ({"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 7}, {"temperature": 0.6, "top_p": 0.9, "max_tokens": 7}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 0.6, "top_k": None}, {}),
    ],
)
def test_the_generation_config_gives_defaults_and_stop_tokens(tmp_path, stored, defaults):
    model = random_model(tmp_path, eos_token_id=3)
    (model / "generation_config.json").write_text(json.dumps(stored | {"eos_token_id": [4, 5]}))
    config = read_config(model)
    assert (config.generation_defaults, config.eos_tokens) == (defaults, {3, 4, 5})
