"""Running the cells, and the tables of their results."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

from benchmarks import processes, wrk
from benchmarks.layers import Layer
from benchmarks.serving.contenders import PEERS, US, Cell, request_for
from benchmarks.serving.tuning import UNTUNED, read_settings
from benchmarks.timing import table

Results = dict[Cell, dict[str, wrk.Rate]]

NAMES = (US, *PEERS)
SECONDS, REPEATS = 1, 3
PEER_GROUPS = {  # in each cell, gatedffn is compared with the best of each group
    "eager torch": {"mosec-eager"},
    "torch at its best": {"triton-torch", "mosec-torch", "mosec-eager"},
    "the best peer": set(PEERS),
}


def compare(names: Sequence[str], cells: Sequence[Cell], seconds: int, repeats: int) -> Results:
    """A name that is none of NAMES is the folder of another checkout of gatedffn."""
    results = {}
    for size, its_cells in groupby(cells, lambda cell: cell.layer):
        layer = Layer.seeded(size)
        with tempfile.TemporaryDirectory() as folder:
            path = layer.save(folder)
            results |= {cell: _run_cell(names, cell, layer, path, seconds, repeats) for cell in its_cells}
    return results


def report(results: Results) -> str:
    names = list(next(iter(results.values())))
    header = ["layer, rows, body, clients", *(label(name) for name in names)]
    sections = [
        "Requests/s, with p99 in ms in brackets, for float32 requests on SwiGLU layers stored in bfloat16.",
        table(header, ([cell, *map(wrk.Rate.summary, rates.values())] for cell, rates in results.items())),
    ]
    ratios = {
        f"÷ {title}": [
            rates[US].per_second / max(rates[name].per_second for name in group if name in rates)
            for rates in results.values()
        ]
        for title, group in (PEER_GROUPS | {"the other checkout": set(names) - set(NAMES)}).items()
        if US in names and not group.isdisjoint(names)
    }
    if ratios:
        columns = [[f"{r:.2f}×" for r in (*each, geometric_mean(each), min(each))] for each in ratios.values()]
        lines = zip([*results, "**geometric mean**", "**worst cell**"], *columns, strict=True)
        sections += ["Our requests/s over theirs:", table([header[0], *ratios], lines)]
    return "\n\n".join(sections)


def label(name: str) -> str:
    return PEERS[name].label if name in PEERS else name if name == US else "the other checkout"


def _run_cell(
    names: Sequence[str], cell: Cell, layer: Layer, path: Path, seconds: int, repeats: int
) -> dict[str, wrk.Rate]:
    x, entries = layer.rows(cell.rows), {}
    with ExitStack() as running:
        for name in names:
            if name not in PEERS:
                sources = {} if name == US else {"PYTHONPATH": f"{name}/service:{name}/kernels"}
                kind, start = US, processes.launch_gatedffn(path, env=sources)
            else:
                setting = UNTUNED if name == "fastapi" else read_settings()[name, cell]
                kind, start = PEERS[name].server, PEERS[name].launch(path, setting)
            entries[name] = running.enter_context(start), request_for(kind, cell.body, x)
        for name, (server, request) in entries.items():
            server.wait_until_ready()
            wrk.check(name, server, request, layer.exact(x)[0])
            server.wait_until_idle()
        return wrk.compete(str(cell), entries, cell.clients, cell.run_seconds(seconds), repeats)
