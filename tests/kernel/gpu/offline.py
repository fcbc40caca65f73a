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
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gatedffn_kernels import ACTIVATIONS, Weights
from gatedffn_kernels.gpu import FFN, Experts, dense, elementwise, experts, launch, warm_up
from gatedffn_kernels.gpu.dense_kernels import activate_product, add_splits, project
from gatedffn_kernels.gpu.experts_kernels import add_picks, project_experts, sort_pairs
from gatedffn_kernels.gpu.packing import PackedWeights
from gatedffn_kernels.gpu.pointwise import pointwise
from gatedffn_kernels.gpu.tiles import Gpu, product_of, tiles_for
from gatedffn_kernels.spec import NO_CLAMPS, Clamps

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# (rows, weights): the pair of each product that needs the most registers and shared memory.
OPERANDS = {
    "direct": (BF16, "bfloat16"),
    "8bit": (BF16, "fp8"),
    "4bit": (BF16, "nvfp4"),
    "pieces": (F32, "bfloat16"),
    "wide": (F32, "float32"),
}
OTHER_OPERANDS = [
    *((F16, each) for each in ("float16", "bfloat16", "float32", "int8", "mxfp4")),
    *((F32, each) for each in ("float16", "int8", "int4", "mxfp4")),
    *((BF16, each) for each in ("float16", "float32", "int4")),
]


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


def layer(format, activation="swiglu", d_model=64, d_ff=64, biases=False, gated=True, clamps=NO_CLAMPS, held=0):
    shapes = {"w_up": (d_model, d_ff), "w_down": (d_ff, d_model)} | ({"w_gate": (d_model, d_ff)} if gated else {})
    if biases:
        shapes |= {"b_up": (d_ff,), "b_down": (d_model,)}
    dtype, first = getattr(torch, format) if "float" in format else BF16, [held] if held else []
    tensors = {name: torch.ones(*first, *shape, dtype=dtype) for name, shape in shapes.items()}
    alpha = 0.25 if activation == "prelu" else None
    weights = Weights.named(tensors, activation, alpha, clamps=clamps, stacked=bool(held))
    return PackedWeights.of(weights if "float" in format else weights.quantized(format))


def compiled():
    functions = (project, add_splits, activate_product, sort_pairs, project_experts, add_picks, pointwise)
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


def describe_tile(driver, tile, dtype, format, **options):
    tile, is_up = tile._replace(cublas=0), tile.projection.endswith("up")
    x = torch.ones(1, 256, dtype=F32 if tile.in_pieces and not is_up else dtype)
    options |= {"d_model": 256, "d_ff": 256}
    if tile.projection.startswith("experts"):
        plan = experts.Plan(layer(format, held=2, **options), dtype, tile, tile)
        plan._sort = plan._add = lambda *_, **__: None
        setattr(plan, "down" if is_up else "up", Skipped(tile))
        plan(x.to(dtype), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    else:
        plan = dense.Plan(layer(format, **options), dtype, 1, tile, tile, 1)
        (plan.project_up if is_up else plan.project_down)(x)
    return {"tile": tile._asdict(), "case": f"{dtype} on {format} {options}", **describe(driver)}


class Skipped:
    """Stands in for a projection that is not to be compiled."""

    def __init__(self, tile):
        self.tile = tile

    def __call__(self, *_, **__):
        pass


def compiled_by(action):
    before = len(compiled())
    action()
    return len(compiled()) - before


def every_row_count(ffn):
    d_model = ffn.weights.spec.d_model
    for rows in (2, 15, 16, 17, 33, 100, 129, 300, 1000, 4097, 9000):
        ffn(torch.empty(rows, d_model, dtype=BF16), False)
    ffn(torch.empty(1 + d_model, dtype=BF16)[None, 1:], True)  # not aligned


def route(mixture, rows, picks, offset=0):
    x, slots = torch.empty(rows, 128, dtype=BF16), torch.zeros(offset + rows * picks, dtype=torch.int32)
    mixture(x, slots[offset:].view(rows, picks), slots.float()[offset:].view(rows, picks))


def every_routing(mixture):
    for rows, picks, offset in product((1, 2, 16, 100, 3000), (1, 3, 16), (0, 1)):
        route(mixture, rows, picks, offset)


def every_elementwise_call():
    for activation in ACTIVATIONS:
        for dtype, size in ((F32, 1), (F16, 4096), (BF16, 77)):
            x = torch.empty(size + 1, dtype=dtype)[1:]
            elementwise(activation.value, x, torch.zeros((), dtype=torch.float64), [x])
            elementwise(activation.derivative, x, torch.zeros(size + 1, dtype=torch.float64)[1:], [x, x])


def report_tiles(driver):
    """A tile that serves both projections is compiled for up alone, whose epilogue needs more."""
    tiles = tiles_for(driver.target.arch)
    ups = {tile._replace(projection=tile.projection.replace("up", "down")) for tile in tiles if "up" in tile.projection}
    return [describe_tile(driver, tile, *OPERANDS[tile.product]) for tile in tiles if tile not in ups]


def report_variants(driver):
    """The other dtypes, formats and activations, each on its largest tile."""
    largest = {(tile.product, tile.projection): tile for tile in tiles_for(driver.target.arch)}
    found = [
        describe_tile(driver, largest[product_of(dtype, layer(format).up), "up"], dtype, format)
        for dtype, format in OTHER_OPERANDS
    ]
    for activation, gated in product(ACTIVATIONS, (True, False)):
        clamps = Clamps(7, up_offset=1) if gated else NO_CLAMPS
        options = {"activation": activation.name, "biases": True, "gated": gated, "clamps": clamps}
        found.append(describe_tile(driver, largest["direct", "up"], BF16, "bfloat16", **options))
    return found


def report_compilations(driver):
    gpu = Gpu(tiles_for(driver.target.arch), 132)
    ffn = FFN(layer("bfloat16", d_model=130, d_ff=2000, biases=True), gpu)
    mixture = Experts(layer("bfloat16", d_model=128, d_ff=128, held=2), gpu)
    on_cublas = FFN(layer("bfloat16"), Gpu(tuple(tile._replace(cublas=1) for tile in gpu.tiles), 132))
    on_cublas(torch.empty(1, 64, dtype=BF16), False)
    return {
        "after cuBLAS": describe(driver),
        "other row counts on cuBLAS": compiled_by(lambda: every_row_count(on_cublas)),
        "first call": compiled_by(lambda: ffn(torch.empty(1, 130, dtype=BF16), False)),
        "other row counts": compiled_by(lambda: every_row_count(ffn)),
        "first routing": compiled_by(lambda: route(mixture, 1, 1)),
        "other routings": compiled_by(lambda: every_routing(mixture)),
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
