"""Each published layout, against the weights that another library reads from the same tensors."""

import json
import subprocess
import sys

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle import fake_quantize
from safetensors.torch import save_file

from gatedffn.loader import find_modules
from gatedffn_kernels.spec import FORMATS
from support import quantized as q
from support.checkpoints import assert_blocks_match, tiny_model
from support.maths import assert_rows_close, expected_ffn, random_rows, random_tensors
from support.server import serving

MLP = "model.layers.0.mlp"
EXPERTS = 3

# With d_model and d_ff, which are no multiples of the block or the group wherever the layout allows that.
DENSE = {
    "fp8 blocks": (q.fp8(), 136, 300),
    "fp8 oblong blocks": (q.fp8((16, 32)), 40, 70),
    "fp8 ue8m0": (q.fp8(scale_fmt="ue8m0"), 136, 200),
    "fp8 per tensor": (q.fp8(None), 24, 37),
    "DeepSeek V4's fp4": (q.DEEPSEEK_FP4, 64, 96),
    "ct fp8 per tensor": (q.compressed("float-quantized", "fp8", type="float", strategy="tensor"), 24, 37),
    "ct fp8 per channel": (q.compressed("float-quantized", "fp8", type="float", strategy="channel"), 24, 37),
    "ct fp8 blocks": (
        q.compressed("float-quantized", "fp8", type="float", strategy="block", block_structure=[16, 32]),
        40,
        70,
    ),
    "ct mxfp8": (q.compressed("mxfp8-quantized", "fp8", type="float", group_size=32, scale_dtype=torch.uint8), 64, 96),
    "ct int8": (q.compressed("int-quantized", "int8", strategy="channel"), 24, 37),
    "ct int8 with zeros": (q.compressed("int-quantized", "int8", strategy="channel", symmetric=False), 24, 37),
    "ct int8 with one zero": (q.compressed("int-quantized", "int8", strategy="tensor", symmetric=False), 24, 37),
    "ct packed int8": (q.compressed("pack-quantized", "int8", strategy="channel"), 22, 37),
    "ct packed int8 groups": (q.compressed("pack-quantized", "int8", group_size=16, symmetric=False), 48, 80),
    "ct int4": (q.CT_INT4, 64, 96),
    "ct int4 with zeros": (q.compressed("pack-quantized", "int4", num_bits=4, group_size=32, symmetric=False), 64, 96),
    "ct int4 per channel": (q.compressed("pack-quantized", "int4", num_bits=4, strategy="channel"), 22, 37),
    "ct int4 per channel with zeros": (
        q.compressed("pack-quantized", "int4", num_bits=4, strategy="channel", symmetric=False),
        22,
        37,
    ),
    "ct nvfp4": (q.CT_NVFP4, 48, 80),
    "ct mxfp4": (
        q.compressed("mxfp4-pack-quantized", "mxfp4", num_bits=4, type="float", group_size=32, scale_dtype=torch.uint8),
        64,
        96,
    ),
    "gptq": (q.gptq(), 72, 104),
    "gptq with zeros": (q.gptq(sym=False), 72, 104),
    "gptq v2": (q.gptq(sym=False, checkpoint_format="gptq_v2"), 72, 104),
    "gptq desc_act": (q.gptq(sym=False, desc_act=True), 72, 104),
    "gptq per channel": (q.gptq(group_size=-1, desc_act=True), 72, 104),
    "gptq 8 bits": (q.gptq(8, sym=False, desc_act=True), 72, 104),
    "awq": (q.awq(), 64, 96),
    "modelopt nvfp4": (q.MODELOPT_NVFP4, 48, 80),
    "modelopt fp8": (q.MODELOPT_FP8, 24, 37),
}
LOAD_EACH = """
import sys
from gatedffn.loader import find_modules
from gatedffn.loader.digest import digest

for source in sys.argv[1:]:
    for module in find_modules([source]):
        weights = module.load()
        module.served_shapes("int4"), weights.quantized("int4"), digest(weights)
    assert not {"torch._dynamo", "sympy"} & sys.modules.keys(), source
"""


def load(folder, **options):
    (module,) = find_modules([folder], **options)
    weights = module.load()
    assert (weights.spec, weights.nbytes) == (module.shapes.spec, module.shapes.nbytes)
    assert [each.layout for each in weights.projections] == [each.layout for each in module.shapes.projections]
    return weights


def assert_stands_for(weights, exact):
    """Some of the libraries multiply in float32."""
    for role in ("gate", "up", "down"):
        torch.testing.assert_close(getattr(weights, role).dequantize(), exact[f"w_{role}"], rtol=3e-7, atol=0)


