import pytest
import torch

from gatedffn.client import Client
from gatedffn.remote.cores import RUNTIME, shares_cores, with_idle_threads_asleep


def test_idle_threads_sleep_during_a_call_and_wake_however_it_ends():
    def interrupt():
        raise KeyboardInterrupt

    assert with_idle_threads_asleep(RUNTIME.omp_get_num_threads) == torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        with_idle_threads_asleep(interrupt)
    assert RUNTIME.omp_get_level() == 0
    assert torch.ones(1 << 20).sum() == 1 << 20


@pytest.mark.parametrize(
    ("host", "device", "expected"),
    [("localhost", "cpu", True), ("[::1]", "cpu", True), ("127.0.0.1", "cuda:0", False), ("ffn.test", "cpu", False)],
)
def test_only_a_cpu_server_on_loopback_shares_the_cores(host, device, expected):
    assert shares_cores(Client(f"http://{host}:8000"), {"device": device}) == expected
