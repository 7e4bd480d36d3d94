"""Tables and a chart from the files that `python -m benchmarks --json` writes."""

import argparse
import json
import statistics
from pathlib import Path
from xml.sax.saxutils import escape

PAIR_HEAD = ("restride", "beside", "its time", "over ours")
_ROW, _PANEL, _LABELS, _TOP = 15, 250, 150, 62
_LONGEST = 1.25
_OURS, _THEIRS = "#2a6fdb", "#e08a1e"


def ratios(seconds):
    """Fractions of copy speed; with no copy, of restride's."""
    return {
        name: seconds.get("copy", seconds["restride"]) / time
        for name, time in seconds.items()
        if name != "copy"
    }


def with_best_peer(row):
    peers = [value for name, value in row.items() if name != "restride"]
    return row | ({"best peer": max(peers)} if len(peers) > 1 else {})


def summaries(rows):
    columns = {name: [row[name] for row in rows if name in row] for row in rows for name in row}
    return {
        label: {name: summary(values) for name, values in columns.items()}
        for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min))
    }


def is_paired(group):
    """Whether each row has restride and at most one other, and its figure is the other's time over ours."""
    return group in ("streams", "tiny patterns") or group.endswith(" beside")


def pair_cells(seconds):
    """Our time, and if there is another: its name, its time and the ratio."""
    cells = [f"{seconds['restride'] * 1e6:,.1f} us", "", "", ""]
    for name in seconds.keys() - {"restride"}:
        ratio = seconds[name] / seconds["restride"]
        cells[1:] = name, f"{seconds[name] * 1e6:,.1f} us", f"{ratio:.{3 if ratio > 0.01 else 4}f}"
    return cells


def pair_summaries(rows):
    """Only beside another checkout: the rows of streams have unlike others, so a mean would say nothing."""
    values = [{"other": each["other"] / each["restride"]} for each in rows.values() if "other" in each]
    return {label: ["", "", "", f"{row['other']:.3f}"] for label, row in summaries(values).items() if row}


def _markdown(head, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *lines))


def pair_table(rows):
    lines = [[case, *pair_cells(seconds)] for case, seconds in rows.items()]
    lines += [[f"**{label}**", *cells] for label, cells in pair_summaries(rows).items()]
    return _markdown(["", *PAIR_HEAD], lines)


def table(rows):
    rows = {case: with_best_peer(ratios(seconds)) for case, seconds in rows.items()}
    rows |= {f"**{label}**": row for label, row in summaries(list(rows.values())).items()}
    names = sorted(rows["**worst**"], key=lambda name: name == "best peer")
    lines = [
        [case, *(f"{row[name]:.2f}" if name in row else "" for name in names)] for case, row in rows.items()
    ]
    return _markdown(["", *names], lines)


def chart(runs):
    """A panel for each run: restride as a bar, and the best peer as a mark."""
    cases = list(runs[0]["seconds"]["large"])
    width, height = _LABELS + (_PANEL + 20) * len(runs), _TOP + _ROW * len(cases) + 24
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def text(x, y, words, more=""):
        parts.append(f'<text x="{x}" y="{y}" {more}>{escape(words)}</text>')

    text(8, 16, "Speed as a fraction of a copy's:", 'font-weight="bold"')
    text(210, 16, "■ restride", f'fill="{_OURS}"')
    text(290, 16, "● the fastest peer", f'fill="{_THEIRS}"')
    for index, case in enumerate(cases):
        text(_LABELS - 8, _TOP + _ROW * index + 9, case, 'text-anchor="end"')
    for panel, run in enumerate(runs):
        left, scale = _LABELS + (_PANEL + 20) * panel, _PANEL / _LONGEST
        text(left, _TOP - 12, ";".join(run["hardware"].split(",")[0].split(";")[:2]), 'font-weight="bold"')
        for index, case in enumerate(cases):
            row, y = ratios(run["seconds"]["large"][case]), _TOP + _ROW * index
            ours = min(row.pop("restride"), _LONGEST) * scale
            parts.append(f'<rect x="{left}" y="{y}" width="{ours:.1f}" height="10" fill="{_OURS}"/>')
            if row:
                theirs = left + min(max(row.values()), _LONGEST) * scale
                parts.append(
                    f'<circle cx="{theirs:.1f}" cy="{y + 5}" r="4" fill="{_THEIRS}" stroke="white"/>'
                )
        for tick in (0, 0.5, 1):
            x = left + tick * scale
            parts.append(f'<path d="M{x} {_TOP - 4}V{height - 22}" stroke="#333" stroke-opacity="0.4"/>')
            text(x, height - 8, f"{tick:g}", 'text-anchor="middle"')
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--chart", type=Path, help="write an SVG of the group large, which each file must have"
    )
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.files]
    for run in runs:
        for group, rows in run["seconds"].items():
            print(f"{group}, {run['hardware']}\n\n{(pair_table if is_paired(group) else table)(rows)}\n")
    if arguments.chart:
        arguments.chart.write_text(chart(runs))


if __name__ == "__main__":
    main()