def stacked(write, name, shape, seed, transposed=False):
    """The tensors of one stacked projection, and each expert's weight [in, out]."""
    experts = [write(q.random_weight(*shape, seed + 3 * expert)) for expert in range(EXPERTS)]
    tensors = {}
    for ending in experts[0][0]:
        tensor = torch.stack([parts[ending] for parts, _ in experts])
        bare = {".weight": "", ".weight_scale_inv": "_scale_inv"}.get(ending, ending.replace(".", "_"))
        stored = name + (ending if name.endswith("linear") else bare)  # Granite's stacks are modules of their own
        tensors[stored] = tensor.mT if transposed and tensor.ndim == 3 else tensor
    return tensors, [weight.T for _, weight in experts]


def write_fused(layout, d_model, d_ff):
    """The tensors of Phi-3's FFN, and each projection's weight [out, in]."""
    tensors, exact = {}, {}
    for name, shape in {"gate_up_proj": (2 * d_ff, d_model), "down_proj": (d_model, d_ff)}.items():
        parts, exact[name] = layout.write(q.random_weight(*shape, seed=0))
        tensors |= {f"{MLP}.{name}{ending}": tensor for ending, tensor in parts.items()}
    return tensors, exact


@pytest.mark.parametrize("case", DENSE)
def test_a_dense_ffn_is_loaded_exactly_and_at_its_stored_size(tmp_path, case):
    layout, d_model, d_ff = DENSE[case]
    tensors, exact = q.write_ffn(MLP, layout.write, d_model, d_ff)
    weights = load(q.save_checkpoint(tmp_path, tensors, model_type="llama", quantization_config=layout.settings))
    assert_stands_for(weights, exact)
    assert weights.spec.format == layout.format
    per_output = 5 * (2 * d_ff + d_model)  # for a scale that outputs share, and a zero point in a byte of its own
    assert weights.nbytes <= 1.05 * sum(tensor.nbytes for tensor in tensors.values()) + per_output


@pytest.mark.parametrize("case", ["fp8 blocks", "ct int4 with zeros", "ct nvfp4", "gptq desc_act", "awq"])
def test_experts_that_are_stored_apart_become_one_mixture(tmp_path, case):
    layout, d_model, d_ff = DENSE[case]
    experts = [q.write_ffn(f"{MLP}.experts.{each}", layout.write, d_model, d_ff, each) for each in range(EXPERTS)]
    tensors = {name: tensor for each, _ in experts for name, tensor in each.items()}
    config = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "quantization_config": layout.settings}
    weights = load(q.save_checkpoint(tmp_path, tensors, **config), only=["*.experts.[02]"])
    assert weights.expert_ids == (0, 2)
    for slot, expert in enumerate(weights.expert_ids):
        assert_stands_for(weights.expert(slot), experts[expert][1])


@pytest.mark.parametrize("case", ["fp8 oblong blocks", "gptq desc_act", "awq", "ct nvfp4"])
def test_a_fused_gate_and_up_is_cut_even_inside_a_block(tmp_path, case):
    layout, d_model, d_ff = DENSE[case]
    tensors, exact = write_fused(layout, d_model, d_ff)
    weights = load(q.save_checkpoint(tmp_path, tensors, model_type="phi3", quantization_config=layout.settings))
    w_gate, w_up = exact["gate_up_proj"].T.chunk(2, dim=1)
    assert_stands_for(weights, {"w_gate": w_gate, "w_up": w_up, "w_down": exact["down_proj"].T})


@pytest.mark.parametrize(
    ("model_type", "layout", "transposed"),
    [
        ("qwen3_moe", q.fp8((32, 32)), False),
        ("qwen3_moe", q.fp8(None), False),
        ("qwen3_vl_moe_text", q.fp8((32, 32)), True),
        ("llama4_text", q.MODELOPT_NVFP4, True),
        ("granitemoe", DENSE["ct fp8 per channel"][0], False),
    ],
)
def test_stacked_experts_are_loaded_exactly(tmp_path, model_type, layout, transposed):
    block, *names = {
        "granitemoe": ("block_sparse_moe", "input_linear", "output_linear"),
        "llama4_text": ("feed_forward.experts", "gate_up_proj", "down_proj"),
    }.get(model_type, ("mlp.experts", "gate_up_proj", "down_proj"))
    first, gate_up = stacked(layout.write, f"model.layers.0.{block}.{names[0]}", (160, 48), 0, transposed)
    second, down = stacked(layout.write, f"model.layers.0.{block}.{names[1]}", (48, 80), 50, transposed)
    config = {"model_type": model_type, "hidden_size": 48, "num_experts": EXPERTS, "num_local_experts": EXPERTS}
    folder = q.save_checkpoint(tmp_path, first | second, **config, quantization_config=layout.settings)
    weights = load(folder, only=["*.experts.[12]"])
    for slot, expert in enumerate((1, 2)):
        w_gate, w_up = gate_up[expert].chunk(2, dim=1)
        assert_stands_for(weights.expert(slot), {"w_gate": w_gate, "w_up": w_up, "w_down": down[expert]})


