"""Saves a model of Qwen3.5-0.8B's shape, with random weights and SmolLM2's tokenizer, for timing. It takes 1.5 GB.

python benchmarks/random_hybrid.py FOLDER
python benchmarks/compare.py --model FOLDER --shape mixed --peer none
"""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

from infer.engine.weights import hub

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def save(folder: Path, **changes: object) -> None:
    torch.manual_seed(0)
    config = Qwen3_5TextConfig.from_dict(SHAPE | {"eos_token_id": 2} | changes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub.locate(TOKENIZER, None).folder / name, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} is not empty, and a model there would be overwritten: name a new folder")
    save(folder)


if __name__ == "__main__":
    main()
