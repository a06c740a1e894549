"""Lays out `--help` as plain text. Typer's own tables leave an option's description a third of a narrow terminal."""

import textwrap
from collections.abc import Iterator
from typing import Any

from typer.core import TyperCommand, TyperGroup

_NAMES_WIDTH = 28  # columns. The description of an option with a longer name begins on the next line


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        required = [each for each in self.params if each.required and each not in arguments]
        return [*map(_name, arguments), *(f"{each.opts[0]} {each.metavar}" for each in required), "[OPTIONS]"]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        usage = " ".join([ctx.command_path, *self.collect_usage_pieces(ctx)])
        _write(formatter, usage, self.help or "", _sections(self.get_params(ctx)))


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands = [(name, (each.help or "").partition("\n\n")[0]) for name, each in self.commands.items()]
        about = f"{self.help}\n\n`{ctx.command_path} COMMAND --help` describes a command's options."
        sections = {"Commands": commands} | _sections(self.get_params(ctx))
        _write(formatter, f"{ctx.command_path} COMMAND ...", about, sections)


def _sections(parameters: list[Any]) -> dict[str, list[tuple[str, str]]]:
    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for each in parameters:
        if not each.hidden:
            title = "Arguments" if each.param_type_name == "argument" else each.rich_help_panel or "Options"
            sections.setdefault(title, []).append((_name(each), _description(each)))
    return sections


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"{parameter.metavar}{'...' * (parameter.nargs == -1)}"
    names = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar}"


def _description(parameter: Any) -> str:
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    return f"{parameter.help} [default: {default}]" if default else str(parameter.help)


def _write(formatter: Any, usage: str, about: str, sections: dict[str, list[tuple[str, str]]]) -> None:
    lines = _wrapped(f"Usage: {usage}", formatter.width)
    for paragraph in about.split("\n\n"):
        lines += ["", *_wrapped(" ".join(paragraph.split()), formatter.width)]
    indent = min(max(len(name) for rows in sections.values() for name, _ in rows) + 4, _NAMES_WIDTH)
    for title, rows in sections.items():
        lines += ["", f"{title}:"] * bool(rows)
        lines += [line for name, text in rows for line in _row(name, text, indent, formatter.width)]
    formatter.write("\n".join(lines))


def _row(name: str, text: str, indent: int, width: int) -> Iterator[str]:
    left = f"  {name}  "
    if len(left) > indent:
        yield left.rstrip()
        left = ""
    for line in _wrapped(text, width - indent):
        yield left.ljust(indent) + line
        left = ""


def _wrapped(text: str, width: int) -> list[str]:
    """An option's name is never broken, and a default stays on one line where it can."""
    words, opening, default = text.partition("[default: ")
    lines = textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    if default and len(opening + default) <= width and not any(opening + default in line for line in lines):
        return [*_wrapped(words, width), opening + default]
    return lines
