"""What the supervisor and its children say to each other. What workers and engines exchange is in `jobs`."""

import pickle
import sys
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gatedffn import logs
from gatedffn.ipc import Rpc
from gatedffn.settings import Settings
from gatedffn_kernels.spec import Spec


@dataclass(frozen=True, eq=False)
class ModuleSpec:
    """A resident module, as the processes that hold no weights know it."""

    id: int  # never reused, so it tells two versions of one name apart
    engine: int
    name: str
    spec: Spec
    nbytes: int
    device: str
    backend: str
    digest: str
    revision: str | None = None  # the hub's commit
    fallback: str | None = None  # why it is not served in the fastest way
    expert: int | None = None  # its slot, if it is one expert of the mixture that has this id

    @cached_property
    def variant(self) -> str:
        return self.spec.variant


def describe(name: str, spec: Spec, nbytes: int, revision: str | None = None) -> dict[str, Any]:
    """A module as `GET /modules` and `gatedffn inspect --json` show it."""
    return {
        "name": name,
        "variant": spec.variant,
        "activation": spec.activation,
        "gated": spec.gated,
        **asdict(spec.clamps),
        "d_model": spec.d_model,
        "d_ff": spec.d_ff,
        "d_out": spec.d_out,
        "experts": spec.experts,
        "expert_ids": list(spec.expert_ids) if spec.experts else None,
        "top_k": spec.top_k,
        "dtype": spec.format,
        "format": spec.format,
        "bytes": nbytes,
        "revision": revision,
    }


@dataclass(frozen=True)
class Status:
    loaded: bool = False
    draining: bool = False
    failure: str | None = None  # of a device, for good
    devices: tuple[str, ...] = ()  # one for each engine
    backend: str = ""
    workers: int = 0
    warnings: tuple[str, ...] = ()
    damaged_files: int = 0

    @property
    def not_ready_reason(self) -> str | None:
        if self.draining:
            return "the server is draining"
        return self.failure if self.loaded else "the server is loading"


# From the supervisor to either child


@dataclass(frozen=True)
class Start:
    """Comes on standard input. Every other message comes through the channel."""

    settings: Settings
    index: int  # among the workers, or among the engines
    channel: int  # file descriptors that the child inherits
    table: int

    @classmethod
    def receive(cls) -> "Start":
        start: Start = pickle.load(sys.stdin.buffer)
        logs.configure(start.settings.log_format)
        return start


@dataclass(frozen=True)
class JobSocket:
    """Comes with one end of a socket for jobs. An engine has the other end if this is a worker, and the reverse."""


# From the supervisor to a worker


@dataclass(frozen=True)
class Connection:
    """Comes with a client's socket."""


@dataclass(frozen=True)
class Update(Rpc[None]):
    """The reply says that the worker now serves this, and that its jobs for older modules have reached the engines."""

    status: Status
    modules: dict[str, ModuleSpec | None] = field(default_factory=dict)  # those that changed; None if removed


@dataclass(frozen=True)
class Drain(Rpc[None]):
    """Take no new work. The reply says that the worker has no open request left."""


# From the supervisor to an engine


class Opened(NamedTuple):
    devices: list[str]  # all that --device names
    warning: str | None  # why `auto` passed over a GPU


@dataclass(frozen=True)
class Open(Rpc[Opened]):
    """Take the device that has the engine's index. The first engine finds the list, which takes a CUDA context."""

    found: Opened | None = None


class Found(NamedTuple):
    name: str
    nbytes: int
    revision: str | None


@dataclass(frozen=True)
class Find(Rpc[tuple[list[Found], int]]):
    """List the modules of the command line's sources, and give the device's free memory."""


@dataclass(frozen=True)
class WarmUp(Rpc[str]):
    """Compile what activations and posted weights need, and give the back end."""


@dataclass(frozen=True)
class Load(Rpc[ModuleSpec]):
    id: int
    name: str
    path: Path | None = None  # a module file; None for a module that `Find` listed


@dataclass(frozen=True)
class Unload:
    id: int


# To the supervisor


@dataclass(frozen=True)
class DeviceFailed:
    reason: str


@dataclass(frozen=True)
class Put(Rpc[tuple[ModuleSpec, bool]]):
    """Make this draft the store's file for `name`. The reply has the module, and whether the name is new."""

    name: str
    draft: Path
    deadline: float | None  # on time.monotonic's clock, which all processes share


@dataclass(frozen=True)
class Delete(Rpc[None]):
    name: str


@dataclass(frozen=True)
class CheckName(Rpc[None]):
    """Raises unless the store may change this name."""

    name: str
