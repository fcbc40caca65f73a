"""A load test from start to end: find the module, learn its answers, run each stage, and write the results."""

import asyncio
import gc
import os
import re
import resource
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from gatedffn import __version__
from gatedffn.client import Client
from gatedffn.client.connection import Connection
from gatedffn.codecs import binary, text
from gatedffn.commands.loadtest import report, table, terminal
from gatedffn.commands.loadtest.loops import MOST_IN_FLIGHT, Driver
from gatedffn.commands.loadtest.plan import Load, Plan
from gatedffn.commands.loadtest.results import Results, Stage, find_faults, find_warnings, summarise
from gatedffn.commands.loadtest.samples import Sample, gather
from gatedffn.commands.loadtest.tally import Tally
from gatedffn.commands.loadtest.wire import Links
from gatedffn.errors import GatedFFNError, SetupError

RETRIES = 3  # while preparing; requests under load are never repeated
OTHER_FILES = 64


def run(plan: Plan) -> Results:
    _check_writable(plan.json)
    _check_writable(plan.report)
    _allow_connections(max(int(load.level) if load.loop == "closed" else MOST_IN_FLIGHT for load in plan.loads))
    began, module = datetime.now(UTC).replace(microsecond=0), _find_module(plan)
    media_type = binary.MEDIA_TYPE if plan.encoding == "binary" else text.MEDIA_TYPE
    with closing(Connection(plan.url, None, plan.timeout, RETRIES, media_type)) as connection:
        samples = gather(connection, plan, module)
        terminal.print_heading(plan, module)
        stages, faults = [], []
        try:
            for load in plan.loads:
                stages.append(_run_stage(plan, load, connection, samples))
        except KeyboardInterrupt:
            if not stages:
                raise
            faults.append(f"interrupted after {len(stages)} of {len(plan.loads)} stages")
    faults += find_faults(plan, stages)
    results = Results(
        url=str(connection.url),
        began=began,
        version=__version__,
        module=module,
        rows=plan.rows,
        encoding=plan.encoding,
        dtype=plan.dtype,
        distinct_requests=len(samples),
        tolerance=samples[0].tolerance,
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


def _find_module(plan: Plan) -> dict[str, Any]:
    if re.search(r"[^/]/ffn/\w+$", plan.url):
        raise SetupError("give the server's own URL, without /ffn, and choose the module with --module")
    with Client(plan.url, timeout=plan.timeout, retries=RETRIES) as client:
        modules = client.modules() if plan.module is None else [client.module(plan.module)]
    if not modules:
        raise SetupError("the server has no modules")
    return modules[0]


def _run_stage(plan: Plan, load: Load, connection: Connection, samples: list[Sample]) -> Stage:
    async def offer() -> Tally:
        driver = Driver(Links(connection.url), samples)
        progress = asyncio.create_task(terminal.show_progress(load, plan.seconds, driver.tally))
        await driver.offer(load, plan.seconds, plan.timeout)
        progress.cancel()
        return driver.tally

    before = _read_metrics(connection)
    gc.freeze()  # or a collection that walks everything imported would pass for the server's p99.9
    tally = uvloop.run(offer())
    gc.unfreeze()
    stage = summarise(plan, load, tally, before, _read_metrics(connection))
    terminal.print_row(table.cells(stage))
    return stage


def _read_metrics(connection: Connection) -> dict[str, float]:
    """Empty if there are none to be had: a proxy may hide them, and the server may have died."""
    try:
        families = text_string_to_metric_families(connection.request("GET", "/metrics", retry=False).decode())
        return {sample.name: sample.value for family in families for sample in family.samples}
    except (GatedFFNError, ValueError):
        return {}


def _check_writable(path: Path | None) -> None:
    """Now, and not once the test has run."""
    if path and not (os.access(path, os.W_OK) if path.exists() else os.access(path.parent, os.W_OK | os.X_OK)):
        raise SetupError(f"cannot write {path}: its folder must exist and be writable")


def _allow_connections(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = connections + OTHER_FILES
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, files), hard))
    except ValueError:
        raise SetupError(f"this test may need {files} open files, but the limit (ulimit -Hn) is {hard}") from None