def write_gpt_oss(folder):
    """The folder, and a function for the float64 result of one expert."""
    first, gate_up = stacked(q.MXFP4.write, f"{MLP}.experts.gate_up_proj", (192, 64), 0)
    second, down = stacked(q.MXFP4.write, f"{MLP}.experts.down_proj", (64, 96), 50)
    b_gate_up, b_down = (random_rows(EXPERTS, width, dtype=torch.bfloat16) for width in (192, 64))
    biases = {f"{MLP}.experts.gate_up_proj_bias": b_gate_up, f"{MLP}.experts.down_proj_bias": b_down}

    def expert(index, x):
        both = x.double() @ gate_up[index] + b_gate_up[index]
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return (gate * torch.sigmoid(1.702 * gate) * (up + 1)) @ down[index] + b_down[index]

    config = {"model_type": "gpt_oss", "hidden_size": 64, "num_local_experts": EXPERTS, "swiglu_limit": 7.0}
    return q.save_checkpoint(folder, first | second | biases, **config, quantization_config=q.MXFP4.settings), expert


def test_formats_may_be_mixed_and_some_projections_left_alone(tmp_path):
    by_pattern = q.compressed("pack-quantized", "int8", targets=["re:.*down_proj$"], group_size=32)
    rest = q.compressed("pack-quantized", "int4", num_bits=4, group_size=64)  # which down_proj's shapes would fit too
    groups = {"0": rest.settings["config_groups"]["0"], "1": by_pattern.settings["config_groups"]["0"]}
    settings = rest.settings | {"format": "mixed-precision", "config_groups": groups, "ignore": ["re:.*gate_proj"]}
    tensors, exact = q.write_ffn(MLP, (q.unquantized, rest.write, by_pattern.write), 64, 128)
    del tensors[f"{MLP}.down_proj.weight_shape"]
    weights = load(q.save_checkpoint(tmp_path, tensors, model_type="llama", quantization_config=settings))
    assert weights.spec.format == "bfloat16+int4+int8"
    assert_stands_for(weights, exact)


