import pytest
import torch
from safetensors.torch import load_file

from gatedffn.client import Client
from support import quantized
from support.checkpoints import edit_config, edit_tensors, tiny_model, write_checkpoint
from support.offloading import REFUSED, REPLACEABLE, WIDE
from support.server import serving

KEY = "offload-key"


def write_quantized(root, name, model_type, settings, quantize, **config):
    """A quantised checkpoint, and beside it a plain one of the weights that another library says it stands for."""
    stored, exact = (write_checkpoint(root / each, model_type, **WIDE, **config) for each in (name, f"exact-{name}"))
    for tensor_name, tensor in load_file(stored / "model.safetensors").items():
        if written := quantize(tensor_name, tensor):
            edit_tensors(stored / "model.safetensors", {tensor_name: None} | written[0])
            edit_tensors(exact / "model.safetensors", {tensor_name: written[1].float().contiguous()})
    edit_config(stored, quantization_config=settings)


def experts_in_mxfp4(name, tensor):
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        parts, exact = zip(*(quantized.MXFP4.write(expert.T.contiguous()) for expert in tensor), strict=True)
        return {name + end: torch.stack([each[end] for each in parts]) for end in parts[0]}, torch.stack(exact).mT
    return None


def projections_in_fp8(name, tensor):
    if name.endswith("_proj.weight"):
        parts, exact = quantized.fp8((32, 32)).write(tensor)
        return {name.removesuffix(".weight") + end: each.contiguous() for end, each in parts.items()}, exact
    return None


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """No two have the same FFN weights, though several have the same names and shapes."""
    root = tmp_path_factory.mktemp("models")
    for number, model_type in enumerate((*REPLACEABLE, *REFUSED)):
        write_checkpoint(root / model_type, model_type, d_ff=24 + 8 * number)
    write_checkpoint(root / "headless", "gpt_neox", head=False)
    write_checkpoint(root / "part", "qwen2", d_ff=40, num_hidden_layers=3)
    write_checkpoint(root / "split", "olmoe")
    tuned = tiny_model("llama")
    tuned.model.layers[1].mlp.up_proj.weight.data *= 1.001
    tuned.save_pretrained(root / "fine.tuned")
    loud = tiny_model("t5", d_ff=41)
    loud.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    loud.save_pretrained(root / "loud")
    write_quantized(root, "mxfp4", "gpt_oss", {"quant_method": "mxfp4"}, experts_in_mxfp4)
    write_quantized(root, "fp8", "qwen3_moe", quantized.fp8((32, 32)).settings, projections_in_fp8)
    write_quantized(root, "half", "gpt_oss", {"quant_method": "mxfp4"}, experts_in_mxfp4, swiglu_limit=5.0)
    return root


@pytest.fixture(scope="session")
def server(folders, tmp_path_factory):
    """Of "part" it holds layers 0 and 2, of "half" layer 0, and of "split" experts 0 to 2."""
    sources = [f"{each.name}={each}" for each in sorted(folders.iterdir()) if not each.name.startswith("exact")]
    only = (
        "--only",
        "[!psh]*",
        "--only",
        "headless.*",
        "--only",
        "half.*.0.mlp.*",
        "--only",
        "part.*.[02].mlp",
        "--only",
        "split.*.experts.[0-2]",
    )
    with serving(*sources, *only, "--backend", "torch", "--store", tmp_path_factory.mktemp("store"), key=KEY) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with Client(server.url, KEY) as client:
        yield client


@pytest.fixture(scope="session")
def int8_client(folders):
    """Its server holds all of "part", and of "split" experts 2 and 3."""
    only = ("--only", "*.mlp", "--only", "*.experts.[23]", "--quantize", "int8", "--backend", "torch")
    with serving(folders / "part", f"split={folders / 'split'}", *only) as server, Client(server.url) as client:
        yield client
