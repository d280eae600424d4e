"""SVG plots."""

import math
from html import escape

from model import PEERS, Table, format_ratio, format_size, format_time, speed_up

# Ours are blues and greens, and the peers' warm, from a palette that colour-blind readers can use.
COLOURS = {
    "UDP": "#0072b2",
    "RoCE": "#56b4e9",
    "UDP, bf16 wire": "#009e73",
    "Python": "#56b4e9",
    "PyTorch": "#009e73",
    "Open MPI": "#e69f00",
    "Gloo": "#d55e00",
    "Gloo, bf16": "#cc79a7",
}
WIDTH, TOP = 760, 84


def _text(x: float, y: float, text: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{colour}"/>'


def _document(title: str, subtitle: str, table: Table, height: float, body: list[str]) -> str:
    head = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}" '
            f'width="{WIDTH}" font-family="sans-serif" font-size="12" fill="#222">'
        ),
        f"<title>{escape(title)}</title>",
        _box(0, 0, WIDTH, height, "#fff"),
        _text(16, 26, title, style='font-size="16" font-weight="bold"'),
        _text(16, 45, subtitle, style='fill="#666"'),
    ]
    x = 16.0
    for name in next(iter(table.values())):
        label = name if name.startswith(PEERS) else f"aggswitch {name}"
        head += [_box(x, 57, 10, 10, COLOURS[name]), _text(x + 14, 66, label)]
        x += 30 + 6.4 * len(label)
    return "\n".join([*head, *body, "</svg>\n"])


def bars(title: str, table: Table) -> str:
    """Each contender's speed beside the best peer's, case by case."""
    left, bar = 290, 14
    ratios = [speed_up(row, name) or 0 for row in table.values() for name in row]
    scale = (WIDTH - left - 110) / max(1, *ratios)
    body, y = [], TOP
    for (setup, case), row in table.items():
        middle = y + len(row) * bar / 2
        body.append(_text(left - 8, middle - 2, str(case), "end"))
        body.append(_text(left - 8, middle + 11, str(setup), "end", 'fill="#666" font-size="11"'))
        body.append(_box(left + scale, y - 2, 1, len(row) * bar + 2, "#bbb"))
        for name, result in row.items():
            ratio = speed_up(row, name) or 0
            label = format_time(result.time) if result.time else "failed"
            label = f"{format_ratio(ratio)}, {label}" if ratio else label
            body.append(_box(left, y, ratio * scale, bar - 2, COLOURS[name]))
            body.append(_text(left + ratio * scale + 5, y + 10, label, style='font-size="11"'))
            y += bar
        y += bar
    return _document(title, "Speed beside the best peer; longer is faster", table, y, body)


def curves(title: str, table: Table) -> str:
    """Time against size, both logarithmic, for a table of one setup and one collective."""
    left, right, bottom = 70, WIDTH - 40, 400
    times = [result.time for row in table.values() for result in row.values() if result.time]
    sizes = [case.size for _, case in table]
    low = math.floor(math.log10(min(times, default=1)))
    high = math.floor(math.log10(max(times, default=1))) + 1

    def x_of(size: int) -> float:
        span = math.log(max(sizes) / min(sizes)) or 1
        return left + (right - left) * math.log(size / min(sizes)) / span

    def y_of(time: float) -> float:
        return bottom - (bottom - TOP) * (math.log10(time) - low) / (high - low)

    body = [_text(x_of(size), bottom + 18, format_size(size), "middle") for size in sizes]
    for time in (10.0**power for power in range(low, high + 1)):
        body.append(_box(left, y_of(time), right - left, 1, "#ddd"))
        body.append(_text(left - 10, y_of(time) + 4, format_time(time), "end"))
    for name in next(iter(table.values())):
        results, colour = [row[name] for row in table.values()], COLOURS[name]
        points = [(x_of(r.case.size), y_of(r.time)) for r in results if r.time]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        body.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        body += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>' for x, y in points]
    subtitle = f"Median time of a call with {next(iter(table))[0]}; lower is faster"
    return _document(title, subtitle, table, bottom + 32, body)
