"""A real `gatedffn serve` process, and the calls that tests make to it."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import safetensors.torch
import torch
from prometheus_client.parser import text_string_to_metric_families

from support.maths import assert_rows_close

COMMAND = [sys.executable, "-m", "gatedffn"]
BINARY = {"content-type": "application/x-safetensors"}


def wait_until(condition, seconds=30):
    """What `condition` returns, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    def __init__(self, process, log_path, key):
        self.process = process
        self.log_path = log_path
        self.url = wait_until(self._announced_url, 300)
        self.port = httpx.URL(self.url).port
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=120, trust_env=False)

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Ready at http://\S+:(\d+)", self.log)
        return found and f"http://127.0.0.1:{found[1]}"

    @property
    def log(self):
        return self.log_path.read_text()

    def children(self, kind):
        """The running processes of `kind`, which is "server" for the workers or "engine"."""
        children = psutil.Process(self.process.pid).children()
        return [each for each in children if is_running(each) and f"gatedffn.{kind}" in each.cmdline()]

    def post_tensors(self, path, tensors, **options):
        """The response to a safetensors body."""
        body = safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
        return self.http.post(path, content=body, params=options, headers=BINARY)

    def compute(self, path, tensors, **options):
        """The tensors of a successful response to a safetensors body."""
        response = self.post_tensors(path, tensors, **options)
        assert response.status_code == 200, response.text
        return safetensors.torch.load(response.content)

    def metric(self, name, **labels):
        """The sum of the series of `gatedffn_<name>` that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"gatedffn_{name}" and labels.items() <= s.labels.items())


@contextmanager
def serving(*arguments, key=None, env=None, command=COMMAND, **popen):
    """Runs `gatedffn serve ARGUMENTS` on a free port until the block ends."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GATEDFFN_")}
    environment |= {"GATEDFFN_PORT": "0", "GATEDFFN_WORKERS": "1"}  # a second worker takes a second to start
    environment |= {**({"GATEDFFN_API_KEY": key} if key else {}), **(env or {})}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        line = [*command, "serve", *map(str, arguments)]
        with subprocess.Popen(line, env=environment, stdout=log, stderr=log, **popen) as process:
            try:
                server = Server(process, Path(log.name), key)
                with server.http:
                    yield server
            finally:
                process.kill()


def run_command(*arguments, env=None):
    line = [*COMMAND, *map(str, arguments)]
    return subprocess.run(line, env=os.environ | (env or {}), capture_output=True, text=True, timeout=300, check=False)


def assert_served_close(got, expected, bound=None):
    """For rows from a server on its default device."""
    assert_rows_close(got, expected, bound, device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def assert_error(response, status, message):
    assert response.status_code == status, response.text
    assert set(response.json()) == {"code", "detail"}
    assert re.search(message, response.json()["detail"]), response.json()["detail"]
    assert len(response.content) < 1000
