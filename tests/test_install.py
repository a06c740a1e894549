"""Installed outside the checkout, the package runs the sample on the cpu kernels."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.models import SMOLLM

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_sample(tmp_path, smollm, source):
    """The dependencies are borrowed from this environment, by a path that does not bring its editable install."""
    if not (ROOT / ".git").exists():
        pytest.skip("it installs what is committed, and this is not a git checkout")
    package, environment = f"git+{ROOT.as_uri()}", tmp_path / "venv"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, package)
        (package,) = tmp_path.glob("infer_batch-*.whl")
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin" / "pip", "install", "--no-deps", package)
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "sample_data" / "prompts.jsonl", tmp_path)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"INFER_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}}
    where = run(environment / "bin" / "python", "-c", "import infer.kernels.cpu as k; print(k.__file__)", **elsewhere)
    assert where.stdout.startswith(str(environment))
    assert (site_packages / "infer" / "jobs" / "py.typed").exists()
    log = run(
        environment / "bin" / "infer", "run", "prompts.jsonl", "-m", SMOLLM, "--device", "cpu", **elsewhere
    ).stderr
    assert "cpu kernels" in log
    assert "reference" not in log
    records = [json.loads(line) for line in (tmp_path / "prompts.results.jsonl").read_bytes().splitlines()]
    assert len(records) == len((tmp_path / "prompts.jsonl").read_bytes().splitlines())
    assert "Paris" in records[0]["text"]
