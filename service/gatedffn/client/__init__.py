"""The Python client. It imports torch only if it is handed a torch tensor."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload
from urllib.parse import quote, urlencode

import msgspec
import numpy as np

from gatedffn.client.connection import Body, Connection
from gatedffn.codecs import Array, binary
from gatedffn.errors import APIError, InvalidError, UnavailableError, UnreachableError

__all__ = ["Client"]

T = TypeVar("T")  # a NumPy array or a torch tensor
Info = dict[str, Any]


class Client:
    """A connection to a gatedffn server, which threads may share.

    `api_key` defaults to GATEDFFN_API_KEY. A request that meets 429, 502, 503 or a broken connection is sent again, up
    to `retries` times and for at most `timeout` seconds, which is also the longest wait for an answer.
    """

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float = 300, retries: int = 8) -> None:
        self._connection = Connection(url, api_key, timeout, retries)

    @overload
    def ffn(
        self,
        x: T,
        variant: str | None = None,
        *,
        module: str | None = None,
        weights: Mapping[str, Any] | None = None,
        alpha: Any = None,
        beta: Any = None,
        hidden: Literal[False] = False,
    ) -> T: ...

    @overload
    def ffn(
        self,
        x: T,
        variant: str | None = None,
        *,
        module: str | None = None,
        weights: Mapping[str, Any] | None = None,
        alpha: Any = None,
        beta: Any = None,
        hidden: Literal[True],
    ) -> tuple[T, T]: ...

    def ffn(
        self,
        x: Any,
        variant: str | None = None,
        *,
        module: str | None = None,
        weights: Mapping[str, Any] | None = None,
        alpha: Any = None,
        beta: Any = None,
        hidden: bool = False,
    ) -> Any:
        """x [..., d_model] → y [..., d_out], or with `hidden` both y and the input of the down projection.

        It runs the resident `module`, or the only one of this `variant`, or `weights` as that `variant`. Weights are
        `w_gate`, `w_up`, `w_down` [in, out] and `b_gate` and so on, or a torch state_dict.
        """
        path = "/ffn" if variant is None else _path("/ffn", variant)
        target = _target(path, module=module, hidden=hidden or None)
        outputs = self._compute(target, x, _named(weights or {}, x=x, alpha=alpha, beta=beta))
        return (outputs["y"], outputs["hidden"]) if hidden else outputs["y"]

    @overload
    def activation(
        self,
        name: str,
        x: T,
        up: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        axis: int | None = None,
        derivative: Literal[False] = False,
    ) -> T: ...

    @overload
    def activation(
        self,
        name: str,
        x: T,
        up: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        axis: int | None = None,
        derivative: Literal[True],
        grad: Any = None,
    ) -> dict[str, T]: ...

    def activation(
        self,
        name: str,
        x: Any,
        up: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        axis: int | None = None,
        derivative: bool = False,
        grad: Any = None,
    ) -> Any:
        """f(x), or f(x) ⊙ up with x as the gate.

        With `derivative`, a dict of `y` and the gradients for the upstream `grad`: `dx`, or `dgate` and `dup`, and
        `dalpha` or `dbeta` where that is learned.
        """
        target = _target(_path("/activations", name), axis=axis, derivative=derivative or None)
        inputs = {"x": x} if up is None else {"gate": x, "up": up}
        outputs = self._compute(target, x, _named(inputs, grad=grad, alpha=alpha, beta=beta))
        return outputs if derivative else outputs["y"]

    def activations(self) -> list[Info]:
        return list(self._info("GET", "/activations")["activations"])

    def modules(self) -> list[Info]:
        return list(self._info("GET", "/modules")["modules"])

    def module(self, name: str) -> Info:
        return self._info("GET", _path("/modules", name))

    def put_module(
        self, name: str, weights: Mapping[str, Any] | str | os.PathLike[str], activation: str | None = None
    ) -> Info:
        """Add or replace a stored module, from a module file or from named tensors, any `alpha` or `beta` included."""
        target = _target(_path("/modules", name), activation=activation)
        if isinstance(weights, Mapping):
            return self._info("PUT", target, binary.encode(_named(weights)))
        with Path(weights).open("rb") as file:
            return self._info("PUT", target, file)

    def delete_module(self, name: str) -> None:
        self._connection.request("DELETE", _path("/modules", name))

    def health(self) -> Info:
        return self._info("GET", "/health")

    def is_live(self) -> bool:
        return self._probe("/health/live")

    def is_ready(self) -> bool:
        return self._probe("/health/ready")

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._connection.request("GET", "/metrics").decode()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _compute(self, target: str, x: Any, inputs: dict[str, Array]) -> dict[str, Any]:
        """The answer's tensors, of x's kind and on its device."""
        outputs, _ = binary.decode(self._connection.request("POST", target, binary.encode(inputs)))
        if not _is_tensor(x):
            return outputs
        from gatedffn_kernels.arrays import to_tensor

        return {name: to_tensor(array).to(x.device) for name, array in outputs.items()}

    def _info(self, method: str, target: str, body: Body = ()) -> Info:
        try:
            return msgspec.json.decode(self._connection.request(method, target, body), type=Info)
        except msgspec.DecodeError:
            raise APIError(f"{self._connection.url} answered, but not as a gatedffn server does") from None

    def _probe(self, target: str) -> bool:
        try:
            self._connection.request("GET", target, retry=False)
        except (UnavailableError, UnreachableError):
            return False
        return True


def _path(collection: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"a name in {collection} is a string, but a {type(name).__name__} came; check the arguments' order"
        )
    return f"{collection}/{quote(name, safe='')}"


def _target(path: str, **options: object) -> str:
    query = urlencode({name: value for name, value in options.items() if value is not None})
    return f"{path}?{query}" if query else path


def _named(tensors: Mapping[str, Any], **more: Any) -> dict[str, Array]:
    """Those that are not None, as arrays."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"weights are tensors by name, not a {type(tensors).__name__}")
    arrays = {name: _as_array(name, value) for name, value in tensors.items() if value is not None}
    for name, value in more.items():
        if value is not None:
            if name in arrays:
                raise InvalidError(f"{name} is given twice: as an argument, and among the weights")
            arrays[name] = _as_array(name, value)
    return arrays


def _as_array(name: str, value: Any) -> Array:
    if _is_tensor(value):
        from gatedffn_kernels.arrays import to_array

        value = to_array(value)
    array = np.asarray(value)
    if array.dtype not in binary.CODES:
        raise InvalidError(f"{name} has dtype {array.dtype}, but must be floats or integers in native byte order")
    return array


def _is_tensor(value: object) -> bool:
    """Whoever holds a tensor has imported torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
