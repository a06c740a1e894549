"""Jobs on the transformers back end, which runs the models that the fused decoder lacks."""

import json
import subprocess
import sys

import pytest

from infer.engine.tokenizer.tokenizer import load_vocabulary
from infer.jobs.api import Refusal
from infer.jobs.core.errors import Conflict
from support import oracle
from support.models import random_model
from support.shrinking import save_random, tiny_config

OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({witness!r}).touch()


class BackwardsConfig(LlamaConfig):
    model_type = "backwards"


class BackwardsForCausalLM(LlamaForCausalLM):
    config_class = BackwardsConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = -output.logits
        return output
"""
ASKING = """
import pathlib, sys
from infer.engine.model_choice import read_config

try:
    read_config(pathlib.Path(sys.argv[1]))
except Exception as error:
    print(error, "torch" in sys.modules)
"""


def with_own_code(job, model_type):
    """Its code has it choose the least likely token, and leaves a trace when it is imported."""
    classes = {"AutoConfig": "own.BackwardsConfig", "AutoModelForCausalLM": "own.BackwardsForCausalLM"}
    job.model = random_model(job.folder / "model", model_type=model_type, auto_map=classes)
    (job.model / "own.py").write_text(OWN_CODE.format(witness=str(job.folder / "witness")))
    job.write([{"prompt_token_ids": [40, 41, 42]}])
    return job.folder / "witness"


def test_a_models_own_code_is_not_run_unasked(job):
    witness = with_own_code(job, "backwards")
    with pytest.raises(Refusal, match="add --trust-remote-code"):
        job.fake_run()
    with_own_code(job, "llama")
    assert job.fake_run(model_impl="transformers")[0]["error"] is None
    assert not witness.exists()


@pytest.mark.slow
def test_a_models_own_code_is_run_when_it_is_trusted(job, tiny):
    witness = with_own_code(job, "backwards")
    job.run("--trust-remote-code", "--max-tokens", 1, "--token-ids", env={"HF_MODULES_CACHE": str(job.folder / "code")})
    assert witness.exists()
    assert job.records()[0]["token_ids"] == [int(oracle.logits_along(tiny, [40, 41, 42], [0]).argmin())]


def test_a_models_own_code_may_not_change_under_a_job_that_runs_it(job, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(job.folder / "code"))
    monkeypatch.syspath_prepend(job.folder / "code")
    (job.folder / "code").mkdir()
    with_own_code(job, "llama")
    job.fake_run(trust_remote_code=True)
    job.fake_run(trust_remote_code=True)
    with (job.model / "own.py").open("a") as file:
        file.write("BackwardsForCausalLM.forward = LlamaForCausalLM.forward")
    with pytest.raises(Conflict, match=r"model's files .* have changed"):
        job.fake_run(trust_remote_code=True)


def test_code_that_a_job_does_not_run_may_change(job):
    with_own_code(job, "llama")
    job.fake_run()
    (job.model / "own.py").unlink()
    assert len(job.fake_run()) == 1


def test_the_transformers_back_end_is_announced_and_pinned_and_refuses_deterministic(job):
    job.write(['"Hello"'])
    with pytest.raises(Refusal, match="Drop --deterministic"):
        job.fake_run(model_impl="transformers", deterministic=True)
    job.fake_run(model_impl="transformers")
    assert "through transformers' own modules" in job.said()
    with pytest.raises(Conflict, match="--model-impl"):
        job.fake_run()
    job.fake_run(model_impl="transformers", trust_remote_code=True)  # which it does not need


@pytest.mark.slow
def test_a_refusal_needs_no_weights_and_leaves_the_jobs_process_without_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mpt"}))
    said = subprocess.run([sys.executable, "-P", "-c", ASKING, tmp_path], capture_output=True, text=True).stdout
    assert "ALiBi" in said
    assert said.endswith("False\n")


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["transformers", "fused"])
def test_a_hybrid_model_that_is_stopped_in_mid_answer_resumes_and_matches_transformers(job, impl):
    job.model = save_random(job.folder / "model", tiny_config("qwen3_5"))
    load_vocabulary(job.model)
    prompts = [[*range(40, 80), last] for last in (5, 6, 7)]
    job.write([{"prompt_token_ids": prompt} for prompt in prompts])
    options = ("--max-tokens", 60, "--ignore-eos", "--token-ids", "--model-impl", impl)
    process = job.start(*options, faults={"delay": 0.3})
    job.wait_for_status(lambda status: status.completion_tokens > 6)
    process.terminate()
    assert process.wait() == 75
    assert not job.records()
    job.run(*options)
    for prompt, record in zip(prompts, job.records(), strict=True):
        oracle.assert_greedy(job.model, prompt, record["token_ids"])
