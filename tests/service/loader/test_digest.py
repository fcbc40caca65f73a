from dataclasses import replace

import pytest
import torch

from gatedffn.loader.digest import CHUNK_ELEMENTS, digest, expert_digests, mixture_digest
from gatedffn_kernels import Weights
from gatedffn_kernels.spec import QUANTIZED_FORMATS, Clamps
from support.maths import random_tensors

TENSORS = random_tensors(64, CHUNK_ELEMENTS // 64 + 32, biases=True, dtype=torch.bfloat16)  # more than one chunk


def digest_of(tensors, activation="silu", **options):
    return digest(Weights.named(tensors, activation, **options))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_strides_and_exact_casts_change_nothing(stored):
    tensors = random_tensors(64, 96, biases=True, dtype=stored)
    widened = {name: each.double() for name, each in tensors.items()}
    transposed = {name: each.t().contiguous().t() for name, each in tensors.items()}
    spaced = {name: each.repeat_interleave(2, dim=-1)[..., ::2] for name, each in tensors.items()}
    assert digest_of(tensors) == digest_of(widened) == digest_of(transposed) == digest_of(spaced)


def test_the_last_bit_of_any_tensor_counts():
    digests = {digest_of(TENSORS)}
    for name, tensor in TENSORS.items():
        changed = tensor.float()
        changed.view(-1).view(torch.int32)[-1] ^= 1
        digests.add(digest_of(TENSORS | {name: changed}))
    assert len(digests) == 1 + len(TENSORS)


def test_the_maths_counts():
    digests = [
        digest_of(TENSORS),
        digest_of(TENSORS, "gelu"),
        digest_of(TENSORS, "swish", beta=1.5),
        digest_of(TENSORS, "swish", beta=1.702),
        digest_of(TENSORS, clamps=Clamps(7)),
        digest_of(TENSORS, clamps=Clamps(7, "activation")),
        digest_of(TENSORS, clamps=Clamps(7, up_offset=1)),
        digest_of(TENSORS | {"w_gate": TENSORS["w_up"], "w_up": TENSORS["w_gate"]}),
    ]
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_the_scales_of_quantised_weights_count(format):
    weights = Weights.named(random_tensors(64, 96), "silu").quantized(format)
    up = weights.up
    if up.groups:
        up = replace(up, groups=replace(up.groups, scales=(2 * up.groups.scales.float()).to(up.groups.scales.dtype)))
    else:
        up = replace(up, scale=2 * up.scale)
    assert digest(weights) == digest(replace(weights)) != digest(replace(weights, up=up))


def test_the_digest_of_any_part_of_a_mixture_follows_from_those_of_its_experts():
    experts = [random_tensors(8, 12, seed=seed) for seed in range(4)]

    def mixture(held, ids):
        stacked = {name: torch.stack([experts[each][name] for each in held]) for name in experts[0]}
        return Weights.named(stacked, "silu", stacked=True).as_part(4, ids)

    whole = mixture(range(4), range(4))
    each = expert_digests(whole)
    assert each[2] == digest_of(experts[2])
    assert digest(mixture([1, 3], [1, 3])) == mixture_digest(whole.spec, {1: each[1], 3: each[3]})
    assert len({digest(whole), digest(mixture([1, 3], [1, 3])), digest(mixture([3, 1], [1, 3]))}) == 3
