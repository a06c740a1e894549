"""Renders `--template` over a row's columns, in Jinja's sandbox. A row's text is only a value, and is never run."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jinja2
from jinja2 import meta, nodes, sandbox, visitor

from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.settings import adding
from infer.engine.tokenizer.own_markers import untagged
from infer.jobs.requests.placeholders import AS_TYPED

WHOLE_ROW = "row"  # for columns whose names are no identifiers: row["price (EUR)"]

# The filters and methods that print their arguments, and from which one on. The others look for theirs in a value.
_PRINTS_ARGUMENTS = {"join": 0, "format": 0, "default": 0, "d": 0, "cycle": 0, "replace": 1, "get": 1}
_PRINTS_NOTHING = ("length", "count", "urlencode")  # of the text that they are given, as it is


class _Absent(jinja2.StrictUndefined):
    """A missing or null value. A template may test for one, but printing it would leave a hole in the prompt."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, _Absent)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other


class _Object(dict[str, Any]):
    """An object of the row's. A member that it lacks is named by its whole path, as a null one is."""

    def __init__(self, members: dict[str, Any], path: str) -> None:
        super().__init__({key: _marked(member, f"{path}.{key}") for key, member in members.items()})
        self._path = path

    def __missing__(self, key: str) -> Any:
        return _marked(None, f"{self._path}.{key}")


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A member named `items` or `values` beats the method of that name."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


class RowTemplate:
    def __init__(
        self, source: str, tag: Callable[[str], str] = str, name: str = "--template", option: str = "--template TEXT"
    ) -> None:
        """`tag` is applied to the template's literal text, so that what it renders shows which markers are its own.

        Errors call the template `name`, and advise `option` for changing it.
        """
        self.source, self.name, self._option = source, name, option
        environment = _Sandbox(undefined=_Absent, finalize=_printed, keep_trailing_newline=True)
        environment.filters |= {"tojson": _as_json, "_untagged": _untagged}
        environment.tests["none"] = lambda value: value is None or isinstance(value, _Absent)
        del environment.filters["random"], environment.globals["lipsum"]  # equal jobs give equal prompts
        functions, environment.globals = environment.globals, {}
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree)
            members = _members_of_row(tree) if WHOLE_ROW in variables else []
            called = {call.node.name for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
            self.members = _members_of_columns(tree, variables)
            _Tagger(tree, tag).visit(tree)
            self.outline = _outline(tree)
            self._template = environment.from_string(tree, functions)
        except jinja2.TemplateSyntaxError as error:
            hint = '. A column with spaces in its name is {{ row["its name"] }}' if "expected" in str(error) else ""
            problem = f"{name} is not valid Jinja: line {error.lineno}: {(error.message or '').rstrip('.')}"
            raise Refusal(f"{problem}{hint}. {AS_TYPED}") from None
        self.uses_whole_row = WHOLE_ROW in variables
        self.columns = tuple(dict.fromkeys([*sorted(variables - (called & functions.keys()) - {WHOLE_ROW}), *members]))
        self.is_constant = not self.columns and not self.uses_whole_row

    @property
    def parts(self) -> list["RowTemplate"]:
        """As of a MessagesTemplate, which has one for each message."""
        return [self]

    def render(self, values: dict[str, Any], *, may_be_empty: bool = True) -> str:
        text = self._rendered(values)
        if not may_be_empty and not untagged(text).strip():
            raise self.empty()
        return text

    def empty(self) -> BadRow:
        return BadRow("empty_prompt", f"{self.name} makes an empty prompt of it. Fill it in, or drop the row")

    def _rendered(self, values: dict[str, Any]) -> str:
        marked = {name: _marked(value, name) for name, value in values.items()}
        absent = {name: _marked(None, name) for name in self.columns}
        try:
            return self._template.render({WHOLE_ROW: marked} | absent | marked)
        except jinja2.UndefinedError as error:
            advice = f"Fill it in, or allow for it with `| default('')` and {adding(self._option)}"
            raise BadRow("template_error", untagged(f"{self.name} needs a value, and {error}. {advice}")) from None
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("template_error", untagged(f"{self.name} fails on this row: {error}")) from None


class _Tagger(visitor.NodeTransformer):
    """Tags the literals that may be printed. What is only compared or looked for must still match a value's text."""

    def __init__(self, tree: nodes.Template, tag: Callable[[str], str]) -> None:
        self._printable = {id(node) for node in _printable(tree)}
        self._tag = tag

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        node.data = self._tag(node.data)
        return node

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        if isinstance(node.value, str) and id(node) in self._printable:
            node.value = self._tag(node.value)
        return node

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        """A variable may hold a literal, which was tagged where it was set."""
        if id(node) in self._printable:
            return node
        return nodes.Filter(node, "_untagged", [], [], None, None, lineno=node.lineno, environment=node.environment)


def _untagged(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_untagged, value))
    if type(value) is dict:
        return {key: _untagged(member) for key, member in value.items()}
    return untagged(value) if type(value) is str else value


