"""Small SVG charts for the report page."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from trainexport.ir.printing import plain

Points = Sequence[tuple[float, float]]
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 760, 240, 70, 40, 14
_COLOURS = ("#2a6fbb", "#d9730d", "#3d8f5a")


def _text(x: float, y: float, text: str, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(plain(text))}</text>'


def _svg(label: str, height: int, parts: Sequence[str]) -> str:
    return f'<svg role="img" aria-label="{escape(label)}" viewBox="0 0 {_WIDTH} {height}">{"".join(parts)}</svg>'


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    rough = (high - low or abs(high) or 1) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = next(multiple * power for multiple in (1, 2, 5, 10) if multiple * power >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def lines(
    label: str, series: Mapping[str, Points], across: str, unit: Callable[[float], str], filled: bool = False
) -> str:
    """A curve, or a filled area, for each series. ``across`` names the x axis, and ``unit`` prints a y value."""
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    levels, left, right = _ticks(min(0, *ys), max(ys)), min(xs), max(max(xs), min(xs) + 1)

    def x_of(x: float) -> float:
        return _LEFT + (x - left) / (right - left) * (_WIDTH - _LEFT - _MARGIN)

    def y_of(y: float) -> float:
        return _HEIGHT - _BOTTOM - (y - levels[0]) / (levels[-1] - levels[0]) * (_HEIGHT - _BOTTOM - _MARGIN)

    parts = [f'<path class="grid" d="M{_LEFT} {y_of(y):.1f}H{_WIDTH - _MARGIN}"/>' for y in levels]
    parts += [_text(_LEFT - 8, y_of(y) + 4, unit(y)) for y in levels]
    marks = [] if filled else [x for x in _ticks(left, right) if left <= x <= right]
    parts += [_text(x_of(x), _HEIGHT - _BOTTOM + 16, f"{x:g}", "middle") for x in marks]
    parts.append(_text(_WIDTH - _MARGIN, _HEIGHT - 6, across))
    for number, (name, points) in enumerate(series.items()):
        colour, path = _COLOURS[number % 3], "L".join(f"{x_of(x):.1f} {y_of(y):.1f}" for x, y in [points[0], *points])
        if filled:
            parts.append(f'<path fill="{colour}" d="M{path}V{y_of(0):.1f}H{x_of(points[0][0]):.1f}Z"/>')
        else:
            parts.append(f'<path fill="none" stroke="{colour}" stroke-width="1.8" stroke-linecap="round" d="M{path}"/>')
        parts.append(f'<rect x="{_LEFT + 110 * number}" y="{_HEIGHT - 15}" width="10" height="10" fill="{colour}"/>')
        parts.append(_text(_LEFT + 110 * number + 15, _HEIGHT - 6, name, "start"))
    return _svg(label, _HEIGHT, parts)


def bars(label: str, values: Mapping[str, int], unit: Callable[[int], str]) -> str:
    """A horizontal bar for each value. ``unit`` prints one."""
    parts, most = [], max([1, *values.values()])
    for row, (name, value) in enumerate(values.items()):
        length, y = max(value, 0) * 4200 // most / 10, 22 * row
        parts.append(_text(250, y + 15, name if len(name) < 38 else f"...{name[-35:]}"))
        parts.append(f'<rect x="258" y="{y + 3}" width="{length}" height="15" fill="{_COLOURS[0]}"/>')
        parts.append(_text(264 + length, y + 15, unit(value), "start"))
    return _svg(label, 22 * len(values), parts)
