"""The advice in the engine's row errors works when it is followed."""

from safetensors.torch import load_file, save_file

from support import models


def error_of(job):
    (record,) = job.records()
    return record["error"] and record["error"]["message"]


def test_a_larger_cache_mends_a_prompt_that_did_not_fit(job):
    job.write([{"prompt": "x" * 100, "max_tokens": 1}])
    job.run_inline("--kv-cache-tokens", 32, expect=3)
    assert "Retry it with a larger --kv-cache-tokens" in error_of(job)
    job.infer_inline("retry", job.output.name, "--kv-cache-tokens", 256)
    assert error_of(job) is None


def test_a_new_job_at_bfloat16_mends_logits_that_overflowed_at_float16(job, tmp_path):
    job.model = models.random_model(tmp_path / "large")
    (file,) = job.model.glob("*.safetensors")
    save_file({name: each * 1e6 if "embed" in name else each.clone() for name, each in load_file(file).items()}, file)
    job.write([{"prompt": "a", "max_tokens": 1}])
    job.run_inline("--dtype", "float16", "--kernels", "reference", expect=3)
    assert "with another -o and --dtype bfloat16" in error_of(job)
    job.run_inline("--dtype", "bfloat16", "--kernels", "reference", "-o", "other.jsonl")
    assert job.records("other.jsonl")[0]["error"] is None