def test_gptqmodel_may_give_some_modules_other_settings(tmp_path):
    usual, other = q.gptq(), q.gptq(8, 16, sym=False)
    dynamic = {r"-:.*\.gate_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 16, "sym": False}}
    tensors, exact = q.write_ffn(MLP, (q.unquantized, usual.write, other.write), 64, 96)
    settings = usual.settings | {"dynamic": dynamic}
    assert_stands_for(
        load(q.save_checkpoint(tmp_path, tensors, model_type="llama", quantization_config=settings)), exact
    )


def test_a_gptq_zero_point_of_zero_wraps_around(tmp_path):
    layout = q.gptq(sym=False)
    tensors, exact = q.write_ffn(MLP, lambda weight: layout.write(weight.abs()), 32, 64)
    assert tensors[f"{MLP}.up_proj.qzeros"].eq(-1).all()
    folder = q.save_checkpoint(tmp_path, tensors, model_type="llama", quantization_config=layout.settings)
    assert_stands_for(load(folder), exact)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("written", "labelled"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_a_symmetric_gptq_zero_point_is_the_middle_code_whatever_the_format_is_called(
    tmp_path, bits, written, labelled
):
    layout = q.gptq(bits, checkpoint_format=written)
    tensors, exact = q.write_ffn(MLP, layout.write, 32, 64)
    settings = layout.settings | {"checkpoint_format": labelled}
    folder = q.save_checkpoint(tmp_path, tensors, model_type="llama", quantization_config=settings)
    assert_stands_for(load(folder), exact)


def test_an_fp8_scale_may_have_mistrals_name(tmp_path):
    layout = q.fp8(None)
    tensors, exact = q.write_ffn(MLP, layout.write, 32, 64)
    tensors = {name.replace("weight_scale_inv", "qscale_weight"): tensor for name, tensor in tensors.items()}
    folder = q.save_checkpoint(tmp_path, tensors, model_type="llama", quantization_config=layout.settings)
    assert_stands_for(load(folder), exact)


def test_the_biases_that_autogptq_gives_every_layer_are_accepted(tmp_path):
    tensors, exact = q.write_ffn(MLP, q.gptq().write, 32, 64)
    tensors |= {f"{MLP}.{role}_proj.bias": torch.zeros(exact[f"w_{role}"].shape[1]) for role in ("gate", "up", "down")}
    folder = q.save_checkpoint(tmp_path, tensors, model_type="qwen2", quantization_config=q.gptq().settings)
    assert_stands_for(load(folder), exact)


def test_compressed_tensors_may_shuffle_its_groups(tmp_path):
    """As its releases did while they had actorder="group"."""
    layout = q.compressed("pack-quantized", "int4", num_bits=4, group_size=32)
    layout.settings["config_groups"]["0"]["weights"]["actorder"] = "group"

    def write(weight):
        order = weight.square().sum(0).argsort()
        codes, scale, _, exact = q.rounded_in_groups(weight, 4, 32, True, order)
        tensors = {".weight_packed": q.pack_to_int32(codes, 4), ".weight_scale": scale}
        return tensors | {".weight_g_idx": (order.argsort() // 32).int()}, exact

    tensors, exact = q.write_ffn(MLP, write, 64, 96)
    folder = q.save_checkpoint(tmp_path, tensors, model_type="llama", quantization_config=layout.settings)
    assert_stands_for(load(folder), exact)


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8_DYNAMIC", "W8A8"])
def test_a_whole_model_that_compressed_tensors_saved_computes_what_it_does(tmp_path, preset):
    model, expected = (tiny_model("llama", d_ff=32) for _ in range(2))
    scheme = preset_name_to_scheme(preset, ["re:.*mlp.*_proj"])
    scheme.weights.group_size = scheme.weights.group_size and 16
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            scale, zero = q.calibrate(module.weight.data, scheme.weights).values()
            module.weight_scale.data, module.weight_zero_point.data = scale, zero
            expected.get_submodule(name).weight.data = fake_quantize(module.weight.data, scale, zero, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"].endswith("-quantized")
    assert_blocks_match(find_modules([str(tmp_path)]), expected)


def test_no_source_imports_torchs_compiler(tmp_path):
    """It takes 140 MiB, and any arithmetic on the meta device imports it."""
    sources = [f"random:swiglu:32x64{experts}:{format}" for format in FORMATS for experts in ("", "x2")]
    sources.append(write_gpt_oss(tmp_path / "gpt_oss")[0])
    for case, (layout, d_model, d_ff) in DENSE.items():
        mixture = q.write_ffn(f"{MLP}.experts.0", layout.write, d_model, d_ff)[0]
        for model_type, tensors in {"olmoe": mixture, "phi3": write_fused(layout, d_model, d_ff)[0]}.items():
            config = {"model_type": model_type, "quantization_config": layout.settings}
            sources.append(q.save_checkpoint(tmp_path / f"{case}, {model_type}", tensors, **config))
    sources.append(tmp_path / "module.safetensors")
    save_file(random_tensors(8, 16) | {"alpha": torch.rand(16)}, sources[-1], {"activation": "prelu"})
    subprocess.run([sys.executable, "-c", LOAD_EACH, *sources], check=True)


def test_a_server_computes_what_quantised_checkpoints_stand_for(tmp_path):
    layout, d_model, d_ff = DENSE["fp8 blocks"]
    tensors, exact = q.write_ffn(MLP, layout.write, d_model, d_ff)
    dense = q.save_checkpoint(tmp_path / "dense", tensors, model_type="llama", quantization_config=layout.settings)
    mixture, expert = write_gpt_oss(tmp_path / "mixture")
    with serving(dense, mixture) as server:
        listed = {each["name"]: each["format"] for each in server.http.get("/modules").json()["modules"]}
        assert listed == {MLP: "fp8", f"{MLP}.experts": "mxfp4"}

        x = random_rows(5, d_model)
        assert_rows_close(server.compute("/ffn", {"x": x}, module=MLP)["y"], expected_ffn(exact, "silu", x)[0])

        x, ids, weights = 4 * random_rows(5, 64), torch.tensor([[2, 0]] * 5), torch.tensor([[0.75, 0.25]] * 5)
        routed = {"x": x, "expert_ids": ids, "expert_weights": weights}
        y = server.compute("/ffn", routed, module=f"{MLP}.experts")["y"]
        assert_rows_close(y, 0.75 * expert(2, x) + 0.25 * expert(0, x))
