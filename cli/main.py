"""The entry points of the `infer` command."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from infer.jobs.core.signals import Interrupts


def main(arguments: Sequence[str]) -> int:
    """Run an `infer` command in this process, and return its exit code."""
    with Interrupts() as interrupts:
        return _dispatch(arguments, interrupts)


def console() -> None:
    """The console script. It handles signals from before the slow imports until it exits.

    It skips Python's shutdown, since everything is saved by then: unloading torch would take a second, and joining a
    thread that is stuck on a dead disk would take for ever.
    """
    for descriptor in range(3):  # if one were closed, the next file opened would take its number and get its output
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    with Interrupts() as interrupts:
        code = _dispatch(sys.argv[1:], interrupts)
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
        os._exit(code)


def _dispatch(arguments: Sequence[str], interrupts: Interrupts) -> int:
    from infer.cli.app import Caller

    try:
        _command_line(arguments).main(list(arguments), prog_name="infer", obj=Caller(interrupts, list(arguments)))
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0


def _command_line(arguments: Sequence[str]) -> Any:
    """`doctor` and `--version` do not import the job layer, so that they work on a machine that lacks its packages."""
    if list(arguments[:1]) not in (["doctor"], ["--version"]):
        from infer.cli.commands import command_line

        return command_line()

    import typer

    from infer.cli.app import new_app
    from infer.cli.doctor import doctor

    app = new_app()
    app.command()(doctor)
    return typer.main.get_group(app)
