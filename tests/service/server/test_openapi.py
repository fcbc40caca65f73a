import subprocess
import sys

import pytest
from safetensors.torch import save

from support.maths import random_tensors
from support.server import serving

KEY = "open-sesame"
CHECKS = "status_code_conformance,content_type_conformance,response_schema_conformance,unsupported_method"


@pytest.fixture(scope="module")
def document(demo):
    return demo.http.get("/openapi.json").json()


def operations(document):
    return [(path, method, each) for path, methods in document["paths"].items() for method, each in methods.items()]


def test_whatever_schemathesis_sends_the_response_is_a_documented_one_and_never_500(demo, document, tmp_path):
    assert not any("500" in operation["responses"] for _, _, operation in operations(document))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{demo.url}/openapi.json", f"--checks={CHECKS}"]
    options = ["--phases=examples,coverage,fuzzing", "--max-examples=20", "--seed=0"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Tested: {len(operations(document))}" in result.stdout
    assert demo.metric("requests_total", status="500") == 0


def test_every_operation_documents_its_response_and_its_errors(document):
    for path, method, operation in operations(document):
        responses = operation["responses"]
        assert operation["summary"]
        assert "204" in responses or all("schema" in each for each in responses["200"]["content"].values()), (
            method,
            path,
        )
        assert path == "/metrics" or "503" in responses
    assert "HTTPValidationError" not in document["components"]["schemas"]


def test_every_example_succeeds_against_the_demo_modules(demo, document, tmp_path):
    with serving("--store", tmp_path, key=KEY) as writable:
        for path, method, operation in operations(document):
            in_path = (each for each in operation.get("parameters", []) if each["in"] == "path")
            url = path.format(**{each["name"]: next(iter(each["examples"].values()))["value"] for each in in_path})
            if method == "post":
                examples = operation["requestBody"]["content"]["application/json"]["examples"].values()
                responses = [demo.http.post(url, json=example["value"]) for example in examples]
            elif method == "get":
                responses = [demo.http.get(url)]
            else:
                responses = [
                    writable.http.request(method, url, content=save(random_tensors(4, 8), {"activation": "silu"}))
                ]
            assert responses
            assert all(response.is_success for response in responses), (method, url)
