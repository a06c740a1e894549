"""Generates a command's options from the settings that a dataclass declares."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

import typer

from infer.engine.core.generation_config import HONOURED
from infer.engine.core.settings import FLAG, option_name

Command = TypeVar("Command", bound=Callable[..., Any])


def options_of(
    group: Any, panel: str, *, only: Collection[str] = (), without: Collection[str] = (), shows_defaults: bool = True
) -> Callable[[Command], Command]:
    """A decorator that adds an option for each field of `group`. The command gets None for one that was not given."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        fields = [f for f in dataclasses.fields(group) if (not only or f.name in only) and f.name not in without]
        added = [_parameter(field, panel, shows_defaults) for field in fields if field.metadata["kind"].option_type]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return command

    return add


def _parameter(field: dataclasses.Field[Any], panel: str, shows_default: bool) -> inspect.Parameter:
    kind, name = field.metadata["kind"], option_name(field.name)
    if kind is FLAG and field.default is not False:
        name += f"/--no-{name[2:]}"
    help, default = field.metadata["help"], shows_default and _default(field)
    option = typer.Option(name, help=help, metavar=kind.metavar, rich_help_panel=panel, show_default=default or False)
    annotation = Annotated[kind.option_type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _default(field: dataclasses.Field[Any]) -> str:
    """Empty for an option that does nothing unless it is given."""
    default = field.default
    if unset := field.metadata["unset"]:
        return str(unset)
    if default is None or default is False or default == ():
        words = ""
    else:
        words = "on" if default is True else f"{default:g}" if isinstance(default, float) else str(default)
    return f"the model's, or else {words or 'none'}" if field.name in HONOURED.values() else words
