"""Each peer's best setting for each cell: the table in settings.csv, and the trials that write it."""

import csv
import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from benchmarks import wrk
from benchmarks.layers import Layer
from benchmarks.serving.contenders import PEERS, Cell, Peer, request_for
from benchmarks.serving.peers.setting import Setting

TABLE = Path(__file__).with_name("settings.csv")
CORES = len(os.sched_getaffinity(0))
UNTUNED = Setting("eager [out, in]", threads=CORES)


def read_settings() -> dict[tuple[str, Cell], Setting]:
    with TABLE.open(newline="") as file:
        _, *lines = csv.reader(file)
    return {
        (peer, Cell(layer, int(rows), body, int(clients))): Setting(runtime, *map(int, numbers))
        for peer, layer, rows, body, clients, runtime, *numbers in lines
    }


def tune(names: Sequence[str], cells: Sequence[Cell], seconds: int, repeats: int) -> None:
    """Prints each trial, and keeps the winners."""
    settings = read_settings()
    for size, name in product(dict.fromkeys(cell.layer for cell in cells), filter(PEERS.__contains__, names)):
        layer, its_cells = Layer.seeded(size), [cell for cell in cells if cell.layer == size]
        with tempfile.TemporaryDirectory() as folder:
            for cell, rates in _try_all(name, its_cells, layer, layer.save(folder), seconds, repeats).items():
                settings[name, cell] = max(rates, key=rates.__getitem__)
        _write_settings(settings)


def _try_all(
    name: str, cells: Sequence[Cell], layer: Layer, path: Path, seconds: int, repeats: int
) -> dict[Cell, dict[Setting, wrk.Rate]]:
    peer = PEERS[name]
    cells_of: dict[Setting, list[Cell]] = {}  # so that one start serves several trials
    for cell in cells:
        for setting in _candidates(peer, cell):
            cells_of.setdefault(setting, []).append(cell)
    rates: dict[Cell, dict[Setting, wrk.Rate]] = {}
    for setting, its_cells in cells_of.items():
        with peer.launch(path, setting) as server:
            server.wait_until_ready()
            for cell in its_cells:
                x = layer.rows(cell.rows)
                request = request_for(peer.server, cell.body, x)
                wrk.check(name, server, request, layer.exact(x)[0])
                server.wait_until_idle()  # its other workers may still be loading
                entry = {f"{name} {tuple(setting)}": (server, request)}
                (rate,) = wrk.compete(str(cell), entry, cell.clients, cell.run_seconds(seconds), repeats).values()
                rates.setdefault(cell, {})[setting] = rate
    return rates


def _candidates(peer: Peer, cell: Cell) -> Iterator[Setting]:
    if cell.clients == 1:  # nothing to batch, and no use for a second worker
        for runtime, threads in product(peer.for_a_row if cell.rows == 1 else peer.for_batches, (1, CORES)):
            yield Setting(runtime, threads=threads)
    elif cell.rows == 1:
        for runtime, (workers, threads) in product(peer.for_batches, ((1, 1), (1, CORES), (CORES, 1))):
            share = -(-cell.clients // workers)
            brief = (share, 0) if peer.server == "triton" else (max(share // 4, 2), 1)  # mosec waits at least 1 ms
            for batching in ((share, 1), (max(share // 2, 2), 1), brief):
                yield Setting(runtime, workers, threads, *batching)
    else:
        for runtime, layout, batching in product(peer.for_batches, ((1, CORES), (CORES, 1)), ((1, 0), (4, 1))):
            yield Setting(runtime, *layout, *batching)


def _write_settings(settings: dict[tuple[str, Cell], Setting]) -> None:
    with TABLE.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["peer", *Cell._fields, *Setting._fields])
        writer.writerows([name, *cell, *setting] for (name, cell), setting in sorted(settings.items()))
