"""Draws compare.py's times as bars, in SVG."""

from xml.sax.saxutils import escape

_COLOURS = ["#0969da", "#bc4c00", "#8250df", "#1a7f37"]
_LEFT, _BAR_ROOM, _BAR = 90, 480, 18


def bars(title: str, seconds: dict[str, dict[str, float]]) -> str:
    """`seconds` is by workload, and then by engine. The floor counts as an engine."""
    scale = _BAR_ROOM / max(time for times in seconds.values() for time in times.values())
    engines = [name for name in next(iter(seconds.values())) if name != "floor"]
    colours = dict(zip(engines, _COLOURS, strict=False)) | {"floor": "#afb8c1"}
    shapes, y = [f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>'], 40
    for workload, times in seconds.items():
        shapes.append(f'<text x="12" y="{y + _BAR * len(times) / 2 + 3}">{escape(workload)}</text>')
        for engine, time in times.items():
            width = time * scale
            shapes.append(
                f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="{_BAR - 3}" fill="{colours[engine]}"/>'
            )
            shapes.append(f'<text x="{_LEFT + width + 6:.0f}" y="{y + 12}">{engine} {time:.1f} s</text>')
            y += _BAR
        y += 12
    size = f'width="{_LEFT + _BAR_ROOM + 150}" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
