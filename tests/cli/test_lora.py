"""`--lora`, as a user types it."""

import shutil

import torch

from support.adapters import peft_logprobs, random_adapter


def test_a_job_resumed_from_elsewhere_still_answers_with_its_adapter(job, tmp_path_factory):
    adapter, prompts = random_adapter(job.folder / "tuned", job.model), [[5, 6, 7], [8, 9]]
    job.write([{"prompt_token_ids": prompt} for prompt in prompts])
    options = "--lora", "tuned", "--max-tokens", 5, "--ignore-eos", "--logprobs", 0
    assert "with the adapter tuned" in job.run_inline(*options, "--limit", 1).stderr

    away = shutil.move(adapter, tmp_path_factory.mktemp("away"))
    assert "is not a folder" in job.infer_inline("resume", job.output, cwd="/", expect=2).stderr
    shutil.move(away, adapter)
    job.infer_inline("resume", job.output, cwd="/")
    for prompt, record in zip(prompts, job.records(), strict=True):
        tokens, ours = ([score[field] for score in record["logprobs"]] for field in ("id", "logprob"))
        torch.testing.assert_close(
            torch.tensor(ours), peft_logprobs(job.model, adapter, prompt, tokens), rtol=0, atol=1e-3
        )
