"""Llama checkpoints that huggingface_hub names and shards. They hold only FFNs, so no model has to be built."""

import json

from huggingface_hub import save_torch_state_dict

from support.maths import random_rows

LAYERS = 2


def save_llama(folder, seed=0, sharded=False):
    """Returns the tensors. If it is `sharded`, each is in a shard of its own."""
    shapes = {"gate_proj": (24, 16), "up_proj": (24, 16), "down_proj": (16, 24)}
    names = {f"model.layers.{n}.mlp.{name}.weight": shape for n in range(LAYERS) for name, shape in shapes.items()}
    tensors = {name: random_rows(*names[name], seed=100 * seed + index) for index, name in enumerate(names)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": LAYERS}))
    save_torch_state_dict(tensors, folder, max_shard_size=2000 if sharded else 10**9)
    return tensors


def assert_loads(modules, tensors):
    """The modules hold these tensors, and all of them."""
    loaded = {}
    for module in modules:
        weights = module.load()
        for role in ("gate", "up", "down"):
            loaded[f"{module.name}.{role}_proj.weight"] = getattr(weights, role).weight.T
    assert loaded.keys() == tensors.keys()
    assert all(loaded[name].equal(tensor) for name, tensor in tensors.items())
