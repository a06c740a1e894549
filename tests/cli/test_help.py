"""`--help` and `--version`."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from infer.cli.commands import command_line
from infer.cli.main import main
from infer.engine.core.generation_config import sampling_defaults
from infer.engine.core.sampling_params import SamplingParams
from infer.jobs.core.options import RunOptions, given

COMMANDS = command_line().commands


@pytest.fixture
def printed(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setenv("COLUMNS", "80")
        assert main(arguments) == 0
        return capsys.readouterr().out

    return run


def defaults_in(page):
    entries = (" ".join(entry.split()) for entry in re.split(r"\n  (?=-)", page))
    return dict(found.groups() for entry in entries if (found := re.search(r"(--[\w-]+).*\[default: (.*?)\]", entry)))


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_and_has_whole_names_and_no_placeholders(printed, command):
    page = printed(*command.split(), "--help")
    assert max(map(len, page.splitlines())) <= 80
    assert re.findall(r"<(?!/?think)\w.*?>|[{}…]|\bNone\b", page) == []
    options = [each for each in COMMANDS[command].params if each.param_type_name == "option"] if command else []
    names = [name for option in options for name in (*option.opts, *option.secondary_opts)] or [*COMMANDS, "--version"]
    assert set(names) <= set(page.replace(",", " ").split())


def test_the_defaults_that_are_shown_are_those_that_hold(printed):
    shown = defaults_in(printed("run", "--help"))
    from_a_model = sampling_defaults({"max_new_tokens": 1, "temperature": 1, "top_p": 1, "n": 1})
    for name in ("max_tokens", "temperature", "top_p", "n"):
        source, _, value = shown[f"--{name.replace('_', '-')}"].rpartition(" ")
        assert float(value) == getattr(SamplingParams(), name)
        assert source == "the model's, or else" * (name in from_a_model)
    assert RunOptions(**given({"stall_timeout": shown["--stall-timeout"]}, RunOptions)) == RunOptions()
    assert (shown["--stop-loops"], shown["--dtype"], "--raw" in shown) == ("on", "auto", False)
    assert defaults_in(printed("show", "--help")) == {"--rows": "10"}


def test_a_retry_shows_no_default_where_a_row_keeps_its_setting(printed):
    shown = defaults_in(printed("retry", "--help"))
    assert (shown["--finish-reason"], "--max-tokens" in shown) == ("error", False)


def test_the_version_is_the_installed_one_or_else_the_checkouts(printed, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"infer-batch": "7.7"}.get)
    assert printed("--version") == "infer 7.7\n"
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("never-installed"))
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert printed("--version") == f"infer {project['version']}\n"
