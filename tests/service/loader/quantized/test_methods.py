"""Which quantised checkpoints are accepted, and the errors for the rest."""

import json
from contextlib import suppress
from copy import deepcopy

import pytest
import torch
import transformers

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from support import quantized as q
from support.checkpoints import edit_config

MLP = "model.layers.0.mlp"
FP8, GPTQ, AWQ, NVFP4 = q.fp8((32, 32)), q.gptq(), q.awq(), q.MODELOPT_NVFP4
INT4, CT_NVFP4 = q.CT_INT4, q.CT_NVFP4
NAN, INF = float("nan"), float("inf")


def write(folder, layout, settings=None, up=None, **config):
    """`settings` go over the layout's own. `up` has a function for each tensor of up_proj to change, or None."""
    tensors, _ = q.write_ffn(MLP, layout.write, 64, 96)
    for part, change in (up or {}).items():
        old = tensors.pop(f"{MLP}.up_proj.{part}", None)
        if change:
            tensors[f"{MLP}.up_proj.{part}"] = change(old)
    config = config or {"quantization_config": layout.settings | (settings or {})}
    return q.save_checkpoint(folder, tensors, **{"model_type": "llama"} | config)


def served_format(folder):
    return find_modules([folder])[0].load().spec.format


def weights_with(**changes):
    groups = deepcopy(INT4.settings["config_groups"])
    groups["0"]["weights"] |= changes
    return {"config_groups": groups}


def spoil(value):
    """Sets a tensor's last entry."""

    def change(tensor):
        spoilt = tensor.float().contiguous().clone()
        spoilt.view(-1)[-1] = value
        return spoilt.to(tensor.dtype)

    return change


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (FP8, {"weight_per_tensor": False, "act_per_tensor": False, "modules_to_not_convert": ["lm_head"]}),
        (FP8, {"ignored_layers": [], "scale_fmt": "ue8m0", "a_key_of_the_future": None}),
        (FP8, transformers.FineGrainedFP8Config(weight_block_size=(32, 32)).to_dict()),
        (GPTQ, transformers.GPTQConfig(bits=4, group_size=32).to_dict()),
        (GPTQ, {"lm_head": False, "pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:4.0.0"]}, "dynamic": {}}),
        (GPTQ, {"damp_percent": 0.01, "model_file_base_name": "model", "exllama_config": {"version": 1}}),
        (AWQ, transformers.AwqConfig(group_size=32).to_dict()),
        (AWQ, {"version": "GEMM", "backend": "autoawq", "do_fuse": False, "modules_to_not_convert": None}),
        (INT4, transformers.CompressedTensorsConfig(**INT4.settings).to_dict()),
        (INT4, {"sparsity_config": {}, "transform_config": {}, "version": "0.13.0", "kv_cache_scheme": None}),
        (INT4, {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4", "global_sparsity": 0.5}}),
        (INT4, weights_with(actorder="weight", observer="minmax", observer_kwargs={}, block_structure=None)),
        (NVFP4, {"producer": {"name": "modelopt"}, "config_groups": {}, "ignore": ["lm_head"], "group_size": 16}),
        (NVFP4, {"quant_library": "modelopt", "kv_cache_scheme": "FP8"}),
        (NVFP4, {"quant_method": "modelopt_fp4"}),
        (NVFP4, {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"mtp.fc": {"quant_algo": "W4A8_AWQ"}}}),
    ],
)
def test_settings_that_leave_the_weights_alone_are_accepted(tmp_path, layout, settings):
    assert served_format(write(tmp_path, layout, settings)) == layout.format


