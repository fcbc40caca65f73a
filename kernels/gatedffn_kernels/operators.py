"""The kernels as torch operators, under `torch.ops.gatedffn`, so that tracers record a call rather than its result.

torch's dispatcher costs more than a small kernel does, so a call goes around it unless it `is_watched`.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

from gatedffn_kernels.inference import forward_only

_LIBRARY = torch.library.Library("gatedffn", "FRAGMENT")  # type: ignore[no-untyped-call]


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a tracer, a transform or a tensor subclass must see a call on these tensors."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return True
    for each in tensors:
        if each is not None and type(each) is not Tensor:
            return True
    return bool(
        _C._is_tracing()  # torch.jit.trace
        or _C._len_torch_dispatch_stack()  # make_fx, fake tensors and other dispatch modes
        or _C._are_functorch_transforms_active()
        or (
            _C._is_torch_function_mode_enabled()
            and _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
        )
    )


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], in_autograd: bool = False) -> Any:
    """An operator that `run` computes, and whose empty, contiguous results `fake` makes. Forward-mode AD raises.

    If it is `in_autograd`, a backward pass through it raises. Otherwise its results are detached.
    """
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.gatedffn, name).default
    torch.library.register_kernel(operator, None, run, lib=_LIBRARY)
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    _LIBRARY.impl(name, partial(_autograd, operator, in_autograd), "Autograd")  # type: ignore[no-untyped-call]
    return operator


def _autograd(operator: Any, in_autograd: bool, x: Tensor, *rest: Any) -> Any:
    others = [each for each in rest if isinstance(each, Tensor)]
    if any(forward_ad.unpack_dual(each).tangent is not None for each in (x, *others)):  # type: ignore[no-untyped-call]
        raise NotImplementedError(f"{operator.name()} is for inference and has no forward-mode derivative")

    def compute(x: Tensor) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return operator(x, *rest)

    if in_autograd and torch.is_grad_enabled() and any(each.requires_grad for each in (x, *others)):
        return forward_only(compute, x, operator.name(), *others)
    return compute(x)


class _Key(np.ndarray[Any, Any]):
    target: Any


_TARGETS: WeakValueDictionary[bytes, _Key] = WeakValueDictionary()


def handle_for(target: object) -> Tensor:
    """A tensor that stands for packed weights, which an operator cannot take. A graph that holds it keeps them alive.

    Its bytes are random, so a graph that was saved by another process cannot find the wrong weights here.
    """
    key = np.frombuffer(bytearray(os.urandom(16)), np.uint8).view(_Key)
    key.target, _TARGETS[key.tobytes()] = target, key
    return torch.from_numpy(key)


def target_of(handle: Tensor) -> Any:
    key = _TARGETS.get(bytes(handle.tolist()))
    if key is None:
        raise RuntimeError(
            "this graph was traced from a FusedFFN or FusedExperts that is not in this process; a saved graph does not "
            "hold their packed weights, so build the module here and trace it again"
        )
    return key.target
