import json

from gatedffn.commands.inspect import as_json, as_table
from gatedffn.loader import find_modules

SOURCES = ["random:swiglu:2048x768x128:mxfp4", "random:gelu:1024x4096:bfloat16"]


def test_a_mixture_shows_the_experts_held_and_their_stored_size():
    header, mixture, dense, _ = as_table(find_modules(SOURCES, ["*.experts.[0-7]", "*gelu*"]), None).splitlines()
    assert header.split()[:6] == ["name", "variant", "d_model", "d_ff", "d_out", "experts"]
    assert " 8 of 128 " in mixture
    assert mixture.split()[-2:] == ["mxfp4", "19.1MiB"]  # 8 × 3 × 2048 × 768 weights of 4¼ bits
    assert dense.split()[5] == "-"


def test_quantize_changes_only_what_is_not_quantised_yet():
    modules = json.loads(as_json(find_modules(SOURCES), "int4"))["modules"]
    expected = [("mxfp4", 128 * 3 * 2048 * 768 * 4.25 / 8), ("int4", 2 * 1024 * 4096 * 4.5 / 8)]
    assert [(each["format"], each["bytes"]) for each in modules] == expected
