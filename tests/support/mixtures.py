"""A checkpoint of one mixture of experts, written without transformers."""

import json

from safetensors.torch import save_file


def write_mixture(folder, stacked, top_k):
    """It serves as `model.layers.0.mlp.experts`. `stacked` has w_gate, w_up and w_down, [experts, in, out]."""
    experts, d_model, _ = stacked["w_up"].shape
    tensors = {
        f"model.layers.0.mlp.experts.{expert}.{name.removeprefix('w_')}_proj.weight": weights[expert].T.contiguous()
        for name, weights in stacked.items()
        for expert in range(experts)
    }
    save_file(tensors, folder / "model.safetensors")
    sizes = {"hidden_size": d_model, "num_hidden_layers": 1, "num_experts": experts, "num_experts_per_tok": top_k}
    (folder / "config.json").write_text(json.dumps({"model_type": "olmoe", **sizes}))
    return folder
