"""Everything that `gatedffn serve` takes. Each field is a flag, and a variable named GATEDFFN_ and the field."""

import ipaddress
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from gatedffn.errors import SetupError
from gatedffn.loader.locations import is_synthetic
from gatedffn_kernels import spec

DEFAULT_PORT = 8000
FROM_ENVIRONMENT = {"auto_envvar_prefix": "GATEDFFN"}


def _parse_port(value: str | int) -> int:
    if str(value).startswith("tcp://"):  # what Kubernetes puts in GATEDFFN_PORT for a Service named gatedffn
        return DEFAULT_PORT
    if not str(value).isdecimal() or int(value) > 65535:
        raise typer.BadParameter(f"{value!r} is not a port from 0 to 65535")
    return int(value)


def _parse_size(value: str | int) -> int:
    with suppress(ValidationError):
        if nbytes := int(TypeAdapter(ByteSize).validate_python(value)):
            return nbytes
    raise typer.BadParameter(f"{value!r} is not a size such as 64MiB")


def format_size(nbytes: int) -> str:
    """As a flag takes it, such as 64.0MiB."""
    return ByteSize(nbytes).human_readable()


def _size(description: str, shown: str) -> Any:
    return typer.Option(help=description, parser=_parse_size, metavar="SIZE", show_default=shown)


Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE",
        envvar="GATEDFFN_SOURCES",
        help="A Hugging Face id, a model folder, a .safetensors file or random:swiglu:4096x14336, after any ALIAS=.",
        show_default="the demo modules",
    ),
]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="auto takes a GPU if there is one.")]
Devices = Annotated[
    str,
    typer.Option(
        metavar="auto|all|cpu|cuda[:N][,…]",
        help="One engine for each. auto takes a GPU if there is one, and all every GPU.",
    ),
]
Backend = Annotated[Literal["auto", "triton", "cpu", "torch"], typer.Option(help="auto takes a fused kernel.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads.", show_default="the CPU quota")]
Only = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Keep the modules that match. May be repeated.")]
ActivationName = Annotated[str | None, typer.Option(metavar="NAME", help="For a module file that names none.")]
Quantize = Annotated[spec.Quantize | None, typer.Option(help="Round weights that are not quantised yet.")]


@dataclass(frozen=True)
class Settings:
    """Serve feed-forward blocks over HTTP. Set GATEDFFN_API_KEY to require a key."""

    sources: Sources = None
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, typer.Option(parser=_parse_port, metavar="N", help="0 takes a free one.")] = DEFAULT_PORT
    device: Devices = "auto"
    workers: Annotated[
        int | None, typer.Option(min=1, max=256, help="HTTP processes.", show_default="by device and cores")
    ] = None
    backend: Backend = "auto"
    threads: Threads = None
    only: Only = None
    activation: ActivationName = None
    quantize: Quantize = None
    store: Annotated[Path | None, typer.Option(metavar="DIR", help="Serve the module files in this folder.")] = None
    store_poll_seconds: Annotated[
        float, typer.Option(min=0.01, max=86400, help="How often to look for changes there.")
    ] = 2
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="With no key, serve any address, Host and Origin.")
    ] = False
    log_format: Annotated[Literal["text", "json"], typer.Option(help="The form of log lines.")] = "text"
    access_log: Annotated[bool, typer.Option("--access-log", help="Log every request.")] = False

    max_body: Annotated[int, _size("The largest binary body.", "256MiB")] = 256 << 20
    max_json_body: Annotated[int, _size("The largest JSON body.", "64MiB")] = 64 << 20
    max_upload: Annotated[int, _size("The largest module file for PUT.", "8GiB")] = 8 << 30
    max_memory: Annotated[int, _size("What all open requests may hold together.", "1GiB")] = 1 << 30
    max_flops: Annotated[float, typer.Option(help="The most arithmetic in a request.", min=1, show_default="2e13")] = (
        2e13
    )
    max_batch_rows: Annotated[
        int | None, typer.Option(help="The most rows in a batch.", min=1, show_default="by device")
    ] = None
    stall_seconds: Annotated[float, typer.Option(help="How long a body or a response may stand still.", min=0.1)] = 10
    # Longer than a proxy's usual 60, so that the proxy is the one to close an idle connection.
    keep_alive_seconds: Annotated[float, typer.Option(help="How long a connection may stay idle.", min=0.1)] = 75
    drain_seconds: Annotated[float, typer.Option(help="How long accepted work may take after SIGTERM.", min=0)] = 20

    @property
    def has_user_weights(self) -> bool:
        return self.store is not None or not all(map(is_synthetic, self.sources or ()))


def parse_settings(arguments: Sequence[str]) -> Settings:
    """From the arguments of `gatedffn serve`, and the environment."""
    app = typer.Typer(add_completion=False)
    app.command(context_settings=FROM_ENVIRONMENT)(wraps(Settings, updated=())(lambda **flags: Settings(**flags)))
    try:
        return cast(Settings, typer.main.get_command(app).main(list(arguments), standalone_mode=False))
    except typer.TyperException as error:
        raise SetupError(error.format_message()) from None


def is_loopback(host: str) -> bool:
    """Whether a name or an address can mean only this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def read_api_key() -> bytes | None:
    """The key has no flag, as any user of the machine can read a command line."""
    key = os.environb.get(b"GATEDFFN_API_KEY")
    if key is not None and not key.strip():
        raise SetupError("GATEDFFN_API_KEY is empty; give it a value, or unset it")
    return key and key.strip()
