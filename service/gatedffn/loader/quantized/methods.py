"""The table of quantisation methods, and which of them a checkpoint's config names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config
from gatedffn.loader.folders import Folder
from gatedffn.loader.quantized import layouts
from gatedffn.loader.quantized.compressed_tensors import FORMATS, check_groups, compressed_tensors
from gatedffn.loader.quantized.parts import Parts
from gatedffn.loader.quantized.settings import Rules, check_settings
from gatedffn_kernels.formats import Projection


@dataclass(frozen=True)
class Method:
    layout: Callable[[Parts, Config], Projection]
    # How the name of each tensor ends, and the layout's name for it. An ending that starts with a dot takes the place
    # of `.weight`; one that starts with an underscore follows the name of stacked experts, such as `gate_up_proj`.
    parts: Mapping[str, str]
    rules: Rules
    check: Callable[[Config], None] = lambda _: None  # of settings that lie deeper


def _dotted(names: str) -> dict[str, str]:
    return {f".{name}": name for name in names.split()}


# The tensors show which modules are quantised, so the lists of those that are not need no reading.
COMMON_KEYS = "quant_method modules_to_not_convert modules_to_convert ignore ignored_layers exclude_modules dequantize"
# How GPTQ's and AWQ's tools calibrated, and which of their own kernels they would pick.
CALIBRATION_KEYS = """
    group_size sym desc_act static_groups dynamic lm_head meta method pack_impl tokenizer dataset damp_percent
    damp_auto_increment true_sequential act_group_aware batch_size pad_token_id model_seqlen max_input_length
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize cache_block_outputs
    model_name_or_path model_file_base_name use_cuda_fp16 use_exllama disable_exllama exllama_config
    do_fuse fuse_max_seq_len modules_to_fuse provider autoround_version iters lr minmax_lr nsamples seqlen amp
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps low_gpu_mem_usage
    scale_dtype quant_block_list to_quant_block_names
"""
INTEGER_LIMITS = {"pack_dtype": ("int32",), "data_type": ("int",), "is_marlin_format": (False,)}
GPTQ_FORMATS = ("gptq", "gptq_v2")

FP8 = Method(
    layouts.fp8,
    dict.fromkeys((".weight_scale_inv", ".weight_scale", ".scale", ".qscale_weight", "_scale_inv"), "weight_scale_inv"),
    Rules(
        "weight_block_size activation_scheme weight_per_tensor act_per_tensor kv_cache_scheme",
        {"fmt": ("e4m3", "float8_e4m3fn"), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8", "fp4")},
    ),
)
MODELOPT = Method(
    layouts.modelopt,
    {mark + name: name for mark in "._" for name in ("weight_scale", "weight_scale_2")},
    Rules(
        "producer config_groups group_size quantized_layers packed_modules_mapping kv_cache_scheme "
        "kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported",
        {
            "quant_algo": (*layouts.MODELOPT_ALGORITHMS, "MIXED_PRECISION"),
            "quant_library": ("modelopt",),  # which early releases wrote in place of quant_method
            **dict.fromkeys(("has_zero_point", "pre_quant_scale"), (False,)),
        },
    ),
)
METHODS = {
    "fp8": FP8,
    "mxfp8": FP8,  # with blocks of 1 × 32
    "mxfp4": Method(layouts.mxfp4, {"_blocks": "blocks", "_scales": "scales"}, Rules("")),
    "compressed-tensors": Method(
        compressed_tensors,
        _dotted("weight_packed weight_scale weight_zero_point weight_global_scale weight_shape weight_g_idx"),
        Rules(
            "config_groups sparsity_config transform_config kv_cache_scheme quantization_status version "
            "global_compression_ratio run_compressed use_optimized_inference",
            {"format": FORMATS},
        ),
        check_groups,
    ),
    "gptq": Method(
        layouts.gptq,
        _dotted("qweight qzeros scales g_idx"),
        Rules(
            f"backend {CALIBRATION_KEYS}",
            {"bits": (4, 8), "checkpoint_format": GPTQ_FORMATS, "format": GPTQ_FORMATS, **INTEGER_LIMITS},
        ),
    ),
    "awq": Method(
        layouts.awq,
        _dotted("qweight qzeros scales"),
        Rules(
            f"zero_point {CALIBRATION_KEYS}",
            {
                "bits": (4,),
                **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
                "backend": ("autoawq", "auto"),
                **INTEGER_LIMITS,
            },
        ),
    ),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), MODELOPT),
}

QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}  # older than the config's key

# Rows keep their dtype, so what would quantise them is not read.
ACTIVATION_PARTS = tuple(
    mark + name
    for mark in "._"
    for name in (
        *("activation_scale", "input_scale", "input_global_scale", "input_zero_point"),
        *("output_scale", "output_global_scale", "output_zero_point"),
    )
)


def find_method(folder: Folder, config: Config) -> tuple[Method, Config] | None:
    """The checkpoint's method and its settings, or None if it is not quantised."""
    settings = _find_settings(folder, config)
    if settings is None:
        return None
    name = settings.get("quant_method", "modelopt" if "quant_algo" in settings.values else "")
    if (method := METHODS.get(name.lower())) is None:
        found = f"is quantised by {quote(name)}" if name else "names no quant_method (MLX writes none)"
        raise SetupError(
            f"{settings.label} {found}, and gatedffn computes only {', '.join(METHODS)}; give a checkpoint in one of "
            "those, or the original weights, with --quantize if memory is short"
        )
    check_settings(settings, replace(method.rules, free=f"{COMMON_KEYS} {method.rules.free}"))
    method.check(settings)
    return method, settings


def _find_settings(folder: Folder, config: Config) -> Config | None:
    """Older releases of ModelOpt and AutoGPTQ wrote theirs only to a file of their own.

    The language model's come last, since a tool that quantises a checkpoint again leaves the old ones there.
    """
    if settings := _settings_in(config):
        return settings
    for filename, method in QUANTIZATION_FILES.items():
        if filename in folder.names:
            file = Config.read(folder.fetch(filename), f"{filename} of {folder.label}")
            return replace(file, values={"quant_method": method} | file.get("quantization", file.values))
    return _settings_in(config.section("text_config"))


def _settings_in(config: Config) -> Config | None:
    keys = "quantization_config", "compression_config", "quantization"
    return next((config.section(key) for key in keys if config.values.get(key)), None)
