import shutil

import pytest
import torch
from transformers import AutoModel, GenerationConfig

from gatedffn.remote import OffloadError, from_pretrained
from support.checkpoints import edit_config, edit_tensors, ffn_blocks, load_model
from support.maths import assert_rows_close
from support.offloading import REPLACEABLE, offloaded, output


@pytest.mark.parametrize("alias", REPLACEABLE)
def test_the_model_is_the_one_that_transformers_loads_less_its_ffn_weights(client, folders, alias):
    local = load_model(folders / alias)
    model, report = from_pretrained(folders / alias, client, output_loading_info=True)
    assert (type(model), model.name_or_path, any(report.values())) == (type(local), str(folders / alias), False)
    ffns = tuple(f"{name}." for name in ffn_blocks(local))
    assert set(model.state_dict()) == {name for name in local.state_dict() if not name.startswith(ffns)}
    assert_rows_close(output(model), output(local).double(), 1e-4)
    with pytest.raises(OffloadError, match="would lack their weights"):
        model.save_pretrained(folders / "never")


@pytest.mark.parametrize("alias", ["mxfp4", "fp8"])
def test_a_quantised_checkpoint_needs_no_quantiser_in_the_client(client, folders, alias, tmp_path):
    GenerationConfig(max_new_tokens=17).save_pretrained(shutil.copytree(folders / alias, tmp_path / alias))
    model = from_pretrained(tmp_path / alias, client, dtype="float32")
    assert {client.module(name)["format"] for name in offloaded(model).values()} == {alias}
    assert model.generation_config.max_new_tokens == 17
    assert_rows_close(output(model), output(load_model(folders / f"exact-{alias}")).double(), 1e-4)


def test_quantised_ffns_that_stay_local_are_dequantised(client, folders):
    model = from_pretrained(folders / "half", client, partial=True, dtype="float32")
    assert list(offloaded(model)) == ["model.layers.0.mlp.experts"]
    assert_rows_close(output(model), output(load_model(folders / "exact-half")).double(), 1e-4)


def test_other_arguments_go_to_transformers(client, folders, tmp_path):
    load_model(folders / "llama").save_pretrained(tmp_path / "inner", variant="mine", max_shard_size="8KB")
    options = {"subfolder": "inner", "variant": "mine", "dtype": "bfloat16", "device_map": "auto"}
    model = from_pretrained(tmp_path, client, model_class=AutoModel, attn_implementation="eager", **options)
    assert (type(model).__name__, model.config._attn_implementation) == ("LlamaModel", "eager")
    assert (output(model).dtype, len(offloaded(model))) == (torch.bfloat16, 2)


def test_a_t5_in_float16_keeps_float32_outputs(client, folders):
    layer = from_pretrained(folders / "loud", client, dtype=torch.float16).encoder.block[0].layer[1]
    assert torch.finfo(torch.float16).max < layer.DenseReluDense(torch.ones(1, 16).half()).abs().max() < torch.inf


def test_layers_and_experts_may_be_divided_and_those_that_nobody_holds_are_named(client, int8_client, folders):
    for alias, message in {"part": r"model\.layers\.1\.mlp;", "split": r"experts 3 of model\.layers\.0\."}.items():
        with pytest.raises(OffloadError, match=f"no server holds {message}"):
            from_pretrained(folders / alias, client)
        model = from_pretrained(folders / alias, [client, int8_client])
        assert_rows_close(output(model), output(load_model(folders / alias)).double(), 0.05)
    model = from_pretrained(folders / "part", client, partial=True)
    assert_rows_close(output(model), output(load_model(folders / "part")).double(), 1e-4)


def test_other_weights_or_other_maths_than_the_servers_are_refused(client, folders, tmp_path):
    with pytest.raises(OffloadError, match="weights or activations differ"):
        from_pretrained(folders / "llama", client, hidden_act="relu")
    name = "model.layers.1.mlp.down_proj.weight"
    changed = {name: 1.01 * load_model(folders / "llama").state_dict()[name]}
    edit_tensors(shutil.copytree(folders / "llama", tmp_path / "copy") / "model.safetensors", changed)
    with pytest.raises(OffloadError, match=r"layers\.1\.mlp is not"):
        from_pretrained(tmp_path / "copy", client)


def test_weights_from_outside_the_checkpoint_are_refused(client, folders):
    tuned = load_model(folders / "fine.tuned").state_dict()
    for name, value in {"state_dict": tuned, "gguf_file": "x.gguf", "key_mapping": {"up_proj": "gate_proj"}}.items():
        with pytest.raises(OffloadError, match=f"{name} cannot be applied"):
            from_pretrained(folders / "llama", client, **{name: value})


def test_a_checkpoints_own_code_is_never_silently_replaced(client, folders, tmp_path):
    folder = shutil.copytree(folders / "llama", tmp_path / "copy")
    assert offloaded(from_pretrained(folder, client, trust_remote_code=True))
    edit_config(folder, auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    assert offloaded(from_pretrained(folder, client))
    with pytest.raises(OffloadError, match="leave out trust_remote_code"):
        from_pretrained(folder, client, trust_remote_code=True)


def test_ffns_that_are_not_submodules_of_their_own_are_refused(client, folders):
    with pytest.raises(OffloadError, match="is a BertLayer"):
        from_pretrained(folders / "bert", client)


def test_a_mistyped_folder_or_a_url_in_place_of_a_client_is_named(client, folders):
    with pytest.raises(OffloadError, match="no such folder"):
        from_pretrained(folders / "lama", client)
    with pytest.raises(TypeError, match="not a str"):
        from_pretrained(folders / "llama", client.address.url)
    with pytest.raises(OffloadError, match="list of clients is empty"):
        from_pretrained(folders / "llama", [])
