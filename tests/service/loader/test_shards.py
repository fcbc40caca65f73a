"""Which files of a folder are a checkpoint's: one, shards, a variant, or none."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from support.checkpoints import edit_config, edit_tensors, tiny_model
from support.llama import assert_loads, save_llama

UP = "model.layers.1.mlp.up_proj"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def find(path, **options):
    return find_modules([str(path)], **options)


def shard_of(folder, tensor):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][tensor]


def add_single(folder):
    tensors = save_llama(folder / "other", seed=1)
    shutil.move(folder / "other" / SINGLE, folder)
    return tensors


def test_a_module_may_be_split_over_shards(tmp_path):
    tensors = save_llama(tmp_path, sharded=True)
    assert len(list(tmp_path.glob("*.safetensors"))) == len(tensors)
    assert_loads(find(tmp_path), tensors)


def test_a_file_under_any_name_is_served_once_it_is_given(tmp_path):
    tensors = save_llama(tmp_path)
    path = (tmp_path / SINGLE).rename(tmp_path / "best.safetensors")
    with pytest.raises(SetupError, match=f"to serve 'best.safetensors', give {path}"):
        find(tmp_path)
    assert_loads(find(path), tensors)


def test_the_file_that_the_config_names_is_preferred(tmp_path):
    tensors = {name: -tensor for name, tensor in save_llama(tmp_path).items()}
    save_file(tensors, tmp_path / "new.safetensors")
    edit_config(tmp_path, transformers_weights="new.safetensors")
    assert_loads(find(tmp_path), tensors)


def test_a_folder_with_two_whole_saves_is_refused_and_either_file_picks_one(tmp_path):
    sharded, single = save_llama(tmp_path, sharded=True), add_single(tmp_path)
    with pytest.raises(SetupError, match=f"holds 2 saves.* give {tmp_path / SINGLE} or {tmp_path / INDEX}"):
        find(tmp_path)
    assert_loads(find(tmp_path / SINGLE), single)
    assert_loads(find(tmp_path / INDEX), sharded)


def test_an_index_whose_shards_are_gone_is_no_second_save(tmp_path):
    save_llama(tmp_path, sharded=True)
    for shard in tmp_path.glob("*-of-*"):
        shard.unlink()
    single = add_single(tmp_path)
    assert_loads(find(tmp_path), single)


def test_an_index_of_the_single_file_is_no_second_save(tmp_path):
    tensors = save_llama(tmp_path)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, SINGLE)}))
    assert_loads(find(tmp_path), tensors)


@pytest.mark.parametrize(
    ("shard_size", "name"), [(2000, "model.safetensors.index.{}.json"), (10**9, "model.{}.safetensors")]
)
def test_a_variant_is_served_if_it_is_the_only_save_or_is_named(tmp_path, shard_size, name):
    def save(dtype, variant):
        model = tiny_model("llama").to(dtype)
        model.save_pretrained(tmp_path / "new", variant=variant, max_shard_size=shard_size)
        for path in (tmp_path / "new").iterdir():
            path.replace(tmp_path / path.name)
        return {key: tensor for key, tensor in model.state_dict().items() if ".mlp." in key}

    half = save(torch.float16, "fp16")
    assert_loads(find(tmp_path), half)
    save(torch.bfloat16, "bf16")
    with pytest.raises(SetupError, match=f"give .*{name.format('bf16')} or .*{name.format('fp16')}"):
        find(tmp_path)
    plain = save(torch.float32, None)
    assert_loads(find(tmp_path), plain)
    assert_loads(find(tmp_path / name.format("fp16")), half)


@pytest.mark.parametrize("subfolder", ["text_encoder", "snapshots/abc"])
def test_a_model_in_a_subfolder_is_named(tmp_path, subfolder):
    save_llama(tmp_path / subfolder)
    with pytest.raises(SetupError, match=f"has no config.json.* the subfolder .*: {tmp_path / subfolder}$"):
        find(tmp_path)


def test_a_subfolder_is_named_even_if_a_config_lies_above_it(tmp_path):
    save_llama(tmp_path / "checkpoint-500")
    shutil.copy(tmp_path / "checkpoint-500" / "config.json", tmp_path)
    with pytest.raises(SetupError, match=f"the subfolder .*: {tmp_path / 'checkpoint-500'}$"):
        find(tmp_path)


def test_a_missing_shard_matters_only_to_the_modules_in_it(tmp_path):
    tensors = save_llama(tmp_path, sharded=True)
    shard = shard_of(tmp_path, f"{UP}.weight")
    shard.unlink()
    with pytest.raises(SetupError, match=f"missing the shard '{shard.name}'"):
        find(tmp_path)
    assert_loads(find(tmp_path, only=["*.0.mlp"]), {name: each for name, each in tensors.items() if ".0." in name})


@pytest.mark.parametrize(
    "changes",
    [
        {f"{UP}.weight_scale": torch.ones(24)},
        {f"{UP}.weight": None, "other": torch.ones(1)},
        {"model.layers.0.mlp.down_proj.weight": torch.ones(16, 24)},
    ],
)
def test_a_shard_that_the_index_misdescribes_is_refused(tmp_path, changes):
    save_llama(tmp_path, sharded=True)
    edit_tensors(shard_of(tmp_path, f"{UP}.weight"), changes)
    with pytest.raises(SetupError, match=r"the index and .* disagree on"):
        find(tmp_path)


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    tensors = save_llama(tmp_path / "outside")
    save_llama(tmp_path / "inside", sharded=True)
    index = {"weight_map": dict.fromkeys(tensors, f"../outside/{SINGLE}")}
    (tmp_path / "inside" / INDEX).write_text(json.dumps(index))
    with pytest.raises(SetupError, match="missing the shard"):
        find(tmp_path / "inside")


def test_one_shard_alone_and_shards_without_their_index_are_refused(tmp_path):
    save_llama(tmp_path, sharded=True)
    with pytest.raises(SetupError, match=r"is one shard.* give the folder"):
        find(shard_of(tmp_path, f"{UP}.weight"))
    (tmp_path / INDEX).unlink()
    with pytest.raises(SetupError, match=f"has shards but no {INDEX}"):
        find(tmp_path)


def test_pickled_weights_are_refused_with_the_way_to_convert_them(tmp_path):
    save_llama(tmp_path)
    torch.save(load_file(tmp_path / SINGLE), tmp_path / "pytorch_model.bin")
    (tmp_path / SINGLE).unlink()
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(SetupError, match=r"pickles are never loaded; .* save_pretrained"):
            find(source)


@pytest.mark.parametrize(
    ("other", "message"),
    [("notes.txt", "or use --store"), ("adapter_config.json", "merge_and_unload"), ("model.Q4_K_M.gguf", "GGUF")],
)
def test_a_folder_with_no_config_is_named_for_what_it_holds(tmp_path, other, message):
    (tmp_path / other).write_text("{}")
    with pytest.raises(SetupError, match=message):
        find(tmp_path)


def test_a_checkpoints_file_needs_its_config(tmp_path):
    save_llama(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(SetupError, match=re.escape("put the model's config.json beside it")):
        find(tmp_path / SINGLE)
