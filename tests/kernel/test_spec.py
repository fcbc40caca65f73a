import subprocess
import sys
from math import inf, nan

import msgspec
import pytest

from gatedffn_kernels import Clamps, InputError, Spec
from gatedffn_kernels.spec import spec_of


def test_a_module_can_be_described_and_checked_without_torch():
    script = """
import sys
from gatedffn_kernels import activations, errors, spec, tolerances
assert spec.spec_of({"w_up": (2, 3), "w_down": (3, 2)}, "relu").flops_per_row == 24
assert activations.find_variant("swish")[0].check_parameter(3) == 1
assert not {"torch", "numba"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_spec_survives_a_trip_between_processes():
    spec = Spec("swish", True, 4, 8, 4, "mxfp4", Clamps(7, up_offset=1), 32, (3, 5), 4)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=Spec) == spec
    assert str(spec) == "swish, gate ≤ 7, up_offset 1, 2 of 32 experts, 4 → 8 → 4, mxfp4"


def test_stacked_shapes_in_either_spelling_give_a_mixture():
    shapes = {"gate_proj.weight": (3, 8, 4), "w_up": (3, 4, 8), "b_up": (3, 8), "down_proj.weight": (3, 5, 8)}
    assert spec_of(shapes, "swiglu", stacked=True) == Spec("silu", True, 4, 8, 5, "float32", Clamps(), 3, (0, 1, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"limit": each}, "limit is .* must be a positive number") for each in (0, -1, nan, inf, 1e39, "7", True)),
        ({"up_offset": nan}, "up_offset is nan"),
        ({"limit": 7, "clamp": "up"}, "must be 'gate' or 'activation'"),
        ({"clamp": "activation"}, "there is no limit"),
    ],
)
def test_clamps_that_make_no_sense_are_named(options, message):
    with pytest.raises(InputError, match=message):
        Clamps.of(**options)
