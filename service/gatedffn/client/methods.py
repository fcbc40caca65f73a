"""The methods of both clients. Each is written once, as a `Call`, and a client runs it with its own kind of I/O."""

import math
import os
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import msgspec

from gatedffn.client.arguments import arrays, like, path, target
from gatedffn.client.http import Address, Request
from gatedffn.client.retries import Call, RetryPolicy
from gatedffn.client.splitting import Splitter
from gatedffn.codecs import Array, binary
from gatedffn.errors import APIError, SetupError, UnavailableError, UnreachableError
from gatedffn_kernels.spec import ClampMode

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")  # a NumPy array or a torch tensor
IO = TypeVar("IO")  # tells a type checker which client it has
Awaited = Coroutine[Any, Any, R_co]
Info = dict[str, Any]


class ClampOptions(TypedDict, total=False):
    limit: float | None
    clamp: ClampMode | None
    up_offset: float | None


class FFNOptions(ClampOptions, total=False):
    module: str | None
    digest: str | None
    expert_ids: Any
    expert_weights: Any
    weights: Mapping[str, Any] | None
    alpha: Any
    beta: Any


class ActivationOptions(ClampOptions, total=False):
    alpha: Any
    beta: Any
    axis: int | None
    grad: Any


class Method(Protocol[P, R_co]):
    @overload
    def __get__(self, client: "Blocking", owner: Any, /) -> Callable[P, R_co]: ...
    @overload
    def __get__(self, client: "Async", owner: Any, /) -> Callable[P, Awaited[R_co]]: ...


