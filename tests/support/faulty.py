"""`gatedffn`, with modules that misbehave when a batch begins with one of these values."""

import os
import time
from dataclasses import replace
from pathlib import Path

import torch

from gatedffn import cli
from gatedffn.engine.device import Engine

WAIT, RAISE, EXHAUST, BREAK_DEVICE = 1001, 1002, 1003, 1004
load = Engine.load


def load_faulty(engine, block):
    while Path(os.environ["HOLD_LOADING"]).exists():
        time.sleep(0.005)
    module = load(engine, block)

    def run(parts, hidden):
        signal = parts[0][0, 0]
        if signal == WAIT:
            print("holding a lane", flush=True)
            while Path(os.environ["HOLD_DEVICE"]).exists():
                time.sleep(0.005)
        if signal == RAISE:
            raise ZeroDivisionError("a secret detail")
        if signal == EXHAUST:
            raise torch.OutOfMemoryError
        if signal == BREAK_DEVICE:
            engine.failure = "cuda:0 has failed: an illegal memory access"
        return module.run(parts, hidden)

    return replace(module, run=run, inline_rows=0, turn_rows=0)


if __name__ == "__main__":
    Engine.load = load_faulty
    cli.main()
