"""Two real servers behind deploy/nginx.conf, under load."""

import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from safetensors.torch import save_file

from gatedffn.client import Client
from support.maths import expected_ffn, random_rows, random_tensors
from support.server import assert_served_close, serving, wait_until
from support.tools import ROOT, find_tool

CLIENTS, D_MODEL, KEY = 4, 64, "key"
MAIN_CONF = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
    include site.conf;
}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(folder, first, second):
    port = free_port()
    site = (ROOT / "deploy/nginx.conf").read_text()
    for usual, actual in {8000: port, 8001: first.port, 8002: second.port}.items():
        site = site.replace(f":{usual}", f":{actual}")
    (folder / "site.conf").write_text(site)
    (folder / "nginx.conf").write_text(MAIN_CONF)
    with subprocess.Popen([find_tool("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@contextmanager
def load(url, weights):
    """Sends distinct rows until the block ends, and then raises any failure or wrong response."""
    done = threading.Event()

    def send(seed):
        with Client(url, KEY) as client:
            while not done.is_set():
                seed += CLIENTS
                x = random_rows(1 + seed % 7, D_MODEL, seed=seed)
                assert_served_close(client.ffn(x, module="block"), expected_ffn(weights, "silu", x)[0])
                done.wait(0.005)  # leaves a small machine some time for starting a replica

    with ThreadPoolExecutor(CLIENTS) as pool:
        senders = [pool.submit(send, number) for number in range(CLIENTS)]
        try:
            yield
        finally:
            done.set()
            for sender in senders:
                sender.result()


def wait_for_traffic(replica):
    before = replica.metric("batch_requests_sum")
    wait_until(lambda: replica.metric("batch_requests_sum") > before + 50)


def test_no_request_fails_or_is_wrong_while_replicas_restart_and_die(tmp_path):
    weights = random_tensors(D_MODEL, 256)
    save_file(weights, tmp_path / "block.safetensors", {"activation": "silu"})
    with ExitStack() as stack:

        def start(*flags):
            return stack.enter_context(serving(tmp_path / "block.safetensors", "--threads", 1, *flags, key=KEY))

        first, second = start(), start()
        with nginx(tmp_path, first, second) as url, load(url, weights):
            wait_for_traffic(first)
            wait_for_traffic(second)

            first.process.send_signal(signal.SIGTERM)
            assert first.process.wait(30) == 0
            first = start("--port", first.port)
            wait_for_traffic(first)

            first.process.kill()
            wait_for_traffic(second)
