"""What --quantize costs a model: the error of each module's rows on real hidden states, and the perplexity.

python -m benchmarks.quantization_accuracy [MODEL ...]
"""

import pydoc_data.topics
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import table
from gatedffn.loader import find_modules
from gatedffn_kernels import FusedExperts, FusedFFN, Weights, reference
from gatedffn_kernels.spec import QUANTIZE

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
TOPICS = ("execmodel", "objects", "exceptions", "import", "assignment", "comparisons", "function", "try")
TOKENS = 256  # from the start of each topic of Python's own help
STEP = 8  # every eighth token's row is compared with float64
HEADER = ("model", "FFN weights", "median row error", "99th percentile", "worst", "perplexity", "same next token")
LEGEND = f"""\
A row's error is ‖y − ref‖₂ / ‖ref‖₂ against float64 on the stored weights, for the float32 hidden states that the \
unchanged model gives each module at every {STEP}th token. The text is the first {TOKENS} tokens of {len(TOPICS)} \
topics of Python's built-in help. "Same next token" is the share of places where the likeliest token is the \
unchanged model's."""


def lines(source: str) -> Iterator[tuple[str, ...]]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        AutoTokenizer.from_pretrained(source),
    )
    texts = [tokenizer(pydoc_data.topics.topics[name], return_tensors="pt").input_ids[:, :TOKENS] for name in TOPICS]
    modules, label = {each.name: each.load() for each in find_modules([source])}, source.partition("/")[2] or source

    calls: dict[str, list[list[Tensor]]] = {name: [] for name in modules}
    for name, seen in calls.items():
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs, seen=seen: seen.append([each.flatten(0, -2)[::STEP].clone() for each in inputs])
        )
    perplexity, original = _predictions(model, texts)
    yield label, "transformers, float32", "", "", "", f"{perplexity:.3f}", ""
    inputs = {name: [torch.cat(each) for each in zip(*seen, strict=True)] for name, seen in calls.items()}
    exact = {name: _exact(weights, *inputs[name]) for name, weights in modules.items()}

    for quantize in (None, *QUANTIZE):
        errors = []
        for name, weights in modules.items():
            model.set_submodule(
                name, fused := (FusedExperts if weights.experts else FusedFFN)(weights, quantize=quantize)
            )
            errors.append((fused(*inputs[name]) - exact[name]).norm(dim=-1) / exact[name].norm(dim=-1))
        quantiles = torch.cat(errors).quantile(torch.tensor([0.5, 0.99, 1], dtype=torch.float64))
        perplexity, tokens = _predictions(model, texts)
        scores = f"{perplexity:.3f}", f"{(tokens == original).double().mean():.1%}"
        yield label, quantize or f"as stored, {fused.spec.format}", *(f"{each:.1e}" for each in quantiles), *scores


def _exact(weights: Weights, x: Tensor, *routes: Tensor) -> Tensor:
    return reference.experts(weights, x, *routes) if routes else reference.ffn(weights, x)[0]


def _predictions(model: nn.Module, texts: list[Tensor]) -> tuple[float, Tensor]:
    """The perplexity, and the likeliest next token at each place."""
    losses, tokens = [], []
    for ids in texts:
        logits = model(ids).logits[0, :-1]
        losses.append(nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none"))
        tokens.append(logits.argmax(dim=-1))
    return float(torch.cat(losses).mean().exp()), torch.cat(tokens)


if __name__ == "__main__":
    with torch.no_grad():
        print(table(HEADER, (line for source in sys.argv[1:] or MODELS for line in lines(source))))
    print(f"\n{LEGEND}")
