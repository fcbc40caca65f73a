import itertools

import pytest
import torch

from gatedffn_kernels.gpu.packing import Packed
from gatedffn_kernels.gpu.tiles import PRODUCTS, PROJECTIONS, SMALLEST_ARCH, Gpu, product_of, read_table, tiles_for
from support.tiles import random_weights

H100 = Gpu(tiles_for(90), processors=132)


@pytest.mark.parametrize("arch", sorted({tile.arch for tile in read_table()}))
def test_the_tiles_of_each_product_and_projection_start_at_16_rows_and_rise(arch):
    for kind in itertools.product(PRODUCTS, PROJECTIONS):
        heights = [tile.block_m for tile in tiles_for(arch) if (tile.product, tile.projection) == kind]
        assert heights[0] == 16, kind
        assert heights == sorted(heights), kind


def test_a_mixtures_tiles_ask_for_nothing_that_its_kernel_lacks():
    tiles = [tile for tile in read_table() if tile.projection.startswith("experts")]
    assert not any(tile.tma == 2 or tile.persistent or tile.cublas for tile in tiles)


def test_cublas_is_only_asked_for_what_it_can_multiply_and_descriptors_only_of_hopper_on():
    assert all(tile.product == "direct" for tile in read_table() if tile.cublas)
    assert all(tile.arch >= 90 for tile in read_table() if tile.tma)


def test_an_unlisted_architecture_gets_the_tiles_that_need_least():
    assert tiles_for(200) == tiles_for(SMALLEST_ARCH)


@pytest.mark.parametrize(("rows", "height"), [(16, 16), (32, 32), (64, 64), (128, 128), (8192, 256)])
def test_a_large_layer_gets_a_tile_as_tall_as_its_batch(rows, height):
    tile, splits = H100.choose("direct", "up", rows, 2 * 14336, 4096)
    assert (tile.block_m, splits) == (height, 1)


def test_a_small_layer_keeps_small_tiles_so_that_the_gpu_is_busy():
    tile, _ = H100.choose("direct", "up", 256, 2 * 1536, 576)
    assert tile.programs(256, 2 * 1536) >= 132


def test_a_toy_layer_needs_one_tile():
    assert H100.choose("direct", "up", 8192, 128, 64) == H100.choose("direct", "up", 16, 128, 64)


def test_a_deep_product_with_few_tiles_is_split_and_a_shallow_or_tall_one_is_not():
    tile, splits = H100.choose("direct", "down", 16, 4096, 14336)
    assert 100 <= tile.programs(16, 4096) * splits <= 132
    assert H100.choose("direct", "down", 16, 64, 512)[1] == 1
    assert H100.choose("direct", "down", 8192, 4096, 14336)[1] == 1


@pytest.mark.parametrize(
    ("format", "products"),
    [
        ("bfloat16", ["direct", "pieces", "pieces"]),
        ("float16", ["wide", "direct", "wide"]),
        ("float32", ["wide", "wide", "wide"]),
        ("int8", ["8bit", "8bit", "pieces"]),
        ("fp8", ["8bit", "8bit", "wide"]),
        ("int4", ["4bit", "4bit", "wide"]),
        ("mxfp4", ["4bit", "4bit", "pieces"]),
    ],
)
def test_weights_are_never_rounded_to_less_than_the_rows_dtype(format, products):
    packed = Packed.of(random_weights(8, 8, format=format).up)
    assert [product_of(x, packed) for x in (torch.bfloat16, torch.float16, torch.float32)] == products
