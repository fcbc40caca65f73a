"""The `gatedffn` command. Each subcommand imports what it needs, so that `--help` and `loadtest` never load torch."""

import signal
import sys
from functools import wraps
from typing import Annotated, Any

import typer

from gatedffn import __version__
from gatedffn.commands.loadtest.plan import Plan
from gatedffn.errors import GatedFFNError
from gatedffn.settings import FROM_ENVIRONMENT, ActivationName, Backend, Device, Only, Quantize, Settings, Threads

CHECKED = "random:swiglu:896x4864:bfloat16"

app = typer.Typer(
    help="Serve transformer feed-forward blocks, fused and batched.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print it and exit.")] = False
) -> None:
    if context.invoked_subcommand is None:
        typer.echo(__version__ if version else context.get_help())


@app.command("serve", context_settings=FROM_ENVIRONMENT)
@wraps(Settings, updated=())  # its fields are the flags
def serve(**flags: Any) -> None:
    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from gatedffn.supervisor.serve import serve

    serve(Settings(**flags))


@app.command(context_settings=FROM_ENVIRONMENT)
def inspect(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="As for serve.")],
    only: Only = None,
    activation: ActivationName = None,
    quantize: Quantize = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List a source's modules and the memory that they need. Loads no weights."""
    from gatedffn.commands import inspect as inventory
    from gatedffn.loader import find_modules

    show = inventory.as_json if as_json else inventory.as_table
    typer.echo(show(find_modules(sources, only or (), activation), quantize))


@app.command(context_settings=FROM_ENVIRONMENT)
def check(
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="SOURCE", help=f"As for serve; {CHECKED} by default.")
    ] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    threads: Threads = None,
    only: Only = None,
    activation: ActivationName = None,
    quantize: Quantize = None,
) -> None:
    """Test the kernels on this device. Shows their error against float64, and their speed beside torch's."""
    from gatedffn.commands.check import check
    from gatedffn.engine import device as engine
    from gatedffn.engine.discovery import find_devices
    from gatedffn.loader import find_modules

    modules = find_modules(sources or [CHECKED], only or (), activation)
    names, warning = find_devices(device, backend)
    if warning:
        typer.echo(f"WARNING: {warning}", err=True)
    passed = [check(modules, engine.Device(name, backend, threads, quantize)) for name in names]
    raise typer.Exit(0 if all(passed) else 1)


@app.command("loadtest")
@wraps(Plan, updated=())
def loadtest(**flags: Any) -> None:
    from gatedffn.commands.loadtest.run import run

    raise typer.Exit(0 if run(Plan(**flags)).passed else 1)


def main() -> None:
    """A mistake of the user's is one line, not a traceback."""
    try:
        sys.exit(typer.main.get_command(app).main(standalone_mode=False))
    except typer.TyperException as error:
        print(f"ERROR: {error.format_message()}", file=sys.stderr)
        sys.exit(2)
    except GatedFFNError as error:
        sys.exit(f"ERROR: {error}")
