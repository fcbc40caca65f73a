import json
import socket
import subprocess
import sys

import pytest
import torch

import gatedffn
from support.maths import assert_rows_close, expected_ffn, random_rows
from support.server import run_command, serving


def assert_one_line(result, message):
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("ERROR: ")
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["--prot", "1"], {}, "--port"),
        (["--port", "70000"], {}, "not a port"),
        (["--max-body", "lots"], {}, "not a size such as 64MiB"),
        ([], {"GATEDFFN_BACKEND": "tpu"}, "'tpu' is not one of"),
        ([], {"GATEDFFN_API_KEY": " "}, "GATEDFFN_API_KEY is empty"),
        (["--device", "cuda:99"], {}, "there is no cuda:99"),
        (["--device", "cpu,gpu"], {}, "--device has 'gpu', but must be"),
        (["--device", "cpu", "--backend", "triton"], {"TRITON_INTERPRET": "0"}, "it needs CUDA, or TRITON_INTERPRET=1"),
        (["./no/such/folder"], {}, "no/such/folder"),
        (["random:swiglu:1000000x1000000"], {}, "choose fewer with --only"),
        (["./weights.safetensors", "--host", "0.0.0.0"], {}, "needs GATEDFFN_API_KEY, or --allow-anonymous"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list | dict) else "",
)
def test_a_mistake_at_start_up_is_one_line(arguments, env, message):
    assert_one_line(run_command("serve", *arguments, env={"GATEDFFN_PORT": "0"} | env), message)


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run_command("serve", "--port", taken.getsockname()[1]), "Address already in use")


def test_every_flag_has_an_environment_variable(module_files, module_contents):
    env = {
        "GATEDFFN_SOURCES": " ".join(f"m={path}" for path in module_files.values()),
        "GATEDFFN_ONLY": "m.wi* m.plain",
        "GATEDFFN_BACKEND": "torch",
        "GATEDFFN_QUANTIZE": "int8",
        "GATEDFFN_MAX_BATCH_ROWS": "2",
    }
    with serving(env=env) as server:
        listed = server.http.get("/modules").json()["modules"]
        assert {(each["name"], each["backend"], each["dtype"]) for each in listed} == {
            ("m.wide", "torch", "int8"),
            ("m.plain", "torch", "int8"),
        }
        x = random_rows(5, 96)
        y = server.compute("/ffn/swiglu", {"x": x})["y"]
        assert_rows_close(y, expected_ffn(module_contents["wide"][0], "silu", x)[0], bound=0.03)
        assert server.metric("batch_rows_count") == 3


def test_the_port_that_kubernetes_injects_is_ignored():
    show = "from gatedffn import cli; from gatedffn.supervisor import serve; serve.serve = print; cli.main()"
    env = {"GATEDFFN_PORT": "tcp://10.0.0.1:80"}
    result = subprocess.run([sys.executable, "-c", show, "serve"], env=env, capture_output=True, text=True, check=True)
    assert "host='127.0.0.1', port=8000" in result.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests already run these kernels, on the GPU")
def test_the_gpu_kernels_serve_in_the_interpreter(module_files, module_contents):
    with serving(module_files["biased"], "--backend=triton", "--device=cpu", env={"TRITON_INTERPRET": "1"}) as server:
        assert server.http.get("/health").json()["backend"] == "triton"
        for dtype in (torch.float32, torch.bfloat16):
            x = random_rows(3, 33, dtype=dtype)
            y = server.compute("/ffn/swiglu", {"x": x})["y"]
            assert_rows_close(y, expected_ffn(module_contents["biased"][0], "silu", x)[0])
        assert server.http.post("/activations/swiglu", json={"gate": 1, "up": 2}).json()["y"] == pytest.approx(1.462117)


def test_inspect_lists_modules_and_their_memory_without_loading_them(module_files):
    report = json.loads(run_command("inspect", "big=random:geglu:1000000x1000000:bfloat16", "--json").stdout)
    (module,) = report["modules"]
    assert (module["variant"], module["d_ff"], module["bytes"], report["bytes"]) == ("geglu", 10**6, 6e12, 6e12)
    table = run_command("inspect", module_files["wide"]).stdout.splitlines()
    assert table[1].split() == ["wide", "swiglu", "96", "200", "96", "bfloat16", "112.5KiB"]


def test_help_and_version_do_not_load_torch():
    check = "import sys, gatedffn.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
    assert run_command("--version").stdout.strip() == gatedffn.__version__
    assert "serve" in run_command().stdout


def test_check_reports_on_the_modules_that_it_is_given(module_files):
    result = run_command("check", module_files["biased"])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "biased: swiglu, 33 → 70 → 9, float16" in result.stdout
    assert result.stdout.endswith("Passed.\n")


def test_quantize_takes_int4():
    report = json.loads(run_command("inspect", "random:swiglu:64x64", "--quantize", "int4", "--json").stdout)
    assert (report["modules"][0]["format"], report["bytes"]) == ("int4", 3 * 64 * 64 * 4.5 / 8)
