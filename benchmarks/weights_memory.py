"""An engine's resident and peak memory, beside the stored size of the weights that it serves.

python -m benchmarks.weights_memory
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.processes import gatedffn, status_bytes
from benchmarks.timing import table
from gatedffn.client import Client

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS, EXPERTS, D_MODEL, D_FF = 6, 32, 2048, 768
ROWS, TOP_K = 24, 8
HEADER = ("source", "weights, MiB", "fixed, MiB", "resident over the weights", "peak over resident, in layers")
LEGEND = f"""\
"Fixed" is the resident memory of an engine that serves one expert of the same source, and is taken off the other \
columns. "Resident" is read once every module has had a request of {ROWS} rows. "Peak" is the high-water mark since \
the engine started. With `--quantize`, the weights and a layer are counted at their quantised size. The FP8 and \
GPTQ checkpoints are {LAYERS} layers of {EXPERTS} experts of {D_MODEL}×{D_FF}, with random codes."""


def _fp8(d_in: int, d_out: int) -> dict[str, Tensor]:
    codes = torch.randint(120, (d_out, d_in), dtype=torch.uint8).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.full((d_out // 128, d_in // 128), 1e-4)}


def _gptq(d_in: int, d_out: int) -> dict[str, Tensor]:
    return {
        "qweight": torch.randint(2**31, (d_in // 8, d_out), dtype=torch.int32),
        "qzeros": torch.full((d_in // 128, d_out // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.full((d_in // 128, d_out), 1e-3, dtype=torch.float16),
    }


CHECKPOINTS = {  # the layout's tensors and its `quantization_config`
    "block FP8": (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "GPTQ": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}),
}


def lines() -> Iterator[tuple[str, ...]]:
    yield _line("Granite 3.1 1B-A400M", GRANITE)
    yield _line("the same, `--quantize int4`", GRANITE, "--quantize=int4")
    for label, (layout, quantization) in CHECKPOINTS.items():
        with tempfile.TemporaryDirectory() as folder:
            stored = _write(Path(folder), layout, quantization)
            yield _line(label, folder, stored=stored)


def _line(label: str, *arguments: str, stored: int | None = None) -> tuple[str, ...]:
    fixed = min(_measure(*arguments, "--only=*.0.*.experts.0")[0] for _ in range(2))  # the first may have to compile
    resident, peak, sizes = _measure(*arguments)
    stored = stored or sum(sizes)
    ratios = f"{(resident - fixed) / stored:.2f}×", f"{(peak - resident) / (stored / len(sizes)):.1f}"
    return label, f"{stored >> 20:,}", f"{fixed >> 20:,}", *ratios


def _measure(*arguments: str) -> tuple[int, int, list[int]]:
    """The engine's resident bytes, their peak, and each module's bytes."""
    with gatedffn(*arguments, "--device=cpu", "--workers=1") as server, Client(server.url) as client:
        modules = client.modules()
        for each in modules:
            ids = np.arange(ROWS * TOP_K).reshape(ROWS, TOP_K) % len(each["expert_ids"])
            x, weights = np.ones((ROWS, each["d_model"]), np.float32), np.ones(ids.shape, np.float32)
            client.ffn(x, module=each["name"], expert_ids=ids, expert_weights=weights)
        (engine,) = server.children("engine")
        return status_bytes(engine, "VmRSS"), status_bytes(engine, "VmHWM"), [each["bytes"] for each in modules]


def _write(folder: Path, layout: Callable[[int, int], dict[str, Tensor]], quantization: dict[str, object]) -> int:
    """A checkpoint of Qwen3's mixtures alone. It gives the bytes of its tensors."""
    sizes = {"hidden_size": D_MODEL, "moe_intermediate_size": D_FF, "num_experts": EXPERTS, "num_hidden_layers": LAYERS}
    config = {"model_type": "qwen3_moe", "hidden_act": "silu", **sizes, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    roles = {"gate": layout(D_MODEL, D_FF), "up": layout(D_MODEL, D_FF), "down": layout(D_FF, D_MODEL)}
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{role}_proj.{name}": tensor.clone()
        for layer, expert, role in product(range(LAYERS), range(EXPERTS), roles)
        for name, tensor in roles[role].items()
    }
    save_file(tensors, folder / "model.safetensors")
    return sum(each.nbytes for each in tensors.values())


if __name__ == "__main__":
    print(f"{table(HEADER, lines())}\n\n{LEGEND}")
