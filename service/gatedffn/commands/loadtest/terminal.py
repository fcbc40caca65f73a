"""What a load test prints: its progress on a terminal's standard error, and its results on standard output."""

import asyncio
import sys
from collections.abc import Sequence
from time import perf_counter

from gatedffn.client import Info
from gatedffn.commands.loadtest.plan import Load, Plan
from gatedffn.commands.loadtest.results import Results
from gatedffn.commands.loadtest.table import figure, headings
from gatedffn.commands.loadtest.tally import Tally
from gatedffn.errors import quote

WIDTHS = (13, 10, 9, 7, 7, 8, 6, 7, 6, 6, 10)
BAR_WIDTH = 16
REFRESH_SECONDS = 0.2
CLEAR_LINE = "\r\x1b[K"


def print_heading(plan: Plan, modules: Sequence[Info], top_k: int | None) -> None:
    first = modules[0]
    names = quote(first["name"], 200) + (f" and {len(modules) - 1} more in turn" if len(modules) > 1 else "")
    routes = f", each row to {top_k} experts" if top_k else ""
    print(f"{names}: {plan.rows} × {first['d_model']} {plan.dtype} a request{routes}, in {plan.encoding}")
    print_row(headings(plan.walk))


def print_row(cells: Sequence[str]) -> None:
    print(*map(str.rjust, cells, WIDTHS), flush=True)


def print_verdict(results: Results) -> None:
    for warning in results.warnings:
        print("WARNING:", warning)
    for fault in results.faults:
        print("FAILED:", fault)
    if results.passed:
        print(*results.verdict, sep=": ")
    if best := results.best:
        rate, p99 = figure(best.requests_per_second), figure(best.p99_ms)
        print(f"Highest sustained throughput: {rate} requests/s at {best.load}, with a p99 of {p99} ms.")


async def show_progress(load: Load, seconds: float, tally: Tally) -> None:
    """Until it is cancelled. It is one plain write, as time spent drawing would show in the latencies."""
    if not sys.stderr.isatty():
        return
    try:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            elapsed = perf_counter() - tally.began
            bar = ("━" * round(BAR_WIDTH * min(1, elapsed / seconds))).ljust(BAR_WIDTH, "·")
            counts = f"{tally.refused} refused, {tally.failures.total()} failed, {tally.wrong} wrong"
            line = f"{load!s:>{WIDTHS[0]}} {figure(tally.right / elapsed):>{WIDTHS[1]}}  {bar}  {counts}"
            print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
    finally:
        print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
