"""The table of stages, as the terminal and the report both show it."""

from gatedffn.commands.loadtest.results import Stage


def headings(walk: bool) -> list[str]:
    rates = ("requests/s", "tokens/s" if walk else "rows/s")
    return ["load", *rates, "p50 ms", "p99 ms", "p99.9 ms", "batch", "refused", "failed", "wrong", "tester CPU"]


def cells(stage: Stage) -> list[str]:
    rates = (stage.requests_per_second, stage.tokens_per_second or stage.rows_per_second)
    return [
        str(stage.load),
        *map(figure, (*rates, stage.p50_ms, stage.p99_ms, stage.p999_ms, stage.mean_batch_requests)),
        *(f"{count:,}" for count in (stage.refused, stage.failed, stage.wrong)),
        f"{stage.tester_cpu:.0%}",
    ]


def figure(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
