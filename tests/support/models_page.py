"""The tables of docs/models.md, made from the loader's own. To rewrite them: python tests/support/models_page.py"""

import re
from collections import defaultdict
from pathlib import Path

from gatedffn.loader.config import Config, Key
from gatedffn.loader.families import ALIASES, FAMILIES, MULTIMODAL, OPEN_WRAPPERS, REFUSED, WITHOUT_FFN

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def _setting(setting):
    return f"{setting.names[0]}: {setting.default}" if isinstance(setting, Key) else setting


def _tensors(block):
    layout = block.layouts[0]
    name = block.paths[0].replace("#", "N").removesuffix(".experts") + ".experts" * block.routed
    *inputs, down = (each.removesuffix(".weight") for each in layout.projections)
    notes = [note for note in ("stacked", "interleaved") if getattr(layout, note)] + ["[in, out]"] * layout.in_out
    return f"`{name}`: {', '.join(inputs)} → {down}" + (f" ({', '.join(notes)})" if notes else "")


def _activation(block):
    words = [_setting(block.activation)]
    if block.beta:
        words.append(f"β from {_setting(block.beta)}")
    if clamp := block.clamp:
        limit = clamp.limit.names[-1] if clamp.optional else _setting(clamp.limit)
        words.append(f"{clamp.of} clamped at {limit}" + (f", up + {clamp.up_offset:g}" if clamp.up_offset else ""))
    return ", ".join(words)


def _biases(block):
    if isinstance(block.bias, Key):
        return f"unless {block.bias.names[0]} is false" if block.bias.default else f"if {block.bias.names[0]}"
    return "yes" if block.bias else "no"


def _family(row):
    """Each cell has a line for each block, or one line if they all agree."""
    family = row(Config("", {})) if callable(row) else row
    cells = ([describe(block) for block in family] for describe in (_tensors, _activation, _biases))
    return tuple("<br>".join(lines if len(set(lines)) > 1 else lines[:1]) for lines in cells)


def _table(headings, cells_by_type):
    types = defaultdict(list)
    for model_type, cells in sorted(cells_by_type.items()):
        types[cells].append(f"`{model_type}`")
    rows = [("`model_type`", *headings), ("---",) * (1 + len(headings))]
    rows += [(", ".join(names), *cells) for cells, names in types.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def tables():
    families = {name: _family(FAMILIES[ALIASES.get(name, name)]) for name in [*FAMILIES, *ALIASES]}
    mixtures = {name: cells for name, cells in families.items() if ".experts`" in cells[0]}
    dense = {name: cells for name, cells in families.items() if name not in mixtures}
    headings = "modules: gate, up → down", "activation", "biases"
    wrappers = {
        name: (f"any; `{text}` by default" if name in OPEN_WRAPPERS else f"`{text}`",)
        for name, text in MULTIMODAL.items()
    }
    refused = REFUSED | dict.fromkeys(WITHOUT_FFN, "has no FFN")
    return [
        _table(headings, dense),
        _table(headings, mixtures),
        _table(["language model"], wrappers),
        _table(["cause"], {name: (cause,) for name, cause in refused.items()}),
    ]


def updated(page):
    """The page, with each table of model types made anew."""
    fresh = tables()
    page = re.sub(r"^\| `model_type` \|.*\n(?:\|.*\n)*", lambda _: fresh.pop(0), page, flags=re.MULTILINE)
    assert not fresh, "the page lacks a table"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
