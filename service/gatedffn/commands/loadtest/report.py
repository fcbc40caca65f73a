"""The HTML report: one page that needs nothing else, with a plot of latency against throughput."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from gatedffn.commands.loadtest import table
from gatedffn.commands.loadtest.results import Results, Stage

WIDTH, HEIGHT = 760, 340  # of the area inside the axes
LABEL_WIDTH, LABEL_HEIGHT = 52, 14
MARGIN = 2.25  # a factor beyond the least and the greatest latency: room for labels, and for two ticks at least


class Point(NamedTuple):
    stage: Stage
    x: float
    p50: float  # this and the next two are distances from the top
    p99: float
    label: float | None  # None if it would cover another


class Plot(NamedTuple):
    x_ticks: dict[str, float]  # each label's position
    y_ticks: dict[str, float]
    curves: dict[str, list[Point]]  # by loop


def render(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gatedffn.commands.loadtest", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": table.figure, "cells": table.cells}
    return environment.get_template("report.html").render(
        results=results,
        headings=table.headings(results.stages[0].tokens_per_second is not None),
        plot=_plot(results.stages),
        width=WIDTH,
        height=HEIGHT,
    )


def _plot(stages: Sequence[Stage]) -> Plot | None:
    """Throughput is linear from zero, and latency logarithmic."""
    served = [(stage, stage.p50_ms, stage.p99_ms) for stage in stages if stage.p50_ms and stage.p99_ms]
    if not served:
        return None
    fastest = 1.05 * max(stage.requests_per_second for stage in stages)
    step = _round_numbers(fastest / 8, fastest, (1, 2, 5))[0]
    rates = [step * count for count in range(math.ceil(fastest / step) + 1)]
    least, most = min(p50 for _, p50, _ in served) / MARGIN, max(p99 for _, _, p99 in served) * MARGIN
    latencies = _round_numbers(least, most, (1, 2, 5) if most < 1000 * least else (1,))

    def x(rate: float) -> float:
        return round(WIDTH * rate / rates[-1], 1)

    def y(latency: float) -> float:
        return round(HEIGHT * math.log(most / latency) / math.log(most / least), 1)

    curves: dict[str, list[Point]] = {}
    labels: list[tuple[float, float]] = []
    for stage, p50, p99 in sorted(served, key=lambda each: each[0].load):
        across = x(stage.requests_per_second)
        label = y(p50) + 1.3 * LABEL_HEIGHT if stage.loop == "closed" else y(p99) - 0.7 * LABEL_HEIGHT
        has_room = all(abs(across - a) > LABEL_WIDTH or abs(label - b) > LABEL_HEIGHT for a, b in labels)
        if has_room:
            labels.append((across, label))
        curves.setdefault(stage.loop, []).append(Point(stage, across, y(p50), y(p99), label if has_room else None))
    return Plot({f"{each:,g}": x(each) for each in rates}, {f"{each:,g}": y(each) for each in latencies}, curves)


def _round_numbers(low: float, high: float, digits: Sequence[int]) -> list[float]:
    """`digits` times powers of ten, from `low` to `high`."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [number for power in powers for digit in digits if low <= (number := digit * 10.0**power) <= high]
