"""Everything that `gatedffn loadtest` takes. Each field is a flag."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer

DEFAULT_CONCURRENCY = (1, 8, 64)


class Load(NamedTuple):
    """One stage: a closed loop of `level` clients, or an open loop at `level` requests a second."""

    loop: Literal["closed", "open"]
    level: float

    def __str__(self) -> str:
        level = f"{self.level:,.10g}"
        return f"{level}/s" if self.loop == "open" else f"{level} client{'s' * (self.level != 1)}"


def _within(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise typer.BadParameter(f"{text!r} is not {noun} from {least} to {most}")
        return value

    return parse


def _number(metavar: str, description: str, least: float, most: float) -> Any:
    return typer.Option(metavar=metavar, help=description, parser=_within(float, least, most))


def _list(description: str, parse: Callable[[str], float]) -> Any:
    return typer.Option(metavar="N,N,…", help=description, parser=lambda text: tuple(map(parse, text.split(","))))


@dataclass(frozen=True)
class Plan:
    """Load a server, check its responses and measure it. Set GATEDFFN_API_KEY if it needs a key.

    Exits with 1 if a response is wrong, a request fails or a threshold is missed.
    """

    url: Annotated[str, typer.Argument(metavar="URL", help="Such as http://127.0.0.1:8000.")]
    module: Annotated[
        str | None, typer.Option(metavar="NAME", help="The server's first by default. With --walk, a glob.")
    ] = None
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in a request.")] = 1
    encoding: Annotated[Literal["binary", "json"], typer.Option(help="Of the bodies.")] = "binary"
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], typer.Option(help="Of the rows.")] = "float32"
    concurrency: Annotated[
        Sequence[float] | None,
        _list("Closed loop: a stage for each number of clients; 1,8,64 if there is no --rate.", _within(int, 1, 10**4)),
    ] = None
    rate: Annotated[
        Sequence[float] | None, _list("Open loop: a stage for each rate, in requests/s.", _within(float, 0.01, 10**6))
    ] = None
    walk: Annotated[
        bool, typer.Option("--walk", help="Call every module in turn, as a client that generates tokens does.")
    ] = False
    top_k: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="A mixture's experts for each row; the model's own, or 8.")
    ] = None
    seconds: Annotated[float, _number("S", "The length of a stage.", 0.01, 86400)] = 5
    timeout: Annotated[float, _number("S", "The wait for an idle response, or a stage's last.", 0.01, 3600)] = 10
    max_p99_ms: Annotated[float | None, _number("MS", "Fail if a stage's p99 is above this.", 0, 10**7)] = None
    min_rps: Annotated[float | None, _number("N", "Fail if no stage serves this many requests/s.", 0, 10**7)] = None
    max_refused: Annotated[
        float | None, _number("PERCENT", "Fail if more of a stage's requests are refused or unsent.", 0, 100)
    ] = None
    json: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write the results here.")] = None
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", dir_okay=False, help="Write a page with a plot here.")
    ] = None

    @property
    def loads(self) -> list[Load]:
        clients = self.concurrency or (() if self.rate else DEFAULT_CONCURRENCY)
        return [*(Load("closed", each) for each in clients), *(Load("open", each) for each in self.rate or ())]