def _printable(node: nodes.Node) -> Iterator[nodes.Node]:
    yield node
    for child in _printable_parts(node):
        yield from _printable(child)


def _printable_parts(node: nodes.Node) -> Iterable[nodes.Node]:
    if isinstance(node, nodes.Compare | nodes.Test) or (
        isinstance(node, nodes.Filter) and node.name in _PRINTS_NOTHING
    ):
        return []
    if isinstance(node, nodes.Getitem):
        return [node.node]
    if isinstance(node, nodes.Pair):
        return [node.value]
    if isinstance(node, nodes.Filter):
        name = node.name
    elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        name = node.node.attr
    else:
        return node.iter_child_nodes()
    printed = [*node.args[_PRINTS_ARGUMENTS[name] :], *node.kwargs] if name in _PRINTS_ARGUMENTS else []
    return [node.node, *printed] if node.node else printed


def _outline(tree: nodes.Template) -> str:
    """The literal text in the order of the source, with a space for each value."""
    kinds = nodes.TemplateData, nodes.Const, nodes.Name
    parts = (part for output in tree.find_all(nodes.Output) for part in output.find_all(kinds))
    return "".join(str(getattr(part, "data", getattr(part, "value", " "))) for part in parts)


def _members_of_row(tree: nodes.Template) -> list[str]:
    def of_row(node: nodes.Getattr | nodes.Getitem) -> bool:
        return isinstance(node.node, nodes.Name) and node.node.name == WHOLE_ROW

    keys = [
        node.arg.value for node in tree.find_all(nodes.Getitem) if of_row(node) and isinstance(node.arg, nodes.Const)
    ]
    attributes = [node.attr for node in tree.find_all(nodes.Getattr) if of_row(node) and not hasattr(dict, node.attr)]
    return [name for name in (*keys, *attributes) if isinstance(name, str)]


def _members_of_columns(tree: nodes.Template, columns: set[str]) -> list[tuple[str, str]]:
    """("input", "question") for `input.question`."""
    found = ((each.node, each.attr) for each in tree.find_all(nodes.Getattr) if not hasattr(dict, each.attr))
    return [(node.name, member) for node, member in found if isinstance(node, nodes.Name) and node.name in columns]


def _marked(value: Any, path: str) -> Any:
    """Replaces each null with _Absent, since a filter or a `~` would turn it into the word None."""
    if isinstance(value, dict):
        return _Object(value, path)
    if isinstance(value, list):
        return [_marked(item, f"{path}[{at}]") for at, item in enumerate(value)]
    return _Absent(hint=f"`{path}` is missing, null or an empty cell") if value is None else value


def _printed(value: Any) -> Any:
    """Jinja's `finalize`. It keeps Python reprs, such as those of `map` and `reverse`, out of the prompt."""
    if isinstance(value, dict | list | bool):
        return _as_json(value)
    if isinstance(value, str | int | float | jinja2.Undefined):
        return value
    if isinstance(value, Iterable):
        return _as_json(list(value))
    what = "none" if value is None else "a method" if callable(value) else "an object of Jinja's"
    raise ValueError(f"it prints {what}, which is no value of the row's")


def _as_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter escapes HTML."""

    def null(absent: Any) -> None:
        if not isinstance(absent, _Absent):
            raise TypeError(f"a {type(absent).__name__} has no form in JSON")

    return json.dumps(value, ensure_ascii=False, indent=indent, default=null)
