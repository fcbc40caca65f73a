"""A checkpoint's tensors, gathered into modules: under other names, with some missing, or with some left over."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from support.checkpoints import (
    D_FF,
    D_MODEL,
    assert_blocks_match,
    edit_config,
    edit_tensors,
    load_model,
    tiny_model,
    write_checkpoint,
)

MLP = "model.layers.1.mlp"


@pytest.fixture
def llama(tmp_path):
    return write_checkpoint(tmp_path, "llama")


def names(folder, only=()):
    return [module.name for module in find_modules([str(folder)], only)]


def rename_tensors(folder, rename):
    path = folder / "model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(path).items()}, path)


def drop_tensors(folder, part):
    path = folder / "model.safetensors"
    edit_tensors(path, {name: None for name in load_file(path) if part in name})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["phi3", "mixtral"])
def test_weights_keep_their_stored_dtype(tmp_path, model_type, dtype):
    tiny_model(model_type).to(dtype).save_pretrained(tmp_path)
    modules = find_modules([str(tmp_path)])
    assert {module.shapes.up.weight.dtype for module in modules} == {dtype}
    assert_blocks_match(modules, load_model(tmp_path))


def test_a_block_of_mixed_dtypes_is_widened_and_not_rounded(tmp_path):
    model = tiny_model("t5").half()
    model.encoder.block[0].layer[1].DenseReluDense.wo.float().weight.data += 1e-4
    model.save_pretrained(tmp_path)
    assert_blocks_match(find_modules([str(tmp_path)]), load_model(tmp_path))


@pytest.mark.parametrize(
    ("plain", "wrapped"),
    [
        ("model.", "_orig_mod.model."),
        ("model.", "module.model."),
        ("model.", "module._orig_mod.model."),
        ("model.", "model._orig_mod."),
        (".mlp.", "._orig_mod.mlp."),
        (".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    ],
)
def test_the_names_of_a_compiled_or_distributed_model_are_served_plain(tmp_path, plain, wrapped):
    model = tiny_model("qwen2_moe")
    model.save_pretrained(tmp_path)
    usual = names(tmp_path)
    rename_tensors(tmp_path, lambda name: name.replace(plain, wrapped))
    assert names(tmp_path) == usual
    assert_blocks_match(find_modules([str(tmp_path)]), model)


def test_a_language_models_prefix_may_be_repeated(tmp_path):
    model = tiny_model("qwen3_5")
    model.save_pretrained(tmp_path)
    rename_tensors(tmp_path, lambda name: name.replace("language_model.", "language_model." * 3))
    assert names(tmp_path) == [f"model.language_model.layers.{layer}.mlp" for layer in (0, 1)]
    assert_blocks_match(find_modules([str(tmp_path)]), model)


def test_a_tensor_under_both_its_plain_and_its_wrapped_name_is_refused(llama):
    edit_tensors(llama / "model.safetensors", {f"module.{MLP}.up_proj.weight": torch.ones(D_FF, D_MODEL)})
    with pytest.raises(SetupError, match="holds one tensor under two names"):
        names(llama)


def test_layers_that_the_config_has_and_the_files_lack_are_named_unless_they_are_left_out(llama):
    edit_config(llama, num_hidden_layers=4)
    for only in ((), ["*.mlp"]):
        with pytest.raises(SetupError, match=r"no tensors for model\.layers\.2\.mlp, model\.layers\.3\.mlp, which"):
            names(llama, only)
    assert names(llama, ["*.[01].mlp"]) == ["model.layers.0.mlp", MLP]


def test_a_gap_in_the_layers_is_refused_when_the_config_does_not_count_them(llama):
    edit_config(llama, drop=["num_hidden_layers"])
    assert len(names(llama)) == 2
    drop_tensors(llama, "layers.0.mlp")
    with pytest.raises(SetupError, match=r"no tensors for model\.layers\.0\.mlp,"):
        names(llama)


@pytest.mark.parametrize(("lost", "kept"), [("experts", "shared_expert"), ("shared_expert", "experts")])
def test_a_sparse_layer_needs_both_its_routed_and_its_shared_experts(tmp_path, lost, kept):
    drop_tensors(write_checkpoint(tmp_path, "qwen2_moe"), f"{MLP}.{lost}.")
    with pytest.raises(SetupError, match=f"no tensors for {MLP}.{lost}, which"):
        names(tmp_path)
    assert len(names(tmp_path, [f"*.{kept}"])) == 2


def test_a_model_with_no_shared_expert_needs_none(tmp_path):
    with pytest.warns(UserWarning, match="zero-element"):  # transformers gives it one of no width
        write_checkpoint(tmp_path, "deepseek_v3", n_shared_experts=0)
    assert names(tmp_path) == ["model.layers.0.mlp", f"{MLP}.experts"]


@pytest.mark.parametrize(("model_type", "key"), [("deepseek_v3", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_layers_past_the_configs_count_are_skipped_as_transformers_skips_them(tmp_path, model_type, key):
    edit_config(write_checkpoint(tmp_path, model_type, **{key: 3}), **{key: 2})
    assert_blocks_match(find_modules([str(tmp_path)]), load_model(tmp_path))


def test_old_names_for_the_norms_beside_a_bert_ffn_do_not_matter(tmp_path):
    rename_tensors(write_checkpoint(tmp_path, "bert"), lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma"))
    assert_blocks_match(find_modules([str(tmp_path)]), load_model(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up_proj.lora_A.weight": torch.ones(2, D_MODEL)}, r"up_proj\.lora_A\.weight' is left over"),
        ({"ffn_sub_norm.weight": torch.ones(D_FF)}, r"ffn_sub_norm\.weight' is left over"),
        ({"up_proj.bias": torch.ones(D_FF)}, r"up_proj\.bias' is left over: a llama FFN with this config has no"),
        ({"experts.0.up_proj.weight": torch.ones(D_FF, D_MODEL)}, "is left over"),
        ({"gate_proj.weight": None}, r"gate_proj\.weight is missing"),
        ({"up_proj.weight": torch.ones(D_FF + 1, D_MODEL)}, "do not fit together"),
        ({"up_proj.weight": torch.ones(())}, r"has shape \[\], but must have 2 axes"),
        ({"up_proj.weight": torch.ones(1, D_FF, D_MODEL)}, "must have 2 axes"),
        ({"up_proj.weight": torch.ones(0, D_MODEL)}, r"shape \[(0, 16|16, 0)\]"),
        (
            {
                "gate_proj.weight": torch.ones(D_MODEL, D_FF),
                "up_proj.weight": torch.ones(D_MODEL, D_FF),
                "down_proj.weight": torch.ones(D_FF, D_MODEL),
            },
            "takes 24 columns and gives 24, but the model's width is 16",
        ),
    ],
)
def test_a_block_with_other_tensors_than_its_familys_is_refused(llama, changes, message):
    edit_tensors(llama / "model.safetensors", {f"{MLP}.{name}": tensor for name, tensor in changes.items()})
    with pytest.raises(SetupError, match=message):
        names(llama)
    assert names(llama, ["*.0.mlp"]) == ["model.layers.0.mlp"]


def test_a_fused_gate_and_up_of_odd_width_is_refused(tmp_path):
    path = write_checkpoint(tmp_path, "phi3") / "model.safetensors"
    edit_tensors(path, {f"{MLP}.gate_up_proj.weight": torch.ones(2 * D_FF + 1, D_MODEL)})
    with pytest.raises(SetupError, match="49 outputs, which is an odd number"):
        names(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "tensor"),
    [("bert", "bert.encoder.layer.1.output.adapter.weight"), ("opt", "model.decoder.layers.1.ffn_layernorm.weight")],
)
def test_an_unknown_neighbour_in_a_whole_layer_is_refused(tmp_path, model_type, tensor):
    edit_tensors(write_checkpoint(tmp_path, model_type) / "model.safetensors", {tensor: torch.ones(D_FF)})
    with pytest.raises(SetupError, match=f"{tensor}' is left over"):
        names(tmp_path)


def test_biases_that_the_config_promises_must_be_there(llama):
    edit_config(llama, mlp_bias=True)
    with pytest.raises(SetupError, match=r"down_proj\.bias is missing"):
        names(llama)


def test_another_models_config_is_refused(llama):
    edit_config(llama, model_type="gpt2")
    with pytest.raises(SetupError, match=r"no FFN tensors .* such as transformer\.h\.0\.mlp\.c_fc\.weight"):
        names(llama)


def test_an_adapter_beside_the_weights_is_not_silently_left_out(llama):
    (llama / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match="merge_and_unload"):
        names(llama)
