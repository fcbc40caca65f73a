"""What --quantize int8 costs SmolLM2: the error of each block's rows on real hidden states, and its perplexity.

python -m benchmarks.int8_accuracy
"""

import math
import pydoc_data.topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import table
from gatedffn.loader import find_modules
from gatedffn_kernels import FusedFFN, reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("execmodel", "objects", "exceptions", "import", "assignment", "comparisons", "function", "try")
TOKENS = 512  # from the start of each topic of Python's own help


@torch.no_grad()
def run() -> str:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer(pydoc_data.topics.topics[name], return_tensors="pt").input_ids[:, :TOKENS] for name in TOPICS]
    blocks = {block.name: block.load() for block in find_modules([MODEL])}

    states: dict[str, list[Tensor]] = {name: [] for name in blocks}
    for name, seen in states.items():
        model.get_submodule(name).register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0][0]))
    rows = [("transformers, float32", "", "", "", f"{_perplexity(model, texts):.3f}")]
    inputs = {name: torch.cat(seen) for name, seen in states.items()}  # [tokens, d_model]
    exact = {name: reference.ffn(blocks[name], x)[0] for name, x in inputs.items()}

    for label, quantize in (("as stored, bfloat16", None), ("int8", "int8")):
        errors = []
        for name, weights in blocks.items():
            model.set_submodule(name, ffn := FusedFFN(weights, quantize=quantize))
            errors.append((ffn(inputs[name]) - exact[name]).norm(dim=-1) / exact[name].norm(dim=-1))
        quantiles = torch.cat(errors).quantile(torch.tensor([0.5, 0.99, 1], dtype=torch.float64))
        rows.append((label, *(f"{each:.1e}" for each in quantiles), f"{_perplexity(model, texts):.3f}"))
    return table(("FFN weights", "median row error", "99th percentile", "worst", "perplexity"), rows)


def _perplexity(model: nn.Module, texts: list[Tensor]) -> float:
    losses = [nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none") for ids in texts]
    return math.exp(torch.cat(losses).mean())


if __name__ == "__main__":
    print(run())
