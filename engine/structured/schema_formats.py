"""Each string `format` as a regex, for what both the standard and pydantic accept."""

from collections.abc import Iterable

_HEX = "[0-9a-fA-F]"


def _either(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(options)})"


def _word_other_than(words: list[str], shortest: int) -> str:
    """Letters that spell none of these, in any case."""
    firsts = sorted({word[0] for word in words if word})
    others = f"[a-zA-Z--[{''.join(firsts)}{''.join(firsts).upper()}]]" if firsts else "[a-zA-Z]"
    options = [f"{others}[a-zA-Z]{{{max(shortest - 1, 0)},24}}"] + [""] * (shortest <= 0 and "" not in words)
    for first in firsts:
        rests = [word[1:] for word in words if word[:1] == first]
        options.append(f"[{first}{first.upper()}]{_word_other_than(rests, shortest - 1)}")
    return _either(options)


_LEAP = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
# pydantic counts the seconds after `T` in 32 bits, and the days up to a billion.
_SPAN = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|[0-9]{1,8}S)"
_DURATION = f"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_SPAN})?|{_SPAN}|#W)".replace("#", "[0-9]{1,6}")

_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = _HEX + "{1,4}"


def _groups(least: int, most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


_IPV6 = _either([_groups(8, 8), *(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))])
_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"


def _numbers(first: int, last: int, step: int = 1) -> str:
    return _either(map(str, range(first, last + 1, step)))


def _ipv4_network(bits: int = 0) -> str:
    """From the byte after so many bits on. A network's bits after its prefix are zero."""
    zeros = r"\.0" * (3 - bits // 8)
    ends = [f"{_numbers(0, 255, 2**spare)}{zeros}/{bits + 8 - spare}" for spare in range(1, 8 + (not bits))]
    return _either([*ends, f"{_BYTE}{zeros}/{bits + 8}", *([rf"{_BYTE}\.{_ipv4_network(bits + 8)}"] if zeros else [])])


def _ipv6_network(bits: int = 0) -> str:
    """The same from a group on. It is written up to its last group that is not zero."""
    zeros = "::" if bits < 112 else ""
    ends = [f"{_GROUP}{zeros}/{_numbers(bits + 16, 128)}"]
    for spare in range(1, 16):
        digits, odd = divmod(spare, 4)
        last = f"{_HEX}{{0,{3 - digits}}}[{'0123456789abcdef'[:: 2**odd]}]{'0' * digits}"
        ends.append(f"{last}{zeros}/{bits + 16 - spare}")
    return _either([*ends, f"{_GROUP}:{_ipv6_network(bits + 16)}"] if zeros else ends)


_IPV4_NETWORK = _ipv4_network()
_IPV6_NETWORK = _either([_ipv6_network(), "::/0", f"{_IPV6}/128"])

# No label has `--`, which could be bad Punycode, and the last begins with a letter, or it would be read as an address.
_LABEL = "(?:[a-zA-Z0-9]{1,63}|[a-zA-Z0-9](?:-?[a-zA-Z0-9]){1,31})"
_HOST = rf"(?:{_LABEL}\.)*[a-zA-Z](?:-?[a-zA-Z0-9]){{0,31}}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_RESERVED = ["arpa", "invalid", "local", "localhost", "onion", "test"]  # pydantic takes no address there
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+{_word_other_than(_RESERVED, 2)}"
_NAME = r"[0-9[\p{L}&&\p{Age=14.0}]]+"  # the letters that Python 3.11 knows
_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_PATH = f"(?:/(?:{_CHARACTER}|[:/])*)?"
_QUERY = rf"(?:\?(?:{_CHARACTER}|[:/?])*)?(?:#(?:{_CHARACTER}|[:/?])*)?"
_PORT = "(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_URI_LABEL = "[a-wyzA-WYZ][a-zA-Z0-9_-]{0,61}[a-zA-Z0-9]"  # it cannot begin with `xn--`, so it may have `--` and `_`
_SERVER = rf"(?:(?:(?:{_LABEL}|{_URI_LABEL})\.)*(?:{_HOST}|{_URI_LABEL})|{_IPV4}|\[{_IPV6}\])(?::{_PORT})?"
_LOGIN = "(?:[a-zA-Z0-9._~-]+(?::[a-zA-Z0-9._~-]+)?@)?"
_URI = _either(
    [
        f"(?:[a-eg-z]|f[a-hj-z])[a-z0-9+.-]*://{_LOGIN}{_SERVER}{_PATH}",  # not `file`, which has no port
        f"file://(?:{_HOST})?/(?:{_CHARACTER}|[:/])*",
        f"[a-egi-vx-z][a-z0-9+.-]*:(?:{_CHARACTER}|:)(?:{_CHARACTER}|[:/])*",  # not ftp, http or ws: they need a host
    ]
)
_RELATIVE = f"(?:{_CHARACTER}+{_PATH}|/(?:{_CHARACTER}+{_PATH})?)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(more: str) -> str:
    """The bits that the last character has to spare are zero."""
    digit = f"[A-Za-z0-9{more}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


WEB_URL = f"https?://{_LOGIN}{_SERVER}{_PATH}{_QUERY}"
ANY_TEXT = ("password", "path", "binary", "string", "text", "textarea", "markdown", "html", "unknown")
LONGEST = {"email": 254, "idn-email": 254, "name-email": 254, "hostname": 253, "idn-hostname": 253}
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    **dict.fromkeys(["uuid", "guid"], _uuid(_HEX, _HEX)),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    "name-email": f"(?:{_NAME}(?:[ '-]{_NAME})* <{_EMAIL}>|{_EMAIL})",
    **dict.fromkeys(["hostname", "idn-hostname"], _HOST),
    **dict.fromkeys(["uri", "iri", "url"], _URI + _QUERY),
    **dict.fromkeys(["uri-reference", "iri-reference"], _either([_URI, _RELATIVE]) + _QUERY),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": _either([_IPV4, _IPV6]),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _either([_IPV4_INTERFACE, _IPV6_INTERFACE]),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _either([_IPV4_NETWORK, _IPV6_NETWORK]),
    **dict.fromkeys(["base64", "byte"], _base64("+/")),
    "base64url": _base64("_-"),
    "fraction": "-?(?:0|[1-9][0-9]*)(?:/[1-9][0-9]*)?",
    "decimal": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?",
    "int64": "(?:0|-?[1-9][0-9]{0,17}|-?[1-8][0-9]{18})",
    "uint64": "(?:0|[1-9][0-9]{0,18})",
}
