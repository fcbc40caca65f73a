"""Every supported type of model, written and judged by transformers, and served by one real server."""

import re
from pathlib import Path

import pytest
import torch

from gatedffn.loader.families import FAMILIES, MULTIMODAL
from support.checkpoints import D_MODEL, edit_config, ffn_blocks, load_model, tiny_config, write_checkpoint
from support.maths import assert_rows_close, random_rows
from support.server import serving

MODEL_TYPES = sorted([*FAMILIES, *MULTIMODAL])
# Each key that any family reads gets its own activation, so a row that reads the wrong key gives the wrong answer.
ACTIVATIONS = {
    "hidden_act": "mish",
    "hidden_activation": "tanh",
    "activation_function": "sigmoid",
    "activation": "relu2",
}
BIAS_KEYS = ("mlp_bias", "use_bias", "enable_bias", "bias")
DERIVED = ("feed_forward_proj", "dense_act_fn", "is_gated_act", "use_swiglu_ffn")


def write_usual(folder, model_type):
    """With no head, and a config that leaves the activation and the biases to transformers' defaults."""
    write_checkpoint(folder, model_type, head=False)
    edit_config(folder, drop=(*ACTIVATIONS, *BIAS_KEYS, *DERIVED))


def write_unusual(folder, model_type):
    """With a head, square weights, which hide a transposition, and no setting at its default."""
    usual = tiny_config(model_type).get_text_config()
    biases = {key: not getattr(usual, key, False) for key in BIAS_KEYS}
    gating = {"feed_forward_proj": "gated-silu"} if hasattr(usual, "feed_forward_proj") else {"use_swiglu_ffn": True}
    write_checkpoint(folder, model_type, d_ff=D_MODEL, **biases, **gating)
    edit_config(folder, **ACTIVATIONS)


STYLES = {"usual": write_usual, "unusual": write_unusual}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for model_type in MODEL_TYPES:
        for style, write in STYLES.items():
            write(root / f"{model_type}-{style}", model_type)
    return root


@pytest.fixture(scope="module")
def server(folders):
    with serving(*(f"{folder.name}={folder}" for folder in folders.iterdir())) as server:
        yield server


@pytest.fixture(scope="module")
def served(server):
    return [module["name"] for module in server.http.get("/modules").json()["modules"]]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_block_is_served_as_transformers_computes_it(folders, server, served, model_type, style):
    alias = f"{model_type}-{style}"
    expected = {f"{alias}.{name}": ffn for name, ffn in ffn_blocks(load_model(folders / alias)).items()}
    assert {name for name in served if name.startswith(f"{alias}.")} == set(expected) != set()
    x = random_rows(5, D_MODEL)
    for name, ffn in expected.items():
        with torch.no_grad():
            assert_rows_close(server.compute("/ffn", {"x": x}, module=name)["y"], ffn(x).double())


def test_the_manual_lists_exactly_the_supported_types():
    manual = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    table = manual.partition("| `model_type` |")[2].partition("\n\n")[0]
    first_column = " ".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert sorted(re.findall("`(.+?)`", first_column)) == MODEL_TYPES
