"""A comparison's results as Markdown tables and as the README's chart: python -m benchmarks.results results.json"""

import json
import statistics
import sys
from pathlib import Path

_COLOURS = {
    "native": "#1f5fa8",
    "fx": "#6aa5e0",
    "onnx": "#3d9a7a",
    "torch.compile": "#d9730d",
    "onnxruntime-training": "#9a9a9a",
}


def ratios(found, name):
    """Each round's speed over eager's in the same round."""
    return [eager / own for eager, own in zip(found["eager"]["rounds"], found[name]["rounds"], strict=True)]


def speed(found, name):
    if name == "eager":
        return f"1 ({statistics.median(found[name]['rounds']) * 1e3:.4g} ms)"
    low, middle, high = statistics.quantiles(ratios(found, name), n=4)
    return f"{middle:.2f} ± {(high - low) / 2:.2f}"


def memory(found, name):
    own = found[name]
    return f"{own['peak']:.0f} (+{own['peak'] - own['resting']:.0f})" if "peak" in own else ""


def build(found, name):
    seconds = found[name].get("first_call" if "compile" in name else "build")
    return f"{seconds:.1f}" if seconds else ""


def table(results, title, cell):
    yield f"\n{title}\n\n| | {' | '.join(results)} |\n|---|{'---|' * len(results)}"
    for name in dict.fromkeys(name for found in results.values() for name in found):
        cells = [cell(found, name) if "rounds" in found.get(name, {}) else "-" for found in results.values()]
        if any(each not in ("", "-") for each in cells):
            yield f"| {name} | {' | '.join(cells)} |"


def chart(results):
    """Each workload has its own scale, with eager as a line. torch.compile is the faster of its two forms."""
    parts, width = [], 760 / len(results)
    for column, (workload, found) in enumerate(results.items()):
        speeds = {name: statistics.median(ratios(found, name)) for name in found if "rounds" in found[name]}
        speeds["torch.compile"] = max((value for name, value in speeds.items() if "compile" in name), default=0)
        shown = {name: speeds.get(name) for name in _COLOURS}
        scale, left, step = 150 / max(1.5, *filter(None, shown.values())), column * width + 6, (width - 14) / len(shown)
        for number, (name, value) in enumerate(shown.items()):
            x, height = round(left + number * step), round((value or 0) * scale)
            label = "-" if not value else f"{value:.1f}" if value < 9.95 else f"{value:.0f}"
            parts.append(f'<rect x="{x}" y="{200 - height}" width="17" height="{height}" fill="{_COLOURS[name]}"/>')
            parts.append(f'<text x="{x + 8}" y="{196 - height}" font-size="9.5" text-anchor="middle">{label}</text>')
        line = f"M{left - 2:.0f} {200 - scale:.0f}h{width - 12:.0f}"
        parts.append(f'<path d="{line}" stroke="#222" stroke-dasharray="2 2" opacity=".5"/>')
        parts.append(f'<text x="{left + width / 2 - 8:.0f}" y="216" text-anchor="middle">{workload}</text>')
    x = 6
    for name, colour in _COLOURS.items():
        label = f"trainexport {name}" if name in ("native", "fx", "onnx") else name
        parts.append(
            f'<rect x="{x}" y="228" width="10" height="10" fill="{colour}"/><text x="{x + 14}" y="237">{label}</text>'
        )
        x += 34 + 6 * len(label)
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 246" font-family="sans-serif" font-size="12">'
    title = (
        '<text x="6" y="18" font-size="14">Training steps per second, as a multiple of eager PyTorch (dashed)</text>'
    )
    return "\n".join([head, '<rect width="760" height="246" fill="#fff"/>', title, *parts, "</svg>\n"])


def show(path):
    results = json.loads(path.read_text())
    for title, cell in {
        "Speed over eager: the median of the rounds, and half of their interquartile range": speed,
        "Peak memory in MB, and how far that is above the resting state": memory,
        "Seconds from process start to the first finished step": lambda found, name: f"{found[name]['first_step']:.2f}",
        "Seconds to build, or for torch.compile its cold first step": build,
    }.items():
        print(*table(results, title, cell), sep="\n")
    print()
    for workload, found in results.items():
        print(
            *(f"{name} on {workload}: {own['failed']}\n" for name, own in found.items() if "failed" in own),
            sep="",
            end="",
        )
    path.with_name("speed.svg").write_text(chart(results))


if __name__ == "__main__":
    show(Path(sys.argv[1]))
