"""The OpenAPI file's examples that depend on what is served, so that each one runs as it stands."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from gatedffn.messages import ModuleSpec
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.spec import Spec

DEMO = "demo.swiglu", Spec("silu", gated=True, d_model=4, d_ff=16, d_out=4, format="float32")
POSTED = {"x": [1, 0], "w_gate": [[1], [0]], "w_up": [[2], [0]], "w_down": [[1, -1]]}
DATATYPES = {"x": "FP32", "expert_ids": "INT64", "expert_weights": "FP32"}


def as_examples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {"summary": name.replace("_", " "), "value": value} for name, value in values.items()}


def with_examples(document: dict[str, Any], modules: Iterable[ModuleSpec]) -> dict[str, Any]:
    """A copy of `document` whose examples call the narrowest of `modules`, or with none a demo module."""
    served = sorted(((each.name, each.spec) for each in modules), key=lambda pair: pair[1].d_model)
    name, spec = served[0] if served else DEMO
    bodies = _bodies(served or [DEMO], posted_first=not served)
    in_path = {"variant": spec.variant, "model": name}

    document = deepcopy(document)
    for operation in (each for methods in document["paths"].values() for each in methods.values()):
        route = operation["operationId"]
        if route in bodies:
            operation["requestBody"]["content"]["application/json"]["examples"] = as_examples(bodies[route])
        for parameter in operation.get("parameters", []):
            if value := name if route == "get_module" else in_path.get(parameter["name"]):
                parameter["examples"] = {"served": {"summary": value, "value": value}}
            # Swagger UI would send a default, and so contradict a body that sets the same option.
            parameter["schema"].pop("default", None)
    return document


def _bodies(served: list[tuple[str, Spec]], posted_first: bool) -> dict[str, dict[str, Any]]:
    """By route, and then by the example's name. Swagger UI fills in the first."""
    name, spec = served[0]
    parameter = find_variant(spec.variant)[0].parameter
    posted = {"posted_weights": POSTED | ({parameter.name: 0.25} if parameter else {})}
    resident = {"resident": {"module": name, **_tensors(spec)}}
    mixture = next(({"mixture": {"module": name, **_tensors(spec)}} for name, spec in served if spec.experts), {})
    inputs = [
        {"name": key, "shape": [1, len(data)], "datatype": DATATYPES[key], "data": data}
        for key, data in _tensors(spec).items()
    ]
    return {
        "run_variant": posted | resident if posted_first else resident | posted,
        "run_module": resident if spec.experts else resident | mixture,
        "infer": {"one_row": {"inputs": inputs}},
        "infer_version": {"one_row": {"inputs": inputs}},
    }


def _tensors(spec: Spec) -> dict[str, list[Any]]:
    """One row, last because it is long."""
    ids = spec.expert_ids[: spec.top_k or 2]
    x = [1 + column % 4 for column in range(spec.d_model)]
    return {"expert_ids": list(ids), "expert_weights": [1 / len(ids)] * len(ids), "x": x} if ids else {"x": x}
