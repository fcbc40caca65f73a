"""A checkpoint's files and tensors: whole, sharded, stacked or damaged."""

import json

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
INDEX = "model.safetensors.index.json"


@pytest.fixture
def llama(tmp_path):
    return write_checkpoint(tmp_path, "llama")


@pytest.fixture
def sharded(tmp_path):
    """Each FFN weight is in a shard of its own."""
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size=2000)
    return tmp_path


def shard_of(folder, tensor):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][tensor]


def test_a_block_may_be_split_over_shards(sharded):
    assert shard_of(sharded, f"{MLP}.up_proj.weight") != shard_of(sharded, f"{MLP}.down_proj.weight")
    assert_blocks_match(find_modules([str(sharded)]), load_model(sharded))


def test_a_checkpoints_file_serves_as_its_folder_does_under_any_name(llama):
    model = load_model(llama)
    path = (llama / "model.safetensors").rename(llama / "model.fp32.safetensors")
    assert_blocks_match(find_modules([str(path)]), model)
    with pytest.raises(SetupError, match=r"to serve 'model\.fp32\.safetensors', give the path of that file"):
        find_modules([str(llama)])


def test_the_file_that_the_config_names_is_preferred(llama):
    save_file({name: -w for name, w in load_file(llama / "model.safetensors").items()}, llama / "new.safetensors")
    edit_config(llama, transformers_weights="new.safetensors")
    assert_blocks_match(find_modules([str(llama)]), load_model(llama))


def test_a_whole_file_is_preferred_to_shards_left_beside_it(sharded):
    save_file({name: -w for name, w in tiny_model("llama").state_dict().items()}, sharded / "model.safetensors")
    assert_blocks_match(find_modules([str(sharded)]), load_model(sharded))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_keep_their_stored_dtype(tmp_path, dtype):
    tiny_model("phi3").to(dtype).save_pretrained(tmp_path)
    blocks = find_modules([str(tmp_path)])
    assert {block.shapes.up.weight.dtype for block in blocks} == {dtype}
    assert_blocks_match(blocks, load_model(tmp_path))


def test_a_block_of_mixed_dtypes_is_widened_and_not_rounded(tmp_path):
    model = tiny_model("t5").half()
    model.encoder.block[0].layer[1].DenseReluDense.wo.float().weight.data += 1e-4
    model.save_pretrained(tmp_path)
    assert_blocks_match(find_modules([str(tmp_path)]), load_model(tmp_path))


@pytest.mark.parametrize("model_type", ["qwen2_moe", "mixtral", "deepseek_v3"])
def test_stacked_experts_are_each_a_module(tmp_path, model_type):
    model = tiny_model(model_type, d_ff=D_MODEL)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert f"{MLP}.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_blocks_match(find_modules([str(tmp_path)]), model, in_memory_names=True)


def test_a_vit_saved_under_its_names_in_memory_is_served(tmp_path):
    model = tiny_model("vit")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_blocks_match(find_modules([str(tmp_path)]), model, in_memory_names=True)


