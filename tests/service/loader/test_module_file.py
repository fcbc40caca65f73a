import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import silu

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from gatedffn.loader.module_file import read_module_file
from gatedffn_kernels import FusedFFN
from support.maths import assert_rows_close, expected_ffn, random_rows, random_tensors

TENSORS = random_tensors(6, 6, biases=True)
PLAIN = random_tensors(6, 6, gated=False)
ALPHAS = torch.linspace(0.1, 0.6, 6)
X = random_rows(3, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my.block.safetensors"


def assert_computes(block, tensors, activation, **parameters):
    y = FusedFFN(block.load())(X)
    assert_rows_close(y, expected_ffn(tensors, activation, X, **parameters)[0])


@pytest.mark.parametrize(
    ("metadata", "extra", "activation", "parameters"),
    [
        ({"activation": "SwiGLU", "format_version": "1"}, {}, "silu", {}),
        ({"activation": "gelu_new", "format": "pt"}, {}, "gelu_tanh", {}),
        ({"activation": "swish", "beta": "1.702"}, {}, "swish", {"beta": 1.702}),
        ({"activation": "leaky_relu", "alpha": "2"}, {}, "leaky_relu", {"alpha": 2}),
        ({"activation": "prelu", "alpha": json.dumps(ALPHAS.tolist())}, {}, "prelu", {"alpha": ALPHAS}),
        ({"activation": "prelu"}, {"alpha": ALPHAS}, "prelu", {"alpha": ALPHAS}),
    ],
)
def test_a_module_file_is_one_module_named_after_it(path, metadata, extra, activation, parameters):
    save_file(TENSORS | extra, path, metadata)
    (block,) = find_modules([str(path)])
    assert (block.name, block.shapes.device.type) == ("my.block", "meta")
    assert_computes(block, TENSORS, activation, **parameters)


@pytest.mark.parametrize(
    ("metadata", "hidden"),
    [
        ({"limit": "0.5"}, lambda gate, up: silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)),
        ({"limit": "0.5", "clamp": "activation"}, lambda gate, up: silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5)),
        ({"up_offset": "1"}, lambda gate, up: silu(gate) * (up + 1)),
    ],
)
def test_clamps_are_read_from_the_metadata(path, metadata, hidden):
    save_file(TENSORS, path, {"activation": "swiglu", **metadata})
    t = {name: tensor.double() for name, tensor in TENSORS.items()}
    gate, up = (X.double() @ t[f"w_{role}"] + t[f"b_{role}"] for role in ("gate", "up"))
    assert_rows_close(FusedFFN(read_module_file(path, "m").load())(X), hidden(gate, up) @ t["w_down"] + t["b_down"])


def test_a_state_dict_is_read_as_out_by_in_even_when_square(path):
    state = {
        f"{name[2:]}_proj.{'weight' if name[0] == 'w' else 'bias'}": t.t().contiguous() for name, t in TENSORS.items()
    }
    save_file(state, path)
    assert_computes(read_module_file(path, "m", "swiglu"), TENSORS, "silu")


def test_a_module_file_beside_a_config_is_still_a_module_file(path):
    save_file(PLAIN, path, {"activation": "relu"})
    path.with_name("config.json").write_text('{"model_type": "llama"}')
    assert_computes(find_modules([str(path)])[0], PLAIN, "relu")


@pytest.mark.parametrize("flag", ["silu", "swiglu"])
def test_the_flag_may_repeat_what_the_file_says(path, flag):
    save_file(TENSORS, path, {"activation": "swiglu"})
    assert_computes(read_module_file(path, "m", flag), TENSORS, "silu")


@pytest.mark.parametrize(
    ("tensors", "metadata", "flag", "message"),
    [
        (TENSORS, {}, None, "does not name its activation; .* --activation"),
        (TENSORS, {"activation": "gelu"}, "gelu_tanh", "--activation is gelu_tanh, but .* says that it is geglu;"),
        (PLAIN, {"activation": "silu"}, "swiglu", "says that it is silu"),
        (PLAIN, {"activation": "swiglu"}, None, r"w_gate .* is missing"),
        (PLAIN, {"activation": "rleu"}, None, "try relu"),
        (PLAIN, {"activation": "relu", "format_version": "2"}, None, "format_version '2'.* upgrade"),
        (PLAIN, {"activation": "relu", "alpha": "0.1"}, None, "relu takes no parameter"),
        (PLAIN, {"activation": "prelu"}, None, "prelu needs alpha"),
        (PLAIN, {"activation": "prelu", "alpha": "0,25"}, None, "'0,25', but must be a JSON number"),
        (PLAIN, {"activation": "prelu", "alpha": "[1, 2]"}, None, "one value or 6"),
        (PLAIN | {"alpha": ALPHAS}, {"activation": "prelu", "alpha": "1"}, None, "both a tensor and in the metadata"),
        (PLAIN | {"w_up_scale": ALPHAS}, {"activation": "relu"}, None, "'w_up_scale' is not one of an FFN's tensors"),
        (PLAIN | {"w_up": torch.ones(6, 6, dtype=torch.int8)}, {"activation": "relu"}, None, "w_up is int8"),
        (PLAIN, {"activation": "relu", "swiglu_limit": "10"}, None, "sets 'swiglu_limit'"),
        (PLAIN, {"activation": "swish", "Beta": "5"}, None, "has 'Beta', .* did you mean beta"),
        (PLAIN, {"Activation": "gelu"}, "relu", "did you mean activation"),
        (PLAIN, {"activation": "relu", "limit": "7"}, None, "there is no gate"),
        (TENSORS, {"activation": "silu", "limit": "7,5"}, None, "limit in the metadata is '7,5'"),
        (TENSORS, {"activation": "silu", "limit": "0"}, None, "must be a positive number"),
        (TENSORS, {"activation": "silu", "limit": "7", "clamp": "up"}, None, "must be 'gate' or 'activation'"),
    ],
)
def test_a_file_whose_maths_is_in_doubt_is_refused(path, tensors, metadata, flag, message):
    save_file(tensors, path, metadata)
    with pytest.raises(SetupError, match=message):
        find_modules([str(path)], activation=flag)


def test_loading_fails_cleanly_once_the_file_is_replaced_or_gone(path):
    save_file(TENSORS, path, {"activation": "silu"})
    block = read_module_file(path, "m")
    save_file(TENSORS, path, {"activation": "gelu"})
    with pytest.raises(SetupError, match="changed while it was being loaded"):
        block.load()
    path.unlink()
    with pytest.raises(SetupError, match="No such file"):
        block.load()
