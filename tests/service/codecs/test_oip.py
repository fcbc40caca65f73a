import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gatedffn.codecs import oip
from gatedffn.errors import APIError
from support.fuzz import mutations

TAIL = np.arange(4, dtype=np.float32).tobytes()
X = {"name": "x", "shape": [2, 2], "datatype": "FP32"}
BODIES = [
    (json.dumps({"inputs": [X | {"data": [0, 1, 2, 3]}], "id": "a"}).encode(), b""),
    (
        json.dumps({"inputs": [X | {"parameters": {"binary_data_size": 16}}], "parameters": {"timeout": 9}}).encode(),
        TAIL,
    ),
]


@settings(max_examples=600)
@given(st.sampled_from(BODIES).flatmap(lambda body: st.tuples(mutations(body[0]), st.just(body[1]))))
def test_a_damaged_body_is_rejected_or_read_as_it_stands(body):
    document, tail = body
    try:
        x = oip.decode(document, document + tail).tensors["x"]
    except APIError as error:
        assert error.status in (400, 422)  # noqa: PT017
    else:
        (stated,) = json.loads(document)["inputs"]
        assert list(x.shape) == stated["shape"]
        assert x.tobytes() == (tail or np.array(stated["data"], np.float32).tobytes())
