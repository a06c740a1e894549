"""Generates a command's options from the settings that a dataclass declares."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

import typer

from infer.engine.core.settings import FLAG, option_name

Command = TypeVar("Command", bound=Callable[..., Any])

_LONGEST_METAVAR = 8


def options_of(
    group: Any, panel: str, *, only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """A decorator that adds an option for each field of `group`. The command gets None for one that was not given."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        fields = [f for f in dataclasses.fields(group) if (not only or f.name in only) and f.name not in without]
        added = [_parameter(field, panel) for field in fields if field.metadata["kind"].option_type]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return command

    return add


def _parameter(field: dataclasses.Field[Any], panel: str) -> inspect.Parameter:
    kind, name = field.metadata["kind"], option_name(field.name)
    if kind is FLAG and field.default is not False:
        name += f"/--no-{name[2:]}"
    help, metavar = field.metadata["help"], kind.metavar or " "
    if len(metavar) > _LONGEST_METAVAR:  # it would squeeze the options' names out of their column
        help, metavar = f"{metavar.replace('|', ', ')}. {help}", "NAME"
    option = typer.Option(name, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)
    annotation = Annotated[kind.option_type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
