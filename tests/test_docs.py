"""The README and the manual say what the product does."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import fields
from functools import cache
from pathlib import Path

import pytest

from gatedffn.errors import APIError
from gatedffn.settings import Settings
from gatedffn_kernels import ACTIVATIONS
from support.server import serving

ROOT = Path(__file__).parent.parent
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def server():
    """Points a text at a server of the model that it names, or of the demo modules."""
    with ExitStack() as running:
        port = cache(lambda *sources: running.enter_context(serving(*sources)).port)
        yield lambda text: text.replace(":8000", f":{port(*(model for model in (SMALL, LARGE) if model in text))}")


@pytest.mark.parametrize("block", [block for page in PAGES for block in blocks(page, "console")], ids=lambda b: b[:60])
def test_each_curl_gives_the_response_that_is_shown(server, block):
    command, shown = block.removeprefix("$ ").splitlines()
    printed = subprocess.run(server(command), shell=True, capture_output=True, text=True, check=True).stdout
    assert json.loads(printed) == json.loads(shown, parse_float=lambda text: pytest.approx(float(text), 1e-4, 0))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (LARGE in "".join(found)))
        for page in PAGES
        if (found := blocks(page, "python"))
    ],
)
def test_each_pages_python_runs_from_top_to_bottom(server, page, tmp_path):
    program = "\n".join(map(server, blocks(page, "python")))
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_flag_metric_error_and_activation_is_documented(server):
    scraped = subprocess.check_output(server("curl -s 127.0.0.1:8000/metrics").split(), text=True)
    wanted = {
        "docs/operation.md": [
            *(f"--{each.name.replace('_', '-')}" for each in fields(Settings) if each.name != "sources"),
            *re.findall(r"^# TYPE (gatedffn_(?!process)\w+)", scraped, re.MULTILINE),
        ],
        "docs/api.md": [kind.code for kind in APIError.__subclasses__() if kind.status != 499],
        "docs/activations.md": [each.name for each in ACTIVATIONS],
    }
    assert [name for page, names in wanted.items() for name in names if f"`{name}`" not in PAGES[page]] == []
