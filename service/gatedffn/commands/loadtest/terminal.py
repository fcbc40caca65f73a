"""What a load test prints: its progress on a terminal's standard error, and its results on standard output."""

import asyncio
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from gatedffn.commands.loadtest.plan import Load, Plan
from gatedffn.commands.loadtest.results import Results
from gatedffn.commands.loadtest.table import HEADINGS, figure
from gatedffn.commands.loadtest.tally import Tally
from gatedffn.errors import quote

WIDTHS = (13, 10, 9, 7, 7, 8, 6, 7, 6, 6, 10)
BAR_WIDTH = 16
REFRESH_SECONDS = 0.2
CLEAR_LINE = "\r\x1b[K"


def print_heading(plan: Plan, module: dict[str, Any]) -> None:
    print(f"{quote(module['name'], 200)}: {plan.rows} × {module['d_model']} {plan.dtype} a request, in {plan.encoding}")
    print_row(HEADINGS)


def print_row(cells: Sequence[str]) -> None:
    print(*map(str.rjust, cells, WIDTHS), flush=True)


def print_verdict(results: Results) -> None:
    for warning in results.warnings:
        print("WARNING:", warning)
    for fault in results.faults:
        print("FAILED:", fault)
    if results.passed:
        print(f"Passed: all {sum(stage.right for stage in results.stages):,} answers match the idle server's.")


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
