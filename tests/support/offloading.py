"""The models that the tests of `gatedffn.remote` use, and how they are run."""

import torch

from gatedffn.remote import RemoteExperts, RemoteFFN
from support.checkpoints import D_MODEL, VOCABULARY

# One for each way of naming, storing or calling an FFN.
REPLACEABLE = (
    *("llama", "gpt2", "t5", "distilbert", "gemma3", "vit", "bloom"),
    *("mixtral", "granitemoe", "qwen2_moe", "gpt_oss", "llama4_text"),
)
REFUSED = {"bert": "BertLayer", "opt": "OPTDecoderLayer"}
WIDE = {"hidden_size": 2 * D_MODEL, "d_ff": 64}  # as quantised formats need
TOKENS = torch.arange(2, 12).view(2, 5)


def offloaded(model):
    """The served module's name, for each submodule that has been replaced."""
    return {name: each.module for name, each in model.named_modules() if isinstance(each, RemoteFFN | RemoteExperts)}


@torch.no_grad()
def output(model):
    if getattr(model, "main_input_name", None) == "pixel_values":
        return model(torch.linspace(-2, 2, 3 * VOCABULARY**2).view(1, 3, VOCABULARY, VOCABULARY))[0]
    return model(TOKENS, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})[0]