@pytest.mark.parametrize(
    ("layout", "filename", "content"),
    [
        (NVFP4, "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
    ],
)
def test_the_settings_may_be_in_a_file_of_their_own(tmp_path, layout, filename, content):
    (tmp_path / filename).write_text(json.dumps(content))
    assert served_format(write(tmp_path, layout, model_type="llama")) == layout.format


def test_the_settings_may_be_those_of_the_language_model_inside(tmp_path):
    tensors, _ = q.write_ffn(f"language_model.{MLP}", INT4.write, 64, 96)
    text = {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": INT4.settings}
    assert served_format(q.save_checkpoint(tmp_path, tensors, model_type="llava", text_config=text)) == "int4"


def test_modelopts_file_beats_the_settings_that_it_left_in_the_language_model(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    text = {"model_type": "kimi_k2", "num_hidden_layers": 1, "quantization_config": INT4.settings}
    assert served_format(write(tmp_path, NVFP4, model_type="kimi_k25", text_config=text)) == "nvfp4"


@pytest.mark.parametrize(("layout", "part"), [(FP8, "activation_scale"), (INT4, "input_scale")])
def test_scales_for_activations_are_not_read(tmp_path, layout, part):
    assert served_format(write(tmp_path, layout, up={part: lambda _: torch.tensor(NAN)})) == layout.format


@pytest.mark.parametrize(
    ("layout", "settings", "message"),
    [
        (FP8, {"quant_method": "bitsandbytes"}, "is quantised by 'bitsandbytes', and gatedffn computes only fp8, "),
        (FP8, {"quant_method": "gguf"}, "'gguf'"),
        (FP8, {"fmt": "e5m2"}, 'gives fmt as "e5m2", but gatedffn computes only "e4m3"'),
        (FP8, {"hadamard": True}, "sets 'hadamard', which gatedffn does not know"),
        (FP8, {"weight_block_size": [0, 32]}, r"weight_block_size as \[0, 32\], but it must be two sizes"),
        (FP8, {"weight_block_size": [16, 32]}, r"weight_scale_inv has shape \[3, 2\], but must be \[6, 2\]"),
        (GPTQ, {"bits": 3}, "gives bits as 3"),
        (GPTQ, {"bits": 8}, "scales has shape"),
        (GPTQ, {"checkpoint_format": "marlin"}, 'gives checkpoint_format as "marlin"'),
        (GPTQ, {"rotation": "hadamard"}, "sets 'rotation'"),
        (GPTQ, {"dynamic": {".*up_proj": {"bits": 2}}}, "up_proj.* it has 2 bits"),
        (GPTQ, {"dynamic": {"(": {}}}, "is not a regular expression"),
        (AWQ, {"version": "gemv"}, 'gives version as "gemv"'),
        (AWQ, {"backend": "llm-awq"}, 'gives backend as "llm-awq"'),
        (AWQ, {"dynamic": {".*up_proj": {"bits": 8}}}, "up_proj.* it has 8 bits"),
        (INT4, {"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}, "transform_config: rotations"),
        (INT4, {"sparsity_config": {"format": "sparse-24-bitmask"}}, '"sparse-24-bitmask"'),
        (INT4, {"format": "marlin-24"}, '"marlin-24"'),
        (INT4, weights_with(num_bits=2), "gives num_bits as 2"),
        (INT4, weights_with(num_bits=8), r"weight_shape is \[96, 64\], which .* cannot hold in 8 bits"),
        (INT4, weights_with(type="codebook"), '"codebook"'),
        (INT4, weights_with(codebook_size=4), "sets 'codebook_size'"),
        (INT4, weights_with(symmetric=False), "weight_zero_point is missing"),
        (INT4, weights_with(actorder="group"), "weight_g_idx is missing"),
        (INT4, {"config_groups": {}}, "none of the config_groups quantises weights"),
        (NVFP4, {"quant_algo": "NVFP4_AWQ"}, '"NVFP4_AWQ"'),
        (NVFP4, {"quant_algo": "MIXED_PRECISION", "quantized_layers": {MLP: {"quant_algo": "MXFP6"}}}, "is 'MXFP6'"),
    ],
)
def test_what_is_not_computed_exactly_is_refused_by_name_before_any_weight_is_read(tmp_path, layout, settings, message):
    with pytest.raises(SetupError, match=message):
        find_modules([write(tmp_path, layout, settings)])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization": {"bits": 4, "group_size": 64}}, "names no quant_method"),
        ({"quantization_config": None}, "it is float8_e4m3fn, and the config has no quantization_config"),
    ],
)
def test_quantised_weights_need_a_config_that_says_how(tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        find_modules(
            [write(tmp_path, q.Layout({}, lambda w: ({".weight": w.to(torch.float8_e4m3fn)}, w), ""), **config)]
        )


@pytest.mark.parametrize(
    ("layout", "up", "message"),
    [
        (FP8, {"weight_scale_inv": None}, "its weight_scale_inv is missing"),
        (FP8, {"weight_scale_inv": torch.t}, r"weight_scale_inv has shape \[2, 3\], but must be \[3, 2\]"),
        (FP8, {"weight_scale_inv": torch.Tensor.int}, "weight_scale_inv is int32, but must be float32"),
        (FP8, {"weight_scale_inv": spoil(NAN)}, "weight_scale_inv gives a scale that is not finite"),
        (FP8, {"weight_scale_inv": spoil(INF)}, "not finite"),
        (FP8, {"weight_scale_inv": lambda old: torch.full_like(old, 255, dtype=torch.uint8)}, "not finite"),
        (FP8, {"weight": spoil(NAN)}, "its weight holds NaN"),
        (FP8, {"weight": torch.Tensor.bfloat16}, "it is bfloat16, yet has scales"),
        (FP8, {"weight": lambda old: old.to(torch.float8_e5m2)}, "is F8_E5M2"),
        (FP8, {"weight": None}, "weight_scale_inv' is left over"),
        (FP8, {"weight_scale": lambda _: torch.ones(3, 2)}, "is left over"),
        (GPTQ, {"scales": None}, "its scales is missing"),
        (GPTQ, {"qzeros": None}, "its qzeros is missing"),
        (GPTQ, {"qzeros": torch.zeros_like}, "qzeros are all 0, but the config says that it is symmetric"),
        (GPTQ, {"scales": spoil(INF)}, "not finite"),
        (GPTQ, {"g_idx": torch.zeros_like}, "g_idx does not put 32 inputs in each group"),
        (GPTQ, {"weight": lambda _: torch.ones(96, 64)}, "yet has scales"),
        (AWQ, {"qzeros": None}, "its qzeros is missing"),
        (AWQ, {"scales": spoil(NAN)}, "not finite"),
        (INT4, {"weight_scale": None}, "its weight_scale is missing"),
        (INT4, {"weight_scale": lambda old: old[:, :1]}, "weight_scale has shape"),
        (INT4, {"weight_zero_point": lambda _: torch.ones(96, 2, dtype=torch.int8)}, "says that it is symmetric"),
        (INT4, {"weight_global_scale": lambda _: torch.ones(1)}, "its weight_global_scale is left over"),
        (CT_NVFP4, {"weight_global_scale": None}, "its weight_global_scale is missing"),
        (CT_NVFP4, {"weight_global_scale": torch.zeros_like}, "not finite"),
        (NVFP4, {"weight_scale": spoil(NAN)}, "not finite"),
        (NVFP4, {"weight_scale_2": None}, "its weight_scale_2 is missing"),
        (NVFP4, {"pre_quant_scale": lambda _: torch.ones(64)}, "pre_quant_scale' is left over"),
    ],
)
def test_tensors_that_are_missing_misshapen_or_not_finite_stop_the_load(tmp_path, layout, up, message):
    with pytest.raises(SetupError, match=message) as caught:
        served_format(write(tmp_path, layout, up=up))
    assert "up_proj" in str(caught.value)


def with_each_setting_spoilt(settings):
    for key, value in settings.items():
        others = [None, 0, -1, 16, 1e30, True, "", "x", [], [1], {"x": 1}]
        others += with_each_setting_spoilt(value) if isinstance(value, dict) else []
        yield from (settings | {key: other} for other in others)


@pytest.mark.parametrize("layout", [FP8, q.gptq(sym=False, desc_act=True), AWQ, INT4, CT_NVFP4, NVFP4])
def test_no_damage_to_one_setting_crashes_or_gives_other_weights(tmp_path, layout):
    folder = write(tmp_path, layout)
    expected = find_modules([folder])[0].load().up.dequantize()
    for settings in with_each_setting_spoilt(layout.settings):
        edit_config(tmp_path, quantization_config=settings)
        with suppress(SetupError):
            assert find_modules([folder])[0].load().up.dequantize().equal(expected), settings
