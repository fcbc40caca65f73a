"""Clamps, expert biases and each kind of routing, from a checkpoint through a real server and its fused kernels."""

import pytest
import torch

from gatedffn.loader import find_modules
from support.checkpoints import ffn_blocks, random_inputs, tiny_model
from support.maths import assert_rows_close
from support.server import serving

SETTINGS = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 2], "share_expert_swiglu_limit_list": [0, 4]},
    "deepseek_v4": {},
    "gpt_oss": {},
    "llama4_text": {},
    "nemotron_h": {"moe_latent_size": 8},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each type's source, and its FFNs in float64."""
    models = {}
    for model_type, settings in SETTINGS.items():
        model, folder = tiny_model(model_type, **settings), tmp_path_factory.mktemp(model_type)
        model.save_pretrained(folder, save_original_format=False)
        model.double().requires_grad_(False).set_experts_implementation("eager")
        ffns = {f"{model_type}.{name}": ffn for name, ffn in ffn_blocks(model).items()}
        models[model_type] = f"{model_type}={folder}", ffns
    return models


@pytest.fixture(scope="module")
def server(models):
    with serving(*(source for source, _ in models.values())) as server:
        yield server


@pytest.mark.parametrize("model_type", SETTINGS)
def test_each_module_and_each_single_expert_computes_what_transformers_does(models, server, model_type):
    source, ffns = models[model_type]
    specs = {module.name: module.shapes.spec for module in find_modules([source])}
    for name, ffn in ffns.items():
        x, *routes = random_inputs(specs[name])
        if not routes:
            assert_rows_close(server.compute("/ffn", {"x": x}, module=name)["y"], ffn(x.double()))
            continue
        ids, weights = routes
        y = server.compute("/ffn", {"x": x, "expert_ids": ids, "expert_weights": weights}, module=name)["y"]
        assert_rows_close(y, ffn(x.double(), ids, weights.double()))
        alone = ffn(x.double(), torch.full((len(x), 1), 3), torch.ones(len(x), 1, dtype=torch.float64))
        assert_rows_close(server.compute("/ffn", {"x": x}, module=f"{name}.3")["y"], alone)