def method(make_call: Callable[Concatenate[Any, P], Call[R_co]]) -> Method[P, R_co]:
    """A method that returns the call's result on `Client`, and a coroutine on `AsyncClient`."""

    @wraps(make_call)
    def run(client: "Methods[Any]", /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return client._run(make_call(client, *args, **kwargs))

    return cast(Method[P, R_co], run)


class Methods(Generic[IO]):
    def __init__(self, url: str, api_key: str | None, timeout: float, retries: int) -> None:
        if not (timeout and 0 < timeout < math.inf):
            raise SetupError(f"timeout is {timeout!r}, but must be a positive, finite number of seconds")
        self.address = Address(url, api_key)
        self._policy = RetryPolicy(self.address.url, timeout, retries)
        self._splitter = Splitter()

    def _run(self, call: Call[Any]) -> Any:
        raise NotImplementedError

    @overload
    def ffn(
        self: "Blocking",
        x: T,
        variant: str | None = None,
        *,
        hidden: Literal[False] = False,
        **options: Unpack[FFNOptions],
    ) -> T: ...
    @overload
    def ffn(
        self: "Blocking", x: T, variant: str | None = None, *, hidden: Literal[True], **options: Unpack[FFNOptions]
    ) -> tuple[T, T]: ...
    @overload
    def ffn(
        self: "Async",
        x: T,
        variant: str | None = None,
        *,
        hidden: Literal[False] = False,
        **options: Unpack[FFNOptions],
    ) -> Awaited[T]: ...
    @overload
    def ffn(
        self: "Async", x: T, variant: str | None = None, *, hidden: Literal[True], **options: Unpack[FFNOptions]
    ) -> Awaited[tuple[T, T]]: ...
    def ffn(self, x: Any, variant: str | None = None, **options: Any) -> Any:
        """x [..., d_model] → y [..., d_out], or with `hidden` both y and the input of the down projection.

        It runs the resident `module`, or the only one of this `variant`, or `weights` as that `variant`. A mixture
        takes `expert_ids` and `expert_weights`, both [..., k]. With a `digest`, a module that has another one raises.
        Weights are `w_gate`, `w_up`, `w_down` [in, out] and `b_gate` and so on, or a torch state_dict. They go with
        any `alpha` or `beta`, and the clamps `limit`, `clamp` and `up_offset`.
        """
        return self._run(self.ffn_call(x, variant, **options))

    def ffn_call(
        self,
        x: Any,
        variant: str | None = None,
        *,
        module: str | None = None,
        digest: str | None = None,
        expert_ids: Any = None,
        expert_weights: Any = None,
        weights: Mapping[str, Any] | None = None,
        alpha: Any = None,
        beta: Any = None,
        hidden: bool = False,
        **clamps: Unpack[ClampOptions],
    ) -> Call[Any]:
        """`ffn` as a `Call`, for `Client.start`."""
        route = "/ffn" if variant is None else path("/ffn", variant)
        to = target(route, module=module, digest=digest, hidden=hidden or None, **_checked(clamps))
        rows = arrays({"x": x, "expert_ids": expert_ids, "expert_weights": expert_weights})
        shared = arrays({} if weights is None else weights, alpha=alpha, beta=beta)
        kind = None if shared else to  # posted weights differ from call to call, and so does the room that they leave
        outputs = like(x, (yield from self._splitter.compute(partial(self._compute, to, shared), rows, kind)))
        return (outputs["y"], outputs["hidden"]) if hidden else outputs["y"]

    @overload
    def activation(
        self: "Blocking",
        name: str,
        x: T,
        up: Any = None,
        *,
        derivative: Literal[False] = False,
        **options: Unpack[ActivationOptions],
    ) -> T: ...
    @overload
    def activation(
        self: "Blocking",
        name: str,
        x: T,
        up: Any = None,
        *,
        derivative: Literal[True],
        **options: Unpack[ActivationOptions],
    ) -> dict[str, T]: ...
    @overload
    def activation(
        self: "Async",
        name: str,
        x: T,
        up: Any = None,
        *,
        derivative: Literal[False] = False,
        **options: Unpack[ActivationOptions],
    ) -> Awaited[T]: ...
    @overload
    def activation(
        self: "Async",
        name: str,
        x: T,
        up: Any = None,
        *,
        derivative: Literal[True],
        **options: Unpack[ActivationOptions],
    ) -> Awaited[dict[str, T]]: ...
    def activation(self, name: str, x: Any, up: Any = None, **options: Any) -> Any:
        """f(x), or f(x) ⊙ up with x as the gate. It takes `alpha`, `beta`, softmax's `axis`, and the clamps.

        With `derivative`, a dict of `y` and the gradients for the upstream `grad`: `dx`, or `dgate` and `dup`, and
        `dalpha` or `dbeta` where that is learned.
        """
        return self._run(self._activation_call(name, x, up, **options))

    def _activation_call(
        self,
        name: str,
        x: Any,
        up: Any,
        *,
        alpha: Any = None,
        beta: Any = None,
        axis: int | None = None,
        derivative: bool = False,
        grad: Any = None,
        **clamps: Unpack[ClampOptions],
    ) -> Call[Any]:
        to = target(path("/activations", name), axis=axis, derivative=derivative or None, **_checked(clamps))
        inputs = arrays({"x": x} if up is None else {"gate": x, "up": up}, grad=grad, alpha=alpha, beta=beta)
        outputs = like(x, (yield from self._compute(to, {}, inputs)))
        return outputs if derivative else outputs["y"]

    @method
    def activations(self) -> Call[list[Info]]:
        return list((yield from self._info(Request("GET", "/activations")))["activations"])

    @method
    def modules(self) -> Call[list[Info]]:
        return list((yield from self._info(Request("GET", "/modules")))["modules"])

    @method
    def module(self, name: str) -> Call[Info]:
        return self._info(Request("GET", path("/modules", name)))

    @method
    def put_module(
        self,
        name: str,
        weights: Mapping[str, Any] | str | os.PathLike[str],
        activation: str | None = None,
        **clamps: Unpack[ClampOptions],
    ) -> Call[Info]:
        """Adds or replaces a stored module, from a module file or named tensors, any `alpha` or `beta` included."""
        to = target(path("/modules", name), activation=activation, **_checked(clamps))
        if isinstance(weights, Mapping):
            return (yield from self._info(Request("PUT", to, binary.encode(arrays(weights)))))
        with Path(weights).open("rb") as file:
            return (yield from self._info(Request("PUT", to, file)))

    @method
    def delete_module(self, name: str) -> Call[None]:
        yield from self._policy.fetch(Request("DELETE", path("/modules", name)))

    @method
    def health(self) -> Call[Info]:
        return self._info(Request("GET", "/health"))

    @method
    def is_live(self) -> Call[bool]:
        return self._probe("/health/live")

    @method
    def is_ready(self) -> Call[bool]:
        return self._probe("/health/ready")

    @method
    def metrics(self) -> Call[str]:
        """In Prometheus's text format."""
        return (yield from self._policy.fetch(Request("GET", "/metrics"))).decode()

    @method
    def fetch(self, request: Request) -> Call[bytearray]:
        """The body of the response to any request."""
        return self._policy.fetch(request)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address.url!r})"

    def __deepcopy__(self, memo: object = None) -> Self:
        """Copies of a model share its client."""
        return self

    __copy__ = __deepcopy__  # the default goes through __reduce__, which would lose the key

    def __reduce__(self) -> tuple[Callable[[], Self], tuple[()]]:
        """A pickle leaves the key out. The process that loads it reads GATEDFFN_API_KEY."""
        policy = self._policy
        return partial(type(self), policy.url, None, timeout=policy.timeout, retries=policy.retries), ()

    def _compute(self, to: str, shared: dict[str, Array], rows: dict[str, Array]) -> Call[dict[str, Array]]:
        body = binary.encode(arrays(shared, **rows) if shared else rows)
        return binary.decode((yield from self._policy.fetch(Request("POST", to, body))))[0]

    def _info(self, request: Request) -> Call[Info]:
        try:
            return msgspec.json.decode((yield from self._policy.fetch(request)), type=Info)
        except msgspec.DecodeError:
            raise APIError(f"{self.address.url} responded, but not as a gatedffn server does") from None

    def _probe(self, route: str) -> Call[bool]:
        try:
            yield from replace(self._policy, retries=0).fetch(Request("GET", route))
        except (UnavailableError, UnreachableError):
            return False
        return True


Blocking = Methods[Literal["blocking"]]
Async = Methods[Literal["async"]]


def _checked(clamps: ClampOptions) -> Mapping[str, object]:
    for name in clamps:
        if name not in ClampOptions.__optional_keys__:
            raise TypeError(f"there is no keyword argument {name!r}")
    return clamps
