"""How much memory loading a model takes at its peak, beside what the loaded model holds. Linux only.

python benchmarks/loading.py HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import argparse
import re
from pathlib import Path

import infer.engine.runner.builder  # noqa: F401  (so that torch is no part of the figures)
from infer.engine.core.options import EngineOptions
from infer.engine.loading import ModelLoader
from infer.engine.weights import files, hub


def megabytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 // 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lora", type=Path, help="a folder")
    arguments = parser.parse_args()
    source = hub.locate(arguments.model, None)
    hub.fetch_weights(source, lambda done, total: None)
    stored = sum((source.folder / name).stat().st_size for name in files.weight_files(source.folder))

    options = EngineOptions(device="cpu", kv_cache_tokens=256, swap_space=0)
    before = megabytes("VmRSS")
    _model = ModelLoader(source.folder, "auto", 256, options, adapter=arguments.lora)(lambda done, total: None)
    print(
        f"files {stored // 10**6:,} MB, held {megabytes('VmRSS') - before:,} MB, "
        f"peak {megabytes('VmHWM') - before:,} MB"
    )


if __name__ == "__main__":
    main()
