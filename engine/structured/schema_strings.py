"""Narrows a schema's strings: formats become patterns, and patterns keep to what every regex dialect reads alike."""

import re
from itertools import accumulate

from infer.engine.core.json_schema import Schema, both, nodes, types_of, without
from infer.engine.structured.schema_formats import ANY_TEXT, FORMATS, LONGEST, WEB_URL

_ATOM = r"\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]"
_TOKEN = re.compile(rf"{_ATOM}|\(\?<?[=!]|.", re.DOTALL)
_BEYOND_AN_AUTOMATON = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
# What `\d`, `\w` and `\s` match in all of JavaScript, Python and Rust, and what they match in any of them.
_SURELY = {"d": "0-9", "w": "0-9a-zA-Z_", "s": r"[\s--\x85]"}
_MAYBE = {"d": r"\p{Nd}", "w": r"\p{Alphabetic}\p{N}\p{M}\p{Pc}\p{Join_Control}", "s": r"\s\x1C-\x1F\uFEFF"}
# The negative look-aheads that schemas use, for one character X, and the pattern that says the same.
_X = rf"({_ATOM}|[^\\\[(){{}}|^$.*+?])"
_NEGATIONS = {
    rf"{_X}": "^(?:$|[^X])",
    rf"\.\*{_X}": "^[^X]*$",
    rf"\.\*{_X}\1": "^(?:X?[^X])*X?$",
    rf"\^?{_X}\*\$": "[^X]",
}
_ZODS_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_HTTP_URL = 2083  # the `maxLength` by which pydantic's HttpUrl differs from any other `uri`


def with_plain_patterns(node: Schema) -> Schema:
    """Raises ValueError for a format or a pattern that cannot be enforced."""
    rest = without(node, "format", "pattern")
    if "string" not in types_of(node):
        return rest
    patterns = []
    if "pattern" in node and (node.get("format"), node["pattern"]) != ("duration", _ZODS_DURATION):
        patterns = _split(node["pattern"])
        if not all(map(_is_regular, patterns)):
            raise ValueError(f"the pattern {node['pattern'][:100]!r} has a look-around, a back-reference or `\\b`")
    if (name := node.get("format")) and node.keys().isdisjoint(("enum", "const")):
        if name in FORMATS:
            patterns.append(f"^{WEB_URL if (name, node.get('maxLength')) == ('uri', _HTTP_URL) else FORMATS[name]}$")
        elif name == "binary" and "maxLength" in node:  # pydantic counts its bytes
            patterns.append(r"^[\x00-\x7F]*$")
        elif name not in ANY_TEXT and not any("pattern" in each for each in nodes(node)):
            raise ValueError(f"the format {name[:40]!r} is unknown, and no `pattern` says what it means")
        if name in LONGEST:
            rest["maxLength"] = min(node.get("maxLength", LONGEST[name]), LONGEST[name])
    for pattern in patterns:
        rest = both(rest, {"pattern": pattern})
    return rest


def can_be_enforced(pattern: str) -> bool:
    return all(map(_is_regular, _split(pattern)))


def _is_regular(pattern: str) -> bool:
    return not any(map(_BEYOND_AN_AUTOMATON.fullmatch, _TOKEN.findall(pattern)))


def _split(pattern: str) -> list[str]:
    """Patterns that together imply it. Each look-ahead at its start is one of its own."""
    tokens, found = _TOKEN.findall(pattern.removeprefix("^")), []
    while tokens[:1] in (["(?="], ["(?!"]):
        depths = list(accumulate((token[0] == "(") - (token == ")") for token in tokens))
        end = depths.index(0) if 0 in depths else 0
        body = "".join(tokens[1:end])
        if not end or not (own := f"^(?:{body})" if tokens[0] == "(?=" else _negated(body)):
            break
        found.append(own)
        tokens = tokens[end + 1 :]
    return [_in_any_dialect(each) for each in ([*found, f"^(?:{''.join(tokens)})"] if found else [pattern])]


def _negated(body: str) -> str | None:
    for form, meaning in _NEGATIONS.items():
        if (match := re.fullmatch(form, body)) and not re.match(r"\[\^|\\[1-9bBAZzk]", one := match[1]):
            inside = one[1:-1] if one[0] == "[" else one
            return meaning.replace("[^X]", "[^\0]").replace("X", "[\0]").replace("\0", inside)
    return None


def _in_any_dialect(pattern: str) -> str:
    """The standard's patterns are JavaScript's, but pydantic reads them with Rust and jsonschema with Python."""

    def narrowed(token: str) -> str:
        if token == "." and not re.search(r"\(\?[a-z]*s", pattern):
            return r"[^\n\r\u2028\u2029]"
        is_negated = token.startswith("[^")

        def spelled(match: re.Match[str]) -> str:
            letter = match[0][1]
            if letter.lower() not in _SURELY:
                return match[0]
            members = (_SURELY if letter.islower() != is_negated else _MAYBE)[letter.lower()]
            return f"[{members}]" if letter.islower() else f"[^{members}]"

        return re.sub(r"\\.", spelled, token)

    return "".join(map(narrowed, _TOKEN.findall(pattern)))
