"""Tables and a chart from the files that `python -m benchmarks --json` writes."""

import argparse
import json
import re
import statistics
from pathlib import Path
from xml.sax.saxutils import escape

_HEAD = """# Benchmark results

`python -m benchmarks.report` wrote this file; [Performance](../docs/performance.md) explains the groups and the method.
Figures are fractions of a copy's speed. In a row that has no copy, restride is 1."""
PAIR_HEAD = ("restride", "beside", "its time", "over ours")
_ROW, _PANEL, _LABELS, _TOP = 15, 250, 150, 62
_LONGEST = 1.25
_CHARTED = ("large", "engines")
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
    return group in ("streams", "tiny patterns", "resizing") or group.endswith(" beside")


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
    times = {case: f"{seconds['restride'] * 1e6:,.1f} us" for case, seconds in rows.items()}
    rows = {case: with_best_peer(ratios(seconds)) for case, seconds in rows.items()}
    rows |= {f"**{label}**": row for label, row in summaries(list(rows.values())).items()}
    names = sorted(rows["**worst**"], key=lambda name: name == "best peer")
    lines = [
        [case, times.get(case, ""), *(f"{row[name]:.2f}" if name in row else "" for name in names)]
        for case, row in rows.items()
    ]
    return _markdown(["", "time", *names], lines)


def _machine(run):
    kind, (name, *features) = run["device"].partition(":")[0], re.split(r"[;,] | \(", run["hardware"])
    return f"{name}, {features[0] if kind == 'cpu' else kind}"


def document(runs):
    """Runs on one machine share a section, in which a later table replaces an earlier one of its group."""
    machines = {}
    for run in runs:
        machines.setdefault(_machine(run), {}).update(run["seconds"])
    parts = [_HEAD]
    for machine, groups in machines.items():
        parts.append(f"## {machine}")
        for group, rows in groups.items():
            parts += f"### {group}", (pair_table if is_paired(group) else table)(rows)
    return "\n\n".join(parts)


def chart(runs):
    """A panel for each run: restride as a bar, and the best peer as a mark."""
    panels = [
        (run, {name: row for group in _CHARTED for name, row in run["seconds"][group].items()})
        for run in runs
    ]
    cases = list(panels[0][1])
    width, height = _LABELS + (_PANEL + 20) * len(runs), _TOP + _ROW * len(cases) + 24
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def text(x, y, words, more=""):
        parts.append(f'<text x="{x}" y="{y}" {more}>{escape(words)}</text>')

    text(8, 16, "Speed as a fraction of a copy's:", 'font-weight="bold"')
    text(210, 16, "■ restride", f'fill="{_OURS}"')
    text(290, 16, "● the fastest peer", f'fill="{_THEIRS}"')
    for index, case in enumerate(cases):
        text(_LABELS - 8, _TOP + _ROW * index + 9, case, 'text-anchor="end"')
    for panel, (run, rows) in enumerate(panels):
        left, scale = _LABELS + (_PANEL + 20) * panel, _PANEL / _LONGEST
        text(left, _TOP - 12, _machine(run), 'font-weight="bold"')
        for index, case in enumerate(cases):
            row, y = ratios(rows[case]), _TOP + _ROW * index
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
    parser.add_argument("--chart", type=Path, help="write an SVG of the files that have large and engines")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.files]
    print(document(runs))
    if arguments.chart:
        arguments.chart.write_text(chart([run for run in runs if run["seconds"].keys() >= {*_CHARTED}]))


if __name__ == "__main__":
    main()
