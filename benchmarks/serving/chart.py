"""The serving results as SVG: a panel of bars for each cell. Its colours read on light and on dark pages."""

from collections.abc import Iterator
from html import escape

from benchmarks.serving.comparison import Results, label
from benchmarks.serving.contenders import US, Cell
from benchmarks.wrk import Rate

INK, OURS, THEIRS = "#747c88", "#2b7de0", "#8b949e"
COLUMNS = 4
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH = 160, 180, 116  # px, as is all else
TOP, LINE, GAP = 62, 21, 22


def draw(results: Results, size: str) -> str:
    names = list(next(iter(results.values())))
    panel_height = LINE * (len(names) + 1) + GAP
    width = LABEL_WIDTH + PANEL_WIDTH * COLUMNS
    height = TOP + panel_height * -(-len(results) // COLUMNS) - GAP + 6
    title = f"Requests per second, {size.replace('x', '×')} SwiGLU layer on a CPU"
    parts = [
        f"<title>{title}</title>",
        _text(0, 18, title, 'font-size="17" font-weight="600"'),
        _text(0, 39, "Longer is better. Each panel has its own scale."),
    ]
    for index, (cell, rates) in enumerate(results.items()):
        row, column = divmod(index, COLUMNS)
        x, y = LABEL_WIDTH + column * PANEL_WIDTH, TOP + row * panel_height + 12
        parts += _panel(x, y, cell, rates)
        if column == 0:
            for line, name in enumerate(names, 1):
                parts.append(_text(x - 10, y + line * LINE, label(name), f'text-anchor="end" {_emphasis(name)}'))
    frame = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}" role="img"'
    style = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style}>', *parts, "</svg>\n"])


def _panel(x: int, y: int, cell: Cell, rates: dict[str, Rate]) -> Iterator[str]:
    heading = f"{_count(cell.rows, 'row')}, {cell.body}, {_count(cell.clients, 'client')}"
    yield _text(x, y, heading, 'font-size="12" font-weight="600"')
    most = max(rate.per_second for rate in rates.values())
    for line, (name, rate) in enumerate(rates.items(), 1):
        length, baseline = BAR_WIDTH * rate.per_second / most, y + line * LINE
        paint = f'fill="{OURS}"' if name == US else f'fill="{THEIRS}" fill-opacity="0.6"'
        yield f'<rect x="{x}" y="{baseline - 12}" width="{length:.1f}" height="15" rx="2" {paint}/>'
        yield _text(x + length + 5, baseline, f"{rate.per_second:,.0f}", f'font-size="12" {_emphasis(name)}')


def _text(x: float, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'


def _emphasis(name: str) -> str:
    return f'fill="{OURS}" font-weight="600"' if name == US else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
