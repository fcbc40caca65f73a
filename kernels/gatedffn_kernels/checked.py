"""A kernel behind the checks and reshapes that let it take any tensors."""

import numpy as np
import torch
from torch import Tensor

from gatedffn_kernels import backends
from gatedffn_kernels.arrays import FLOATS, Array, dtype_name
from gatedffn_kernels.backends import BackendName
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.spec import NOT_HELD
from gatedffn_kernels.weights import Weights

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Checked:
    def __init__(self, weights: Weights, backend: BackendName) -> None:
        self.spec, self.device, self.backend = weights.spec, weights.device, backend

    def _check_rows(self, x: Tensor) -> None:
        if x.ndim == 0 or x.shape[-1] != self.spec.d_model:
            raise InputError(f"x has shape {list(x.shape)}, but its last axis must be d_model = {self.spec.d_model}")
        if x.device != self.device:
            raise InputError(f"x is on {x.device}, but the weights are on {self.device}")
        if x.dtype not in FLOATS or (x.dtype == torch.float64 and self.backend != "torch"):
            raise InputError(
                f"x is {dtype_name(x.dtype)}, but must be float32, bfloat16 or float16 (float64 needs backend='torch')"
            )


class CheckedFFN(Checked):
    def __init__(self, weights: Weights, backend: BackendName) -> None:
        super().__init__(weights, backend)
        self.kernel = backends.load(backend).FFN(weights)

    def run(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        self._check_rows(x)
        spec = self.spec
        if x.numel() == 0:
            return tuple(x.new_empty(*x.shape[:-1], width) for width in (spec.d_out, spec.d_ff)[: 1 + hidden])
        if x.ndim == 2:
            return self.kernel(x.contiguous(), hidden)
        outputs = self.kernel(x.reshape(-1, spec.d_model).contiguous(), hidden)
        return tuple(each.view(*x.shape[:-1], -1) for each in outputs)


class CheckedExperts(Checked):
    def __init__(self, weights: Weights, backend: BackendName) -> None:
        super().__init__(weights, backend)
        self.kernel = backends.load(backend).Experts(weights)
        self._slots = np.array(self.spec.slot_table(), np.int32)
        self._device_slots = torch.from_numpy(self._slots).to(self.device)

    def run(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        self._check_rows(x)
        self._check_routes(x, expert_ids, expert_weights)
        if expert_ids.numel() == 0:
            return x.new_zeros(*x.shape[:-1], self.spec.d_out)
        if x.ndim != 2:
            flat = (each.reshape(-1, each.shape[-1]) for each in (x, expert_ids, expert_weights))
            return self.run(*flat).view(*x.shape[:-1], -1)
        if x.is_cpu:
            slots = self._checked_slots(expert_ids.numpy())
        else:
            slots = self._device_slots.take((expert_ids.long() + 2).clamp_(0, len(self._slots) - 1)).contiguous()
            not_held = slots == NOT_HELD
            slots, expert_weights = slots.masked_fill(not_held, 0), expert_weights.masked_fill(not_held, torch.nan)
        expert_weights = expert_weights.double() if x.dtype == torch.float64 else expert_weights.float()
        return self.kernel(x.contiguous(), slots, expert_weights.contiguous())

    def _checked_slots(self, ids: Array) -> Tensor:
        """In NumPy, whose calls cost a fraction of torch's."""
        slots = self._slots.take(np.add(ids, 2, dtype=np.int64), mode="clip")
        if slots.min() == NOT_HELD:
            wrong = ids[slots == NOT_HELD][0]
            raise InputError(f"expert_ids holds {wrong}, which is neither −1 nor the id of an expert that is held")
        return torch.from_numpy(slots)

    def _check_routes(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
            wanted = ", ".join(map(str, (*x.shape[:-1], "k")))
            raise InputError(f"expert_ids has shape {list(ids.shape)}, but x needs [{wanted}]")
        if weights.shape != ids.shape:
            raise InputError(f"expert_weights has shape {list(weights.shape)}, but expert_ids has {list(ids.shape)}")
        for name, tensor, dtypes in (("expert_ids", ids, INTEGERS), ("expert_weights", weights, FLOATS)):
            if tensor.dtype not in dtypes:
                allowed = ", ".join(map(dtype_name, dtypes))
                raise InputError(f"{name} is {dtype_name(tensor.dtype)}, but must be one of {allowed}")
            if tensor.device != self.device:
                raise InputError(f"{name} is on {tensor.device}, but the weights are on {self.device}")
