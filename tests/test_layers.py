"""Imports run one way, and each layer keeps to what it knows about."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FORBIDDEN = {
    "cli": ("infer.kernels", "torch", "numpy", "pyarrow", "orjson"),
    "jobs": ("infer.cli", "infer.kernels", "torch", "triton", "rich", "typer"),
    "engine": ("infer.cli", "infer.jobs", "rich", "typer", "pyarrow", "orjson"),
    "kernels": ("infer.cli", "infer.jobs", "infer.engine", "transformers", "orjson"),
}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this check cannot follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_a_layer_imports_nothing_that_it_must_not_see(layer):
    found = [(path.name, name) for path in (ROOT / layer).rglob("*.py") for name in imports_in(path)]
    assert found
    assert [pair for pair in found if any(f"{pair[1]}.".startswith(f"{banned}.") for banned in FORBIDDEN[layer])] == []


def test_the_scheduler_and_the_whole_parent_process_do_without_torch():
    modules = (
        "infer.cli.commands, infer.jobs.runtime.launch, infer.jobs.runtime.loop, infer.jobs.check, infer.engine.engine"
    )
    code = f"import sys, {modules}, infer.jobs.api, infer.jobs.unsaved; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0


def test_every_source_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for layer in FORBIDDEN for path in (ROOT / layer).rglob("*.py")}
    assert set(listed) == {".".join(["infer", *folder.parts]) for folder in folders}
    assert not (ROOT / "kernels" / "__init__.py").exists()
