"""Quantised checkpoints whose tensors are written, and read back, by other people's libraries.

A writer takes a float32 weight [out, in]. It gives its tensors by what follows the module's name, and the weight that
they stand for in float64.
"""

import json
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.maths import random_rows


@dataclass(frozen=True)
class Layout:
    settings: dict  # the quantization_config
    write: object
    format: str


def random_weight(d_out, d_in, seed):
    """Its rows and columns differ in size, so that a scale in the wrong place shows."""
    sizes = random_rows(d_out, 1, seed=seed + 1).mul(0.5).exp() * random_rows(d_in, seed=seed + 2).mul(0.5).exp()
    return random_rows(d_out, d_in, seed=seed) * sizes / d_in**0.5


def unquantized(weight):
    return {".weight": weight.bfloat16()}, weight.bfloat16().double()


def fp8(block=(128, 128), scale_fmt="float"):
    """transformers takes whole blocks only, so the weight is padded for it, and the edge blocks are then cut short."""

    def write(weight):
        d_out, d_in = weight.shape
        config = SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
        padded = F.pad(weight, (0, -d_in % block[1], 0, -d_out % block[0])) if block else weight
        codes, scales = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({".weight": padded}).values()
        exact = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float64)
        return {".weight": codes[:d_out, :d_in], ".weight_scale_inv": scales}, exact[:d_out, :d_in]

    settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block, "scale_fmt": scale_fmt}
    return Layout({"quant_method": "fp8", **settings}, write, "fp8")


def _write_mxfp4(weight):
    scales, packed = to_mx(weight, torch.float4_e2m1fn_x2, 32)
    blocks, scales = packed.view(torch.uint8).view(len(weight), -1, 16), scales.view(torch.uint8).view(len(weight), -1)
    exact = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float64)[0].T
    return {"_blocks": blocks, "_scales": scales}, exact


def _write_deepseek_fp4(weight):
    tensors, _ = _write_mxfp4(weight)
    codes, scales = tensors["_blocks"].flatten(1).view(torch.int8), tensors["_scales"].view(torch.float8_e8m0fnu)
    return {".weight": codes, ".scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float64)


def _write_modelopt_nvfp4(weight):
    tensor = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))
    tensors = {".weight": tensor.qdata, ".weight_scale": tensor.scale, ".weight_scale_2": tensor.per_tensor_scale}
    return tensors | {".input_scale": torch.tensor(0.3)}, tensor.dequantize(torch.float32).double()


def _write_modelopt_fp8(weight):
    tensors, exact = fp8(None).write(weight)
    return {".weight": tensors[".weight"], ".weight_scale": tensors[".weight_scale_inv"].view(())}, exact


