"""A peer's settings, which it gets on its command line."""

import argparse
import json
from typing import NamedTuple


class Setting(NamedTuple):
    runtime: str  # a key of runtimes.RUNTIMES
    workers: int = 1  # processes
    threads: int = 1  # in each
    batch: int = 1  # the most requests in a batch; 1 turns batching off
    wait_ms: int = 0  # for a batch to fill


def read_command_line() -> tuple[str, Setting, int]:
    """The module file, the setting and the port."""
    parser = argparse.ArgumentParser()
    parser.add_argument("layer")
    parser.add_argument("setting", type=json.loads)
    parser.add_argument("--port", type=int)
    given, _ = parser.parse_known_args()
    return given.layer, Setting(*given.setting), given.port
