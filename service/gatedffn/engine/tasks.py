"""Activations and posted weights, cut into short steps so that other work runs between them."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatedffn.codecs import FLOATS
from gatedffn.engine.device import Device
from gatedffn.jobs import TensorRef, TensorsJob
from gatedffn_kernels import Weights, backends, eager, softmax
from gatedffn_kernels.activations import PARAMETERS
from gatedffn_kernels.arrays import to_tensor
from gatedffn_kernels.elementwise import Evaluation
from gatedffn_kernels.spec import CLAMP_OPTIONS, Clamps, spec_of

Tensors = dict[str, Tensor]

STEP_ELEMENTS = 1 << 19
STEP_SCRATCH_BYTES = 128 << 20


class Task(NamedTuple):
    steps: Sequence[Any]  # at least one; they may run at once, and in any order
    run: Callable[[Any], None]


def plan(job: TensorsJob, memory: memoryview, device: Device) -> Task:
    """Checks the job, but computes nothing."""

    def view(ref: TensorRef) -> Tensor:
        return to_tensor(np.ndarray(ref.shape, FLOATS[ref.dtype], memory, ref.offset))

    inputs, outputs = ({name: view(ref) for name, ref in refs.items()} for refs in (job.inputs, job.outputs))
    options: dict[str, Any] = {**job.options, **{name: inputs.pop(name) for name in PARAMETERS if name in inputs}}
    planner = _posted_ffn if job.is_ffn else _softmax if job.function == "softmax" else _elementwise
    return planner(job.function, inputs, outputs, options, device)


def _posted_ffn(variant: str, inputs: Tensors, outputs: Tensors, options: dict[str, Any], device: Device) -> Task:
    x = inputs.pop("x")
    spec = spec_of({name: each.shape for name, each in inputs.items()}, variant)
    row_bytes = 8 * (spec.d_model + 3 * spec.d_ff + spec.d_out)  # at worst: gate, up and hidden in float64
    rows = max(1, min(device.max_rows, STEP_SCRATCH_BYTES // row_bytes))

    @cache
    def kernel() -> Callable[[Tensor, bool], Sequence[Tensor]]:
        """Weights that serve one request are not worth packing, nor on a GPU worth compiling for."""
        alpha, beta = map(options.get, PARAMETERS)
        clamps = Clamps.of(*map(options.get, CLAMP_OPTIONS))
        weights = Weights.named(inputs, variant, alpha, beta, clamps)
        backend = "torch" if weights.has_float64 or x.dtype == torch.float64 else device.backend
        if backend == "cpu":
            from gatedffn_kernels import cpu

            return cpu.FFN(weights, packed=False)
        return eager.FFN(weights.to(device.torch), backends.load(backend).elementwise)

    def run(start: int) -> None:
        ffn = kernel()
        if len(x):
            results = ffn(x[start : start + rows].to(device.torch), len(outputs) > 1)
            for output, result in zip(outputs.values(), results, strict=True):
                output.view(len(x), -1)[start : start + rows] = result

    return Task(range(0, len(x) or 1, rows), run)


def _elementwise(name: str, inputs: Tensors, outputs: Tensors, options: dict[str, Any], device: Device) -> Task:
    operands, settings = list(map(inputs.get, ("x", "up", "grad"))), list(map(options.get, PARAMETERS + CLAMP_OPTIONS))

    def evaluation(tensors: Iterable[Tensor | None]) -> Evaluation:
        arguments: list[Any] = [*tensors, name, *settings, device.backend]
        return Evaluation(*arguments)

    parameter = evaluation(operands).p
    channels, is_cut = parameter.numel(), inputs["x"].numel() > STEP_ELEMENTS
    rows = max(1, STEP_ELEMENTS // max(1, channels))
    learned = next((outputs.pop(f"d{each}") for each in PARAMETERS if f"d{each}" in outputs), None)
    total, lock = torch.zeros_like(parameter), threading.Lock()  # the steps' sums may cancel, so it stays in float64

    def run(start: int) -> None:
        def cut(tensor: Tensor) -> Tensor:
            return tensor.view(-1, channels)[start : start + rows] if is_cut else tensor

        step = evaluation(None if each is None else cut(each).to(device.torch) for each in operands)
        results = [step.value(), *(step.input_gradients() if len(outputs) > 1 else ())]
        for output, result in zip(outputs.values(), results, strict=True):
            cut(output).copy_(result)
        if learned is not None and (part := step.parameter_gradient()) is not None:
            with lock:
                learned.copy_(total.add_(part.cpu()))

    return Task(range(0, inputs["x"].numel() // channels, rows) if is_cut else [0], run)


def _softmax(_: str, inputs: Tensors, outputs: Tensors, options: dict[str, Any], device: Device) -> Task:
    axis, sizes = options.get("axis", -1), inputs["x"].shape
    softmax.check(axis=axis, **inputs)
    if not inputs["x"].numel():
        return Task([None], lambda _: None)
    axis %= len(sizes)
    outer, length, inner = shape = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
    width = max(1, STEP_ELEMENTS // length)  # how many softmaxes a step takes
    height = max(1, width // inner)

    def run(corner: tuple[int, int]) -> None:
        def cut(tensor: Tensor) -> Tensor:
            return tensor.view(shape)[corner[0] : corner[0] + height, :, corner[1] : corner[1] + width]

        operands = {key: cut(each).to(device.torch) for key, each in inputs.items()}
        cut(outputs["y"]).copy_(softmax.softmax(operands["x"], 1, backend=device.backend))
        if "dx" in outputs:
            cut(outputs["dx"]).copy_(softmax.softmax_dx(operands["x"], operands["grad"], 1, backend=device.backend))

    return Task(list(product(range(0, outer, height), range(0, inner, width))), run)
