"""`gatedffn inspect`: a source's modules, described without reading their weights."""

import json
from collections.abc import Sequence

from gatedffn.loader.lazy import LazyWeights
from gatedffn.messages import describe
from gatedffn.settings import format_size
from gatedffn_kernels import Spec

COLUMNS = ("name", "variant", "clamps", "d_model", "d_ff", "d_out", "experts", "top_k", "format", "memory")


def as_json(modules: Sequence[LazyWeights], quantize: str | None) -> str:
    served = ((each, each.served_shapes(quantize)) for each in modules)
    listed = [describe(each.name, shapes.spec, shapes.nbytes, each.revision) for each, shapes in served]
    return json.dumps({"modules": listed, "bytes": sum(each["bytes"] for each in listed)}, indent=2)


def as_table(modules: Sequence[LazyWeights], quantize: str | None) -> str:
    """A column that no module has a value for is left out."""
    served = [each.served_shapes(quantize) for each in modules]
    rows = [
        COLUMNS,
        *(_cells(each.name, shapes.spec, shapes.nbytes) for each, shapes in zip(modules, served, strict=True)),
    ]
    columns = [[cell or "-" for cell in column] for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    total = format_size(sum(each.nbytes for each in served))
    return "\n".join([*lines, f"Modules: {len(modules)}. Memory for their weights: {total}."])


def _cells(name: str, spec: Spec, nbytes: int) -> tuple[str, ...]:
    sizes = (spec.d_model, spec.d_ff, spec.d_out, spec.held_experts, spec.top_k or "")
    return name, spec.variant, str(spec.clamps), *map(str, sizes), spec.format, format_size(nbytes)
