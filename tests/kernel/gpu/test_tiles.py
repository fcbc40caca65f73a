import pytest
import torch

from gatedffn_kernels.gpu.tiles import SMALLEST_ARCH, Gpu, product_of, read_table, tiles_for

H100 = Gpu(tiles_for(90), processors=132)


@pytest.mark.parametrize("arch", sorted({tile.arch for tile in read_table()}))
@pytest.mark.parametrize("product", ["direct", "int8", "pieces", "wide"])
@pytest.mark.parametrize("step", ["up", "down"])
def test_each_ladder_starts_at_16_rows_and_rises(arch, product, step):
    heights = [tile.rows for tile in tiles_for(arch) if (tile.product, tile.step) == (product, step)]
    assert heights[0] == 16
    assert heights == sorted(heights)


def test_cublas_is_only_asked_for_what_it_can_multiply_and_descriptors_only_of_hopper_on():
    assert all(tile.product == "direct" for tile in read_table() if tile.cublas)
    assert all(tile.arch >= 90 for tile in read_table() if tile.tma)


def test_an_unlisted_architecture_gets_the_tiles_that_need_least():
    assert tiles_for(200) == tiles_for(SMALLEST_ARCH)


@pytest.mark.parametrize(("rows", "height"), [(16, 16), (32, 32), (64, 64), (128, 128), (8192, 256)])
def test_a_large_layer_gets_a_tile_as_tall_as_its_batch(rows, height):
    tile, splits = H100.choose("direct", "up", rows, 2 * 14336, 4096)
    assert (tile.rows, splits) == (height, 1)


def test_a_small_layer_keeps_small_tiles_so_that_the_gpu_is_busy():
    tile, _ = H100.choose("direct", "up", 256, 2 * 1536, 576)
    assert tile.count(256, 2 * 1536) >= 132


def test_a_toy_layer_needs_one_tile():
    assert H100.choose("direct", "up", 8192, 128, 64) == H100.choose("direct", "up", 16, 128, 64)


def test_a_deep_product_with_few_tiles_is_split_and_a_shallow_or_tall_one_is_not():
    tile, splits = H100.choose("direct", "down", 16, 4096, 14336)
    assert 100 <= tile.count(16, 4096) * splits <= 132
    assert H100.choose("direct", "down", 16, 64, 512)[1] == 1
    assert H100.choose("direct", "down", 8192, 4096, 14336)[1] == 1


def test_only_operands_that_need_no_rounding_are_multiplied_directly():
    assert product_of(torch.bfloat16, torch.bfloat16) == "direct"
    assert product_of(torch.float16, torch.int8) == "int8"
    assert product_of(torch.float16, torch.bfloat16) == product_of(torch.float32, torch.int8) == "pieces"
    assert product_of(torch.bfloat16, torch.float16) == product_of(torch.float32, torch.float32) == "wide"
