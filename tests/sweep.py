"""Tries every family of the installed transformers that generates text, and prints what becomes of each.

    python tests/sweep.py [FAMILY...] [--markdown]

A family is built tiny, with random weights. It must then be refused, or agree with transformers in a job that is
chunked, shared, forked and swapped. Each has a process of its own, with limits on time and memory. The exit code
is 1 if any family is WRONG, or FAILED after it was accepted.

Where no tiny one can be made that transformers runs on text alone, the family's default configuration is probed
instead. It is then refused, or `unrunnable` (refused, because its code fails in the probe), or else `untried`.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from infer.engine.core.errors import Refusal
from infer.engine.model_choice import read_config
from infer.engine.models.hf.config import HFConfig
from infer.engine.probe import probe  # noqa: F401  so that it is imported once, and not in each process
from support.agreement import run_crowd
from support.oracle import TOLERANCE
from support.shrinking import maker_of, save_random, tiny_config

CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WRAPPERS = [name for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name not in CAUSAL]
SECONDS, MEMORY = 240, 6 * 2**30

# What some families need besides, before transformers can run them at all.
HINTS = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_vl": {"text_config": {"layer_types": ["conv", "full_attention"] * 2}},
    "chameleon": {"vocabulary_map": {"<image>": 319}},
    "emu3": {"vocabulary_map": {"<image>": 319, "<|extra_200|>": 318}},
    **{
        family: {
            "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
        }
        for family in ("glm4v", "glm46v", "glm_ocr", "glmga")
    },
    "dots1": {"n_shared_experts": 1},
    "xmod": {"default_language": "en_XX"},
}


def save_tiny(family, folder):
    """In the first way in which transformers itself can run it. If there is none, it returns the first error."""
    errors = []
    for way in ({}, {"fill": True}, {"wide_heads": True}, {"fill": True, "wide_heads": True}):
        try:
            config = tiny_config(family, **way, **HINTS.get(family, {}))
            model, loading = maker_of(config).from_pretrained(save_random(folder, config), output_loading_info=True)
            model(torch.tensor([[7, 8, 9]]))
            return "transformers does not find the weights that it saved" if loading["missing_keys"] else None
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    return errors[0]


def outcome_of(family, folder):
    """A verdict, and the detail that goes with it."""
    if unbuilt := save_tiny(family, folder):  # then all that can be asked is whether its default size is refused
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
    try:
        config = read_config(folder)
    except Refusal as refusal:
        reason = str(refusal).removeprefix("this model is not supported: ").partition(". See docs/")[0]
        return ("unrunnable", unbuilt) if unbuilt and "failed a trial run" in reason else ("refused", reason)
    if unbuilt:
        return "untried", unbuilt
    error, _ = run_crowd(folder)
    path = "fused" if not isinstance(config, HFConfig) else "hybrid" if config.recurrent else "transformers"
    return path if error < TOLERANCE else "WRONG", f"largest error in a logprob {error:.1g}"


def report(family, folder, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        pipe.send(outcome_of(family, folder))
    except Exception as error:
        traceback.print_exc()
        pipe.send(("FAILED", f"{type(error).__name__}: {error}"))


def in_a_process(family, folder):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=report, args=(family, folder, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else ("FAILED", f"it took over {SECONDS} s")
    except EOFError:
        return "FAILED", "its process died"
    finally:
        process.kill()
        process.join()


def table(groups):
    yield "| outcome | count | families |\n|---|---|---|"
    for (verdict, reason), families in sorted(groups.items(), key=lambda group: (bool(group[0][1]), -len(group[1]))):
        yield f"| {verdict}{reason and ': '}{reason} | {len(families)} | {', '.join(sorted(families))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=CAUSAL + WRAPPERS, metavar="FAMILY", help="a model_type")
    parser.add_argument(
        "--markdown", action="store_true", help="end with the families grouped by outcome, for docs/models.md"
    )
    options, groups = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["INFER_CACHE_DIR"] = scratch
        for family in options.families:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                verdict, detail = in_a_process(family, Path(folder))
            print(f"{family:28} {verdict:12} {' '.join(detail.split())[:240]}", flush=True)
            groups[verdict, detail.partition(" (")[0] if verdict == "refused" else ""].append(family)
    if options.markdown:
        print(*table(groups), sep="\n")
    return any(verdict.isupper() for verdict, _ in groups)


if __name__ == "__main__":
    sys.exit(main())
