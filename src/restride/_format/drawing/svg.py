"""A picture as SVG."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from restride._base.errors import Error
from restride._format.drawing.picture import Cell, Picture, draw
from restride._format.storage import Storage

_FONT, _CHARACTER, _LINE, _MARGIN = 12, 7.3, 24, 12
_INK, _FAINT_INK = "#1b1f24", "#57606a"
_STYLES = {
    "padding": 'fill="#e6e8eb" stroke="#fff"',
    "gap": 'fill="#fff" stroke="#afb8c1" stroke-dasharray="2 3"',
}


def format_svg(storage: Storage, name: str) -> str | None:
    """What a notebook shows for a format. None, which makes it show the text, if small sizes do not suit it."""
    try:
        return to_svg(draw(storage, name, {}, width=width_for(storage)))
    except Error:
        return None


def width_for(storage: Storage) -> int:
    """In characters. A texture gets more, because its rows mean something."""
    return 300 if storage.is_texture else 146


def to_svg(picture: Picture) -> str:
    cell_width = round((picture.label_length + 2) * _CHARACTER)
    gutter = round((len(str(picture.rows[-1].offset if picture.rows else 0)) + 1) * _CHARACTER)
    parts = [
        _text(0, 0, picture.title, f'font-weight="bold" fill="{_INK}"'),
        _text(0, 0.8, picture.caption, f'fill="{_FAINT_INK}"'),
    ]
    for line, row in enumerate(picture.rows, start=2):
        parts.append(_text(gutter - 6, line, str(row.offset), f'text-anchor="end" fill="{_FAINT_INK}"'))
        for column, cell in enumerate(row.cells):
            parts += _cell(gutter + column * cell_width, line, cell_width, cell)

    line = 2 + len(picture.rows)
    if picture.footer:
        parts.append(_text(gutter, line, picture.footer, f'fill="{_FAINT_INK}"'))
        line += 1
    right = gutter
    for cell in picture.legend:
        entry_width = round((len(cell.label) + 2) * _CHARACTER)
        parts += _cell(right, line + 0.5, entry_width, cell)
        right += entry_width + 4

    grid = gutter + cell_width * max((len(row.cells) for row in picture.rows), default=0)
    words = round(max(len(picture.title), len(picture.caption)) * _CHARACTER)
    width, height = max(grid, words, right) + 2 * _MARGIN, round((line + 1.5) * _LINE) + 2 * _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" '
            f'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="{_FONT}">',
            f"<title>{escape(picture.title)}</title>",
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _cell(x: int, line: float, width: int, cell: Cell) -> Iterator[str]:
    style = _STYLES.get(cell.kind, f'fill="{cell.colour}" stroke="#fff"')
    yield f'<rect x="{_MARGIN + x}" y="{_top(line)}" width="{width}" height="{_LINE - 2}" rx="3" {style}/>'
    if cell.label:
        yield _text(x + width // 2, line, cell.label, f'text-anchor="middle" fill="{_INK}"')


def _text(x: int, line: float, text: str, style: str) -> str:
    return f'<text x="{_MARGIN + x}" y="{_top(line) + _FONT + 3}" {style}>{escape(text)}</text>'


def _top(line: float) -> int:
    return _MARGIN + round(line * _LINE)
