"""What the commands are registered with, and what each is told of its caller."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from infer.cli.help import Command, Group
from infer.jobs.core.signals import Interrupts


class Caller(NamedTuple):
    interrupts: Interrupts
    arguments: list[str]


class _App(typer.Typer):
    def command(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("cls", Command)
        return super().command(*arguments, **options)


def new_app() -> typer.Typer:
    return _App(
        cls=Group,
        callback=_before_a_command,
        help="Run a file of prompts through a language model, as a job that can be stopped and resumed.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"infer {_version()}")
        raise typer.Exit


def _version() -> str:
    from importlib import metadata  # which would slow every other command

    try:
        return metadata.version("infer-batch")
    except metadata.PackageNotFoundError:  # a checkout that was never installed
        import tomllib

        return str(tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["version"])


def _before_a_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declares the options of `infer` itself."""
