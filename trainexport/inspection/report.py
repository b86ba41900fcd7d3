"""The summary as one offline HTML page. It holds no script, and all text from the model is escaped."""

import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from trainexport.artifact import atomic
from trainexport.errors import InputError
from trainexport.inspection import charts
from trainexport.inspection.summary import Summary
from trainexport.inspection.tables import Table, scaled, tables
from trainexport.ir.printing import plain

_CURVE_POINTS, _BARS, _OPEN_ROWS = 1000, 15, 30
_CURVES = {"loss": "training", "validation_loss": "validation"}  # from the key in the log to the label
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
h1, td, th { overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
table { border-collapse: collapse; width: 100% }
td, th { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #8883; text-align: left; vertical-align: top }
th { font-weight: 400; opacity: .7 } th[scope=row] { width: 9rem }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
svg { width: 100%; font-size: 12px } svg text { fill: currentColor } .grid { stroke: #8884 }
"""


def _points(line: str) -> dict[str, tuple[float, float]]:
    """The step and the value for each loss in one line of a log."""
    record = json.loads(line) if line.strip() else {}
    return {key: (float(record["step"]), float(record[key])) for key in _CURVES if record.get(key) is not None}


def _read_log(path: Path) -> dict[str, charts.Points]:
    found: dict[str, list[tuple[float, float]]] = {key: [] for key in _CURVES}
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                try:
                    points = _points(line)
                except (ValueError, AttributeError, LookupError, TypeError, OverflowError, RecursionError) as error:
                    if not line.endswith("\n"):  # a killed run may leave its last line cut off
                        break
                    raise InputError(f"{path}, line {number} is not a record of `trainexport train --log`.") from error
                for key, point in points.items():
                    if all(abs(each) < 1e100 for each in point):
                        found[key].append(point)
    except OSError as error:
        raise InputError(f"Cannot read the log {path}: {error.strerror}.") from error
    if not found["loss"]:
        raise InputError(f"{path} has no losses. Expected the file that `trainexport train --log` wrote.")
    return {_CURVES[key]: _averaged(points) for key, points in found.items() if points}


def _averaged(points: list[tuple[float, float]]) -> charts.Points:
    stride = math.ceil(len(points) / _CURVE_POINTS)
    runs = (points[start : start + stride] for start in range(0, len(points), stride))
    return [(run[-1][0], sum(y for _, y in run) / len(run)) for run in runs]


def _html(table: Table) -> str:
    def cell(tag: str, number: int, text: str) -> str:
        if not table.columns and not number:
            return f'<th scope="row">{escape(text)}</th>'
        numeric = bool(table.columns) and number >= len(table.columns) - table.numeric
        return f"<{tag}{' class=number' if numeric else ''}>{escape(text)}</{tag}>"

    def row(tag: str, texts: tuple[str, ...]) -> str:
        return f"<tr>{''.join(cell(tag, number, text) for number, text in enumerate(texts))}</tr>"

    header = [row("th", table.columns)] if table.columns else []
    html = "<table>" + "\n".join(header + [row("td", texts) for texts in table.rows]) + "</table>"
    if len(table.rows) <= _OPEN_ROWS:
        return html
    return f"<details><summary>{len(table.rows)} rows</summary>{html}</details>"


def _memory_chart(summary: Summary) -> str:
    phases: dict[str, list[tuple[float, float]]] = {}
    order = ["forward", "backward", "update"]
    current = 0
    for position, (phase, level) in enumerate(summary.memory.timeline):
        current = max(current, order.index(phase))
        phases.setdefault(order[current], []).extend((position + end, float(min(level, 10**100))) for end in (0, 1))
    title = "Memory above the resting state"
    return charts.lines(title, phases, "the course of one step", lambda size: scaled(int(size), "B"), filled=True)


def _sections(summary: Summary, log: Path | None) -> Iterator[str]:
    for table in tables(summary):
        yield f"<h2>{escape(table.title)}</h2>"
        if table.title == "By layer":
            ranked = sorted(summary.layers.items(), key=lambda item: -item[1].flops)[:_BARS]
            flops = {name or "(no layer)": cost.flops for name, cost in ranked}
            yield charts.bars("Cost of each layer", flops, lambda count: scaled(count, "FLOP"))
        yield _html(table)
        if table.title.startswith("Estimated memory") and summary.memory.timeline:
            yield f"<p>Above the resting state:</p>{_memory_chart(summary)}"
        if table.title == "Artifact" and log:
            yield "<h2>Loss</h2>" + charts.lines("Loss curve", _read_log(log), "step", lambda loss: f"{loss:g}")


def write(path: Path, name: str, summary: Summary, log: Path | None) -> None:
    """Write the page of the artifact called ``name``. With the ``log`` of a run, it has the loss curve too."""
    if path.suffix.lower() not in (".html", ".htm") and path.exists():
        raise InputError(
            f"{path} exists and is not an HTML page, so it is left alone. Choose a name that ends in .html."
        )
    title = escape(plain(name))
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title} - trainexport</title><style>{_STYLE}</style><h1>{title}</h1>"
    )
    page = "\n".join([head, *_sections(summary, log), "</html>\n"])
    try:
        with atomic.replacing_file(path) as file:
            file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
