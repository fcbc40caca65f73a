"""The serving results as SVG: a panel of bars for each cell. Its colours read on light and on dark pages."""

from collections.abc import Iterator
from html import escape
from itertools import groupby

from benchmarks.serving.comparison import Results, label
from benchmarks.serving.contenders import US, Cell
from benchmarks.wrk import Rate

INK, OURS, THEIRS = "#78808c", "#2b7de0", "#8b949e"
BOLD = 'font-weight="600"'
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH = 180, 176, 108  # px, as is all else
TOP, LINE, GAP = 74, 21, 22


def draw(results: Results) -> str:
    names = list(next(iter(results.values())))
    bands = {key: list(cells) for key, cells in groupby(results, lambda cell: (cell.layer, cell.rows))}
    band_height = LINE * (len(names) + 1) + GAP
    width = LABEL_WIDTH + PANEL_WIDTH * max(map(len, bands.values()))
    height = TOP + band_height * len(bands) - GAP
    title = "Requests per second for a SwiGLU layer on a CPU"
    parts = [
        f"<title>{title}</title>",
        _text(0, 18, title, f'font-size="17" {BOLD}'),
        _text(0, 39, "Longer is better. Each panel has its own scale."),
    ]
    for index, ((layer, rows), cells) in enumerate(bands.items()):
        y = TOP + index * band_height
        labels = [
            (f"{layer.replace('x', '×')}, {_count(rows, 'row')}", BOLD),
            *((label(name), _emphasis(name)) for name in names),
        ]
        for line, (words, emphasis) in enumerate(labels):
            parts.append(_text(LABEL_WIDTH - 12, y + line * LINE, words, f'text-anchor="end" {emphasis}'))
        for column, cell in enumerate(cells):
            parts += _panel(LABEL_WIDTH + column * PANEL_WIDTH, y, cell, results[cell])
    frame = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}" role="img"'
    style = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style}>', *parts, "</svg>\n"])


def _panel(x: int, y: int, cell: Cell, rates: dict[str, Rate]) -> Iterator[str]:
    yield _text(x, y, f"{cell.body}, {_count(cell.clients, 'client')}", BOLD)
    most = max(rate.per_second for rate in rates.values())
    for line, (name, rate) in enumerate(rates.items(), 1):
        length, baseline = BAR_WIDTH * rate.per_second / most, y + line * LINE
        paint = f'fill="{OURS}"' if name == US else f'fill="{THEIRS}" fill-opacity="0.6"'
        yield f'<rect x="{x}" y="{baseline - 12}" width="{length:.1f}" height="15" rx="2" {paint}/>'
        yield _text(x + length + 5, baseline, f"{rate.per_second:,.0f}", f'font-size="12" {_emphasis(name)}')


def _text(x: float, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'


def _emphasis(name: str) -> str:
    return f'fill="{OURS}" {BOLD}' if name == US else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
