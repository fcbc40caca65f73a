"""`gatedffn inspect`: a source's modules, described without reading their weights."""

import json
from typing import Any

from gatedffn.loader.lazy import LazyWeights
from gatedffn.messages import describe
from gatedffn.settings import format_size

COLUMNS = ("name", "variant", "d_model", "d_ff", "d_out", "dtype", "memory")


def describe_block(block: LazyWeights, quantize: str | None) -> dict[str, Any]:
    shapes = block.served_shapes(quantize)
    return describe(block.name, shapes.spec, shapes.nbytes, block.revision)


def as_json(modules: list[dict[str, Any]]) -> str:
    return json.dumps({"modules": modules, "bytes": sum(each["bytes"] for each in modules)}, indent=2)


def as_table(modules: list[dict[str, Any]]) -> str:
    sized = [{**each, "memory": format_size(each["bytes"])} for each in modules]
    rows = [COLUMNS, *([str(each[column]) for column in COLUMNS] for each in sized)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = format_size(sum(each["bytes"] for each in modules))
    return "\n".join([*lines, f"Modules: {len(modules)}. Memory for their weights: {total}."])
