"""A layer's routed experts as one module: all of them or some, stored apart or stacked."""

import pytest
import torch
from safetensors.torch import load_file

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from support.checkpoints import (
    D_FF,
    D_MODEL,
    EXPERTS,
    TOP_K,
    assert_blocks_match,
    edit_config,
    edit_tensors,
    load_model,
    tiny_model,
    write_checkpoint,
)

LAYER = "model.layers.1.mlp.experts"
GEMMA_4 = {"enable_moe_block": True}


@pytest.fixture
def separate(tmp_path):
    return write_checkpoint(tmp_path, "qwen3_moe")


@pytest.fixture
def stacked(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    return tmp_path


def held(folder, *only):
    return {module.name: module.shapes.expert_ids for module in find_modules([str(folder)], only)}


def test_granites_experts_are_named_as_in_transformers(tmp_path):
    write_checkpoint(tmp_path, "granitemoe")
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in load_file(tmp_path / "model.safetensors")
    assert list(held(tmp_path)) == [f"model.layers.{layer}.block_sparse_moe.experts" for layer in (0, 1)]


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss", "llama4_text"])
def test_only_keeps_some_experts_under_their_own_ids(tmp_path, model_type):
    modules = find_modules([str(write_checkpoint(tmp_path, model_type))], ["*.experts.[13]"])
    specs = [module.shapes.spec for module in modules]
    assert [(spec.experts, spec.expert_ids, spec.top_k) for spec in specs] == [(EXPERTS, (1, 3), TOP_K)] * 2
    others = [module for module in find_modules([str(tmp_path)]) if not module.shapes.experts]
    assert_blocks_match(modules + others, load_model(tmp_path))


@pytest.mark.parametrize("layout", ["separate", "stacked"])
def test_experts_are_counted_from_the_tensors_if_the_config_does_not_say(request, layout):
    folder = request.getfixturevalue(layout)
    edit_config(folder, drop=("num_experts", "num_local_experts", "num_experts_per_tok"))
    assert {(module.shapes.experts, module.shapes.top_k) for module in find_modules([str(folder)])} == {(EXPERTS, None)}


def test_experts_that_the_files_lack_are_named_unless_they_are_left_out(separate):
    path = separate / "model.safetensors"
    edit_tensors(path, {name: None for name in load_file(path) if name.startswith((f"{LAYER}.1.", f"{LAYER}.3."))})
    with pytest.raises(SetupError, match=f"has 4 experts, but {LAYER} has no tensors for 1, 3;"):
        held(separate)
    assert held(separate, "*.experts.[02]")[LAYER] == (0, 2)


def test_a_missing_layer_is_refused_when_only_some_of_its_experts_are_wanted(separate):
    edit_config(separate, num_hidden_layers=3)
    with pytest.raises(SetupError, match=r"no tensors for model\.layers\.2\.mlp\.experts,"):
        held(separate, "*.experts.3")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"2.up_proj.weight": None}, r"experts\.2\.up_proj\.weight is missing"),
        ({"2.up_proj.bias": torch.ones(D_FF)}, r"experts\.2\.up_proj\.bias' is left over"),
        ({"2.up_proj.weight": torch.ones(D_FF + 1, D_MODEL)}, "must be stored alike"),
        ({"2.up_proj.weight": torch.ones(D_FF, D_MODEL).half()}, "must be stored alike"),
    ],
)
def test_a_faulty_expert_is_refused_unless_it_is_left_out(separate, changes, message):
    edit_tensors(separate / "model.safetensors", {f"{LAYER}.{name}": tensor for name, tensor in changes.items()})
    with pytest.raises(SetupError, match=message):
        held(separate)
    assert find_modules([str(separate)], [f"{LAYER}.[013]"])[0].load().expert_ids == (0, 1, 3)


@pytest.mark.parametrize(
    ("layout", "count", "message"),
    [
        ("separate", 3, r"experts\.3\.down_proj\.weight' is left over"),
        ("separate", 5, "has no tensors for 4;"),
        ("stacked", 3, "must start with the layer's 3 experts"),
        ("stacked", 5, "must start with the layer's 5 experts"),
    ],
)
def test_the_config_and_the_tensors_must_agree_on_the_number_of_experts(request, layout, count, message):
    folder = request.getfixturevalue(layout)
    edit_config(folder, num_local_experts=count)
    with pytest.raises(SetupError, match=message):
        held(folder)


def test_experts_that_are_there_twice_are_refused(tmp_path):
    model = tiny_model("granitemoe")
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {k: w for k, w in model.state_dict().items() if ".experts." in k})
    with pytest.raises(SetupError, match=r"holds model\.layers\.\d\.block_sparse_moe\.experts twice"):
        held(tmp_path)


def transpose_experts(folder):
    path = folder / "model.safetensors"
    edit_tensors(path, {name: w.mT.contiguous() for name, w in load_file(path).items() if ".experts." in name})


@pytest.mark.parametrize("d_ff", [D_FF, D_MODEL, D_MODEL // 2])  # the last two make one of the tensors square
def test_qwen3_vls_experts_are_served_in_both_orientations(tmp_path, d_ff):
    model = tiny_model("qwen3_vl_moe", d_ff=d_ff)
    model.save_pretrained(tmp_path)
    for _ in range(2):
        transpose_experts(tmp_path)
        assert_blocks_match(find_modules([str(tmp_path)]), model)


def test_other_families_experts_in_the_other_orientation_are_refused(tmp_path):
    tiny_model("qwen3_moe", d_ff=D_MODEL // 2).save_pretrained(tmp_path, save_original_format=False)
    transpose_experts(tmp_path)
    with pytest.raises(SetupError, match="do not fit together"):
        held(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "parent", "in_out"),
    [("llama4_text", {}, "", True), ("gemma4_text", GEMMA_4, "", False), ("gemma4_text", GEMMA_4, ".moe", False)],
)
def test_stacked_experts_are_served_apart_as_quantisers_store_them(tmp_path, model_type, settings, parent, in_out):
    model = tiny_model(model_type, **settings)
    model.save_pretrained(tmp_path)
    path, changes = tmp_path / "model.safetensors", {}
    for name, stack in load_file(path).items():
        layer, is_stack, projection = name.partition(".experts.")
        if is_stack:
            changes[name] = None
            roles = projection.split("_")[:-1]
            for expert, weight in enumerate(stack.mT if in_out else stack):
                for role, part in zip(roles, weight.chunk(len(roles)), strict=True):
                    changes[f"{layer}{parent}.experts.{expert}.{role}_proj.weight"] = part.contiguous().clone()
    assert changes
    edit_tensors(path, changes)
    assert_blocks_match(find_modules([str(tmp_path)]), model)
