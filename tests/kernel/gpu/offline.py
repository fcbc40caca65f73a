"""Compiles the kernels for an architecture with no GPU or driver, and prints what it finds as JSON.

    python offline.py ARCH tiles|variants|compilations

It is a process of its own because Triton settles on the interpreter or the compiler as it is imported. Launches go
through Triton's own argument binding to a driver that does nothing, so the code is specialised as a GPU's would be.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gatedffn_kernels import ACTIVATIONS, Weights
from gatedffn_kernels.gpu import FFN, elementwise, launch, warm_up
from gatedffn_kernels.gpu.ffn import Plan
from gatedffn_kernels.gpu.matmul import activate_product, add_splits, project
from gatedffn_kernels.gpu.pointwise import pointwise
from gatedffn_kernels.gpu.tiles import Gpu, product_of, tiles_for

F32, F16, BF16, INT8 = torch.float32, torch.float16, torch.bfloat16, torch.int8
# (rows, weights): the pair of each product that needs the most registers and shared memory.
OPERANDS = {"direct": (BF16, BF16), "int8": (BF16, INT8), "pieces": (F32, BF16), "wide": (F32, F32)}
OTHER_OPERANDS = [(F16, F16), (F16, INT8), (F32, INT8), (F32, F16), (F16, BF16), (BF16, F16), (F16, F32), (BF16, F32)]


class IdleDriver:
    def __init__(self, arch):
        self.target = GPUTarget("cuda", arch, 32)
        self.launched = None
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 30},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target

    def launcher_cls(self, source, metadata):
        return lambda *_: setattr(self, "launched", metadata.hash)


def block(dtype, activation="swiglu", d_model=64, d_ff=64, biases=False, gated=True):
    shapes = {"w_up": (d_model, d_ff), "w_down": (d_ff, d_model)} | ({"w_gate": (d_model, d_ff)} if gated else {})
    if biases:
        shapes |= {"b_up": (d_ff,), "b_down": (d_model,)}
    tensors = {name: torch.ones(shape, dtype=BF16 if dtype == INT8 else dtype) for name, shape in shapes.items()}
    weights = Weights.named(tensors, activation, alpha=0.25 if activation == "prelu" else None)
    return weights.quantized() if dtype == INT8 else weights


def compiled():
    functions = (project, add_splits, activate_product, pointwise)
    return [kernel for each in functions for kernel in each.device_caches[0][0].values()]


def describe(driver):
    """The kernel that was launched last."""
    (kernel,) = (each for each in compiled() if each.metadata.hash == driver.launched)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "reads_registers": bool(re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", kernel.asm["ptx"])),
        "runs_on": bool(re.search(r"wgmma\.wait_group\S+ [1-9]", kernel.asm["ptx"])),
        "instructions": sorted(set(re.findall(r"^\s*(?:@!?%\w+ )?([a-z][\w.:]+)", kernel.asm["ptx"], re.MULTILINE))),
    }


def describe_tile(driver, tile, x_dtype, w_dtype, **options):
    ffn, plan = FFN(block(w_dtype, **options), Gpu((tile,), 1)), Plan(tile, tile, 1)
    if tile.step == "up":
        ffn.project_up(torch.ones(1, 64, dtype=x_dtype), plan)
    else:
        ffn.project_down(torch.ones(1, 64, dtype=F32 if tile.in_pieces else x_dtype), plan, x_dtype)
    return {"tile": asdict(tile), "case": f"{x_dtype} on {w_dtype} {options}", **describe(driver)}


def compiled_by(action):
    before = len(compiled())
    action()
    return len(compiled()) - before


def every_row_count(ffn):
    for rows in (2, 15, 16, 17, 33, 100, 129, 300, 1000, 4097, 9000):
        ffn(torch.empty(rows, ffn.spec.d_model, dtype=BF16), False)
    ffn(torch.empty(1 + ffn.spec.d_model, dtype=BF16)[None, 1:], True)  # not aligned


def every_elementwise_call():
    for activation in ACTIVATIONS:
        for dtype, size in ((F32, 1), (F16, 4096), (BF16, 77)):
            x = torch.empty(size + 1, dtype=dtype)[1:]
            elementwise(activation.value, x, torch.zeros((), dtype=torch.float64), [x])
            elementwise(activation.derivative, x, torch.zeros(size + 1, dtype=torch.float64)[1:], [x, x])


def report_tiles(driver):
    return [describe_tile(driver, tile, *OPERANDS[tile.product]) for tile in tiles_for(driver.target.arch)]


def report_variants(driver):
    """The other dtypes and the other activations, each on its largest tile."""
    largest = {(tile.product, tile.step): tile for tile in tiles_for(driver.target.arch)}
    found = [
        describe_tile(driver, largest[product_of(*pair), step], *pair)
        for pair, step in product(OTHER_OPERANDS, ("up", "down"))
    ]
    for activation, gated in product(ACTIVATIONS, (True, False)):
        options = {"activation": activation.name, "biases": True, "gated": gated}
        found.append(describe_tile(driver, largest["direct", "up"], BF16, BF16, **options))
    return found


def report_compilations(driver):
    ffn = FFN(block(BF16, d_model=130, d_ff=2000, biases=True), Gpu(tiles_for(driver.target.arch), 132))
    tiles = tuple(replace(tile, cublas=1) for tile in ffn.gpu.tiles)
    on_cublas = FFN(block(BF16), Gpu(tiles, 132))
    on_cublas(torch.empty(1, 64, dtype=BF16), False)
    return {
        "after cuBLAS": describe(driver),
        "other row counts on cuBLAS": compiled_by(lambda: every_row_count(on_cublas)),
        "first call": compiled_by(lambda: ffn(torch.empty(1, 130, dtype=BF16), False)),
        "other row counts": compiled_by(lambda: every_row_count(ffn)),
        "warm-up": compiled_by(lambda: warm_up(torch.device("cpu"))),
        "elementwise calls": compiled_by(every_elementwise_call),
        "last elementwise kernel": describe(driver),
    }


if __name__ == "__main__":
    driver = IdleDriver(int(sys.argv[1]))
    triton.runtime.driver.set_active(driver)
    launch.on = lambda device: nullcontext()
    reports = {"tiles": report_tiles, "variants": report_variants, "compilations": report_compilations}
    print(json.dumps(reports[sys.argv[2]](driver)))
