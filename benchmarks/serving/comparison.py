"""Running the cells, and the tables of their results."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import geometric_mean

from benchmarks import processes, wrk
from benchmarks.layers import Layer
from benchmarks.serving.contenders import CELLS, PEERS, US, Cell, request_for
from benchmarks.serving.tuning import UNTUNED, read_settings
from benchmarks.timing import table

Results = dict[Cell, dict[str, wrk.Rate]]

NAMES = (US, *PEERS)
LAYER = "576x1536"
SECONDS, REPEATS = 1, 3
RIVALS = {  # in each cell we are set against the best of a group
    "eager torch": {"mosec-eager"},
    "torch at its best": {"triton-torch", "mosec-torch", "mosec-eager"},
    "the best peer": set(PEERS),
}


def compare(
    names: Sequence[str] = NAMES,
    cells: Sequence[Cell] = CELLS,
    size: str = LAYER,
    seconds: int = SECONDS,
    repeats: int = REPEATS,
) -> Results:
    layer, settings, results = Layer.seeded(size), read_settings(), {}
    kinds = {name: PEERS[name].server if name in PEERS else US for name in names}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as whole_run:
        path = layer.save(folder)
        servers = {US: whole_run.enter_context(processes.gatedffn(path))} if US in names else {}
        for cell in cells:
            with ExitStack() as this_cell:
                for name in filter(PEERS.__contains__, names):
                    setting = UNTUNED if name == "fastapi" else settings[name, cell]
                    servers[name] = this_cell.enter_context(PEERS[name].launch(path, setting))
                x = layer.rows(cell.rows)
                entries = {name: (servers[name], request_for(kinds[name], cell.body, x)) for name in names}
                for name, (server, request) in entries.items():
                    server.wait_until_ready()
                    wrk.check(name, server, request, layer.exact(x)[0])
                    server.wait_until_idle()
                results[cell] = wrk.compete(str(cell), entries, cell.clients, cell.stretch(seconds), repeats)
    return results


def report(results: Results, size: str = LAYER) -> str:
    names = list(next(iter(results.values())))
    header = ["rows, body, clients", *(label(name) for name in names)]
    sections = [
        f"Requests/s, with p99 in ms in brackets, for float32 requests on a {size.replace('x', '×')} SwiGLU layer "
        "stored in bfloat16.",
        table(header, ([cell, *map(wrk.Rate.summary, rates.values())] for cell, rates in results.items())),
    ]
    ratios = {
        f"÷ {title}": [
            rates[US].per_second / max(rates[name].per_second for name in group if name in rates)
            for rates in results.values()
        ]
        for title, group in RIVALS.items()
        if US in names and not group.isdisjoint(names)
    }
    if ratios:
        columns = [[f"{r:.2f}×" for r in (*each, geometric_mean(each), min(each))] for each in ratios.values()]
        lines = zip([*results, "**geometric mean**", "**worst cell**"], *columns, strict=True)
        sections += ["Our requests/s over theirs:", table([header[0], *ratios], lines)]
    return "\n\n".join(sections)


def label(name: str) -> str:
    return PEERS[name].label if name in PEERS else name