MXFP4 = Layout({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, _write_mxfp4, "mxfp4")
DEEPSEEK_FP4 = Layout(fp8(scale_fmt="ue8m0").settings, _write_deepseek_fp4, "mxfp4")
MODELOPT_NVFP4 = Layout({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _write_modelopt_nvfp4, "nvfp4")
MODELOPT_FP8 = Layout({"quant_method": "modelopt", "quant_algo": "FP8"}, _write_modelopt_fp8, "fp8")


def calibrate(weight, args):
    """Scales and zero points from each block's least and greatest weight."""
    (d_out, d_in), tensors = weight.shape, {}
    rows, columns = args.block_structure or {"tensor": weight.shape}.get(args.strategy, (1, args.group_size or d_in))
    blocks = F.pad(weight, (0, -d_in % columns, 0, -d_out % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    if args.strategy == "tensor_group":
        tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, tensors.get("weight_global_scale"))
    if args.strategy == "tensor":
        scale, zero = scale.view(1), zero.view(1)
    return tensors | {"weight_scale": scale, "weight_zero_point": zero}


def compressed(name, format, targets=("Linear",), **weights):
    """By compressed-tensors' compressor of this name."""
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=list(targets), weights=args, format=name)
    compressor = BaseCompressor.get_value_from_registry(name)

    def write(weight):
        tensors = compressor.compress({"weight": weight} | calibrate(weight, args), scheme)
        if format == "nvfp4":  # which the compressor would round to bfloat16
            codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float64)
            exact = dequantize(
                codes, tensors["weight_scale"].double(), None, args, None, tensors["weight_global_scale"]
            )
        else:
            exact = compressor.decompress(tensors, scheme)["weight"]
        return {f".{key}": tensor for key, tensor in tensors.items()}, exact.double()

    group = scheme.model_dump(mode="json")
    return Layout({"quant_method": "compressed-tensors", "format": name, "config_groups": {"0": group}}, write, format)


CT_INT4 = compressed("pack-quantized", "int4", num_bits=4, group_size=32)
CT_NVFP4 = compressed(
    "nvfp4-pack-quantized",
    "nvfp4",
    num_bits=4,
    type="float",
    strategy="tensor_group",
    group_size=16,
    scale_dtype=torch.float8_e4m3fn,
)


def rounded_in_groups(weight, bits, size, symmetric, order):
    """Signed codes, scales and zero points, and what they stand for. Each group is `size` entries of `order`."""
    args = QuantizationArgs(num_bits=bits, group_size=size, symmetric=symmetric)
    padded = F.pad(weight[:, order], (0, -len(order) % size))
    scale, zero = calibrate(padded, args).values()
    scale = scale.half().float()
    codes = quantize(padded, scale, zero, args, torch.int8)
    back = order.argsort()
    return codes[:, back], scale, zero, dequantize(codes, scale.double(), zero, args)[:, back]


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    """compressed-tensors rounds the weights, and packs them along the axes that GPTQ does."""
    settings = {"quant_method": "gptq", **locals()}

    def write(weight):
        d_in = weight.shape[1]
        size, order = group_size if group_size > 0 else d_in, torch.arange(d_in)
        if desc_act:
            order = weight.square().sum(0).argsort()
        codes, scale, zero, exact = rounded_in_groups(weight, bits, size, sym, order)
        if checkpoint_format == "gptq":
            zero = torch.where(zero == -(1 << bits - 1), (1 << bits - 1) - 1, zero - 1)
        tensors = {".qweight": pack_to_int32(codes.T, bits, packed_dim=0), ".qzeros": pack_to_int32(zero.T, bits)}
        return tensors | {".scales": scale.T.half(), ".g_idx": (order.argsort() // size).int()}, exact

    return Layout(settings, write, f"int{bits}")


def _write_awq(size, weight):
    """Random bits, which compressed-tensors' reader of AutoAWQ's layout gives a meaning."""
    (d_out, d_in), generator = weight.shape, torch.Generator().manual_seed(int(weight.abs().sum() * 1000))
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, generator=generator)
    scales = (weight.T.unflatten(0, (-1, size)).abs().amax(1) / 15).half()
    tensors = {".qweight": words((d_in, d_out // 8)), ".qzeros": words((d_in // size, d_out // 8)), ".scales": scales}
    converter = AutoAWQConverter(group_size=size)
    converted = {name[2:]: each for name, each in converter.process({f"m{k}": v for k, v in tensors.items()}).items()}
    (scheme,) = converter.update_config(None).config_groups.values()
    converted["weight_scale"] = converted["weight_scale"].double()
    return tensors, BaseCompressor.get_value_from_registry(scheme.format).decompress(converted, scheme)["weight"]


def awq(group_size=32):
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return Layout(settings, partial(_write_awq, group_size), "int4")


def save_checkpoint(folder, tensors, **config):
    """A checkpoint of one layer, which holds nothing but its FFN."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 1, **config}))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def write_ffn(prefix, writers, d_model, d_ff, seed=0, names=("gate_proj", "up_proj", "down_proj")):
    """The tensors of a gated FFN, and the w_gate, w_up and w_down that they stand for. One writer may do all three."""
    tensors, exact = {}, {}
    writers = writers if isinstance(writers, tuple) else (writers,) * 3
    for index, (role, name, write) in enumerate(zip(("gate", "up", "down"), names, writers, strict=True)):
        shape = (d_model, d_ff) if role == "down" else (d_ff, d_model)
        parts, weight = write(random_weight(*shape, seed=10 * seed + 3 * index))
        tensors |= {f"{prefix}.{name}{ending}": tensor for ending, tensor in parts.items()}
        exact[f"w_{role}"] = weight.T
    return tensors, exact
