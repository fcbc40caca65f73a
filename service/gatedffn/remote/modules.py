"""The torch modules that stand in for a model's FFNs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from gatedffn.codecs import Array, cast
from gatedffn.errors import OffloadError
from gatedffn.remote.cores import with_idle_threads_asleep
from gatedffn.remote.placement import Share
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.inference import forward_only
from gatedffn_kernels.operators import is_watched


class Remote(nn.Module):
    def __init__(self, shares: Sequence[Share]) -> None:
        super().__init__()
        self.shares, self.module = tuple(shares), shares[0].module
        self._shares_cores = any(share.shares_cores for share in shares)

    def extra_repr(self) -> str:
        return ", ".join(f"{share.module} at {share.client.address.url}" for share in self.shares)

    def _call(self, compute: Callable[..., Array], x: Tensor, *others: Tensor) -> Tensor:
        """torch.compile breaks its graph here. Tracing raises, as it would record one call's result as a constant."""
        if torch.compiler.is_dynamo_compiling():
            return self._call_uncompiled(compute, x, *others)  # type: ignore[no-any-return]
        if is_watched():
            raise OffloadError(f"{self.module} runs on a server, so it cannot be traced, exported or transformed")

        def run(x: Tensor) -> Tensor:
            call = partial(compute, to_array(x), *map(to_array, others))
            return to_tensor(with_idle_threads_asleep(call) if self._shares_cores and x.is_cpu else call()).to(x)

        if torch.is_grad_enabled():
            return forward_only(run, x, f"{self.module}, an offloaded FFN,", *others)
        return run(x)

    _call_uncompiled = torch.compiler.disable(_call, reason="an offloaded FFN calls a server")  # type: ignore[no-untyped-call]


class RemoteFFN(Remote):
    """A resident module of a server, in place of a local FFN."""

    def __init__(self, share: Share, dtype: torch.dtype | None = None) -> None:
        """x is cast to `dtype`, if that is given."""
        super().__init__([share])
        self.dtype = dtype

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The FFNs of BLOOM and MPT add the residual themselves."""
        y = self._call(self._compute, x if self.dtype is None else x.to(self.dtype))
        return y if residual is None else y + residual

    def _compute(self, x: Array) -> Array:
        (share,) = self.shares
        return share.client.ffn(x, module=share.module, digest=share.digest)


class RemoteExperts(Remote):
    """A layer's routed experts, which may be divided among servers, in place of transformers' `experts`."""

    def __init__(self, shares: Sequence[Share]) -> None:
        super().__init__(shares)
        self.num_experts = sum(len(share.expert_ids) for share in shares)
        # What each server is sent for an id. transformers skips a slot by the id past the last, and servers by −1.
        self._ids = np.full((len(shares), self.num_experts + 1), -1, np.int32)
        for ids, share in zip(self._ids, shares, strict=True):
            ids[list(share.expert_ids)] = share.expert_ids

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        return self._call(self._compute, x, expert_ids, expert_weights)

    def _compute(self, x: Array, expert_ids: Array, expert_weights: Array) -> Array:
        routes = [(share, ids[expert_ids]) for share, ids in zip(self.shares, self._ids, strict=True)]
        if len(routes) > 1:
            routes = [(share, ids) for share, ids in routes if (ids >= 0).any()] or routes[:1]
        waits = []
        for (client, module, digest, *_), ids in routes:
            call = client.ffn_call(x, module=module, digest=digest, expert_ids=ids, expert_weights=expert_weights)
            waits.append(client.start(call))
        sums: list[Array] = [wait() for wait in waits]
        return sums[0] if len(sums) == 1 else np.stack(sums).sum(axis=0, dtype=np.float32)


class RemoteLlama4Experts(RemoteExperts):
    """Llama 4 hands each expert a weighted copy of all the rows, in which the rows routed elsewhere are zero."""

    def forward(self, copies: Tensor) -> Tensor:  # type: ignore[override]
        return self._call(self._compute_routed, copies)

    def _compute_routed(self, copies: Array) -> Array:  # [experts · rows, d_model]
        (routed,) = np.nonzero((copies != 0).any(axis=1))
        ids = routed[:, None] * self.num_experts // len(copies)
        y = np.zeros_like(copies)
        y[routed] = cast(self._compute(copies[routed], ids, np.ones(ids.shape, np.float32)), y.dtype)
        return y


class OnServer(nn.Module):
    """Keeps the name of an offloaded FFN's layer, so that an adapter or a hook for it fails rather than be ignored."""

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise OffloadError("this layer is part of an offloaded FFN, and runs on the server; use the whole FFN")

    register_forward_hook = register_forward_pre_hook = forward