def test_stacked_experts_in_the_other_orientation_are_refused(tmp_path):
    model = tiny_model("qwen3_moe", d_ff=D_MODEL // 2)  # which makes gate_up_proj square
    model.save_pretrained(tmp_path, save_original_format=False)
    stacked = {name: w.mT.contiguous() for name, w in model.state_dict().items() if w.ndim == 3}
    edit_tensors(tmp_path / "model.safetensors", stacked)
    with pytest.raises(SetupError, match="do not fit together"):
        find_modules([str(tmp_path)])


def test_layers_past_the_configs_count_are_skipped_as_transformers_skips_them(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=3)
    edit_config(folder, num_hidden_layers=2)
    assert_blocks_match(find_modules([str(folder)]), load_model(folder))


def test_old_names_for_the_norms_beside_a_bert_ffn_do_not_matter(tmp_path):
    path = write_checkpoint(tmp_path, "bert") / "model.safetensors"
    norm = "bert.encoder.layer.0.output.LayerNorm"
    edit_tensors(path, {f"{norm}.weight": None, f"{norm}.gamma": torch.ones(D_MODEL)})
    assert_blocks_match(find_modules([str(tmp_path)]), load_model(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up_proj.weight_scale": torch.ones(D_FF)}, r"up_proj\.weight_scale' is left over"),
        ({"ffn_sub_norm.weight": torch.ones(D_FF)}, r"ffn_sub_norm\.weight' is left over"),
        ({"up_proj.bias": torch.ones(D_FF)}, r"up_proj\.bias' is left over: a llama FFN with this config has no"),
        ({"experts.0.up_proj.weight": torch.ones(D_FF, D_MODEL)}, "is left over"),
        ({"gate_proj.weight": None}, r"gate_proj\.weight is missing"),
        ({"up_proj.weight": torch.ones(D_FF, D_MODEL, dtype=torch.int8)}, "is 'I8', .* --quantize int8"),
        ({"up_proj.weight": torch.ones(D_FF, D_MODEL, dtype=torch.float8_e4m3fn)}, "is 'F8_E4M3'"),
        ({"up_proj.weight": torch.ones(D_FF + 1, D_MODEL)}, "do not fit together"),
        ({"up_proj.weight": torch.ones(())}, r"has shape \[\]"),
        ({"up_proj.weight": torch.ones(0, D_MODEL)}, "cannot be a weight"),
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
        find_modules([str(llama)])
    assert len(find_modules([str(llama)], only=["*.0.mlp"])) == 1


@pytest.mark.parametrize(
    ("model_type", "tensor"),
    [("bert", "bert.encoder.layer.1.output.adapter.weight"), ("opt", "model.decoder.layers.1.ffn_layernorm.weight")],
)
def test_an_unknown_neighbour_in_a_whole_layer_is_refused(tmp_path, model_type, tensor):
    edit_tensors(write_checkpoint(tmp_path, model_type) / "model.safetensors", {tensor: torch.ones(D_FF)})
    with pytest.raises(SetupError, match=f"{tensor}' is left over"):
        find_modules([str(tmp_path)])


def test_biases_that_the_config_promises_must_be_there(llama):
    edit_config(llama, mlp_bias=True)
    with pytest.raises(SetupError, match=r"down_proj\.bias is missing"):
        find_modules([str(llama)])


def test_another_models_config_is_refused(llama):
    edit_config(llama, model_type="gpt2")
    with pytest.raises(SetupError, match=r"no FFN tensors .* such as transformer\.h\.0\.mlp\.c_fc\.weight"):
        find_modules([str(llama)])


def test_a_missing_shard_matters_only_to_the_blocks_in_it(sharded):
    shard = shard_of(sharded, f"{MLP}.up_proj.weight")
    shard.unlink()
    with pytest.raises(SetupError, match=f"missing the shard '{shard.name}'"):
        find_modules([str(sharded)])
    assert find_modules([str(sharded)], only=["*.0.mlp"])[0].load().spec.d_ff == D_FF


@pytest.mark.parametrize("changes", [{"up_proj.weight_scale": torch.ones(D_FF)}, {"up_proj.weight": None}])
def test_a_shard_that_the_index_misdescribes_is_refused(sharded, changes):
    edit_tensors(shard_of(sharded, f"{MLP}.up_proj.weight"), {f"{MLP}.{k}": tensor for k, tensor in changes.items()})
    with pytest.raises(SetupError, match=r"the index and .* disagree on"):
        find_modules([str(sharded)])


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    outside = write_checkpoint(tmp_path / "outside", "llama") / "model.safetensors"
    folder = write_checkpoint(tmp_path / "inside", "llama")
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(load_file(outside), str(outside))}))
    with pytest.raises(SetupError, match="missing the shard"):
        find_modules([str(folder)])


def test_one_shard_alone_and_shards_without_their_index_are_refused(sharded):
    with pytest.raises(SetupError, match=r"is one shard.* give the folder"):
        find_modules([str(shard_of(sharded, f"{MLP}.up_proj.weight"))])
    (sharded / INDEX).unlink()
    with pytest.raises(SetupError, match=f"has shards but no {INDEX}"):
        find_modules([str(sharded)])


def test_pickled_weights_are_refused_with_the_way_to_convert_them(llama):
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    for source in (llama, llama / "pytorch_model.bin"):
        with pytest.raises(SetupError, match=r"pickles are never loaded; .* save_pretrained"):
            find_modules([str(source)])


def test_an_adapter_beside_the_weights_is_not_silently_left_out(llama):
    (llama / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match="merge_and_unload"):
        find_modules([str(llama)])


def test_a_checkpoint_needs_its_config(llama):
    (llama / "config.json").unlink()
    with pytest.raises(SetupError, match=r"has no config\.json"):
        find_modules([str(llama)])
    with pytest.raises(SetupError, match=r"put the model's config\.json beside it"):
        find_modules([str(llama / "model.safetensors")])
