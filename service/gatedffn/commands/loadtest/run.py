"""A load test from start to end: find the modules, learn their responses, run each stage, and write the results."""

import asyncio
import gc
import os
import re
import resource
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from gatedffn import __version__
from gatedffn.client import Client, Info
from gatedffn.client.http import Address
from gatedffn.client.nonblocking import Pool
from gatedffn.commands.loadtest import report, table, terminal
from gatedffn.commands.loadtest.loops import MOST_IN_FLIGHT, Driver
from gatedffn.commands.loadtest.plan import Load, Plan
from gatedffn.commands.loadtest.results import Results, Stage, find_faults, find_warnings, summarise
from gatedffn.commands.loadtest.samples import Sample, gather, top_k
from gatedffn.commands.loadtest.tally import Tally
from gatedffn.errors import GatedFFNError, SetupError

RETRIES = 3  # while preparing; requests under load are never repeated
OTHER_FILES = 64


def run(plan: Plan) -> Results:
    _check_writable(plan.json)
    _check_writable(plan.report)
    _allow_connections(max(int(load.level) if load.loop == "closed" else MOST_IN_FLIGHT for load in plan.loads))
    if re.search(r"[^/]/ffn/\w+$", plan.url):
        raise SetupError("give the server's own URL, without /ffn, and choose the module with --module")
    began = datetime.now(UTC).replace(microsecond=0)
    with Client(plan.url, timeout=plan.timeout, retries=RETRIES) as client:
        modules = _find_modules(client, plan)
        k = next(filter(None, (top_k(plan, module) for module in modules)), None)
        rounds = gather(client, plan, modules)
        terminal.print_heading(plan, modules, k)
        stages, faults = [], []
        try:
            for load in plan.loads:
                stages.append(_run_stage(plan, load, client.address, rounds))
        except KeyboardInterrupt:
            if not stages:
                raise
            faults.append(f"interrupted after {len(stages)} of {len(plan.loads)} stages")
    faults += find_faults(plan, stages)
    results = Results(
        url=client.address.url,
        began=began,
        version=__version__,
        module=modules[0],
        modules=len(modules),
        top_k=k,
        rows=plan.rows,
        encoding=plan.encoding,
        dtype=plan.dtype,
        distinct_requests=len(rounds) * len(modules),
        tolerance=max(sample.tolerance for sample in rounds[0]),
        stages=stages,
        warnings=list(find_warnings(stages)),
        faults=faults,
        passed=not faults,
    )
    terminal.print_verdict(results)
    if plan.json:
        plan.json.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    if plan.report:
        plan.report.write_text(report.render(results), encoding="utf-8")
    return results


def _find_modules(client: Client, plan: Plan) -> list[Info]:
    """The server lists a model's modules in the order of its layers."""
    if plan.module is not None and not plan.walk:
        return [client.module(plan.module)]
    if not (modules := client.modules()):
        raise SetupError("the server has no modules")
    if not plan.walk:
        return modules[:1]
    if not (chosen := [each for each in modules if fnmatchcase(each["name"], plan.module or "*")]):
        raise SetupError(f"--module matches no module; it must match a whole name, such as {modules[0]['name']}")
    return chosen


def _run_stage(plan: Plan, load: Load, address: Address, rounds: list[list[Sample]]) -> Stage:
    async def offer() -> Tally:
        driver = Driver(Pool(address, plan.timeout), rounds)
        progress = asyncio.create_task(terminal.show_progress(load, plan.seconds, driver.tally))
        await driver.offer(load, plan.seconds, plan.timeout)
        progress.cancel()
        return driver.tally

    before = _read_metrics(plan)
    gc.freeze()  # a collection that scans every imported object would show in the p99.9
    tally = uvloop.run(offer())
    gc.unfreeze()
    stage = summarise(plan, load, tally, before, _read_metrics(plan), len(rounds[0]))
    terminal.print_row(table.cells(stage))
    return stage


def _read_metrics(plan: Plan) -> dict[str, float]:
    """Summed over labels. Empty if they cannot be read: a proxy may hide them, and the server may have died."""
    totals: dict[str, float] = {}
    with suppress(GatedFFNError, ValueError), Client(plan.url, timeout=plan.timeout, retries=0) as client:
        for family in text_string_to_metric_families(client.metrics()):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def _check_writable(path: Path | None) -> None:
    """Checked first, so that a long test's results are not lost."""
    if path and not (os.access(path, os.W_OK) if path.exists() else os.access(path.parent, os.W_OK | os.X_OK)):
        raise SetupError(f"cannot write {path}: its folder must exist and be writable")


def _allow_connections(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = connections + OTHER_FILES
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, files), hard))
    except ValueError:
        raise SetupError(f"this test may need {files} open files, but the limit (ulimit -Hn) is {hard}") from None
