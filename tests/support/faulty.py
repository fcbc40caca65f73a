"""`gatedffn`, with engines whose modules misbehave when a batch begins with one of these values."""

import os
import runpy
import sys
import time
from pathlib import Path

WAIT, RAISE, EXHAUST, BREAK_DEVICE = 1001, 1002, 1003, 1004
COMMAND = [sys.executable, __file__]


def wait_while(variable):
    while Path(os.environ[variable]).exists():
        time.sleep(0.005)


def run_engine():
    import numpy as np
    import torch

    from gatedffn.engine.cuda import StagedRunner
    from gatedffn.engine.device import Device
    from gatedffn.engine.runner import DirectRunner

    devices = []

    def load(device, *arguments, load=Device.load):
        wait_while("HOLD_LOADING")
        devices.append(device)
        return load(device, *arguments)

    def faulty(call):
        def run(runner, rows, parts, threads=None):
            signal = np.frombuffer(parts[0][0], runner.inputs[0][0], 1)[0]
            if signal == WAIT:
                print("holding an engine thread", flush=True)
                wait_while("HOLD_DEVICE")
            if signal == RAISE:
                raise ZeroDivisionError("a secret detail")
            if signal == EXHAUST:
                raise torch.OutOfMemoryError
            if signal == BREAK_DEVICE:
                devices[0].fail("cuda:0 has failed: an illegal memory access")
            call(runner, rows, parts, threads)

        return run

    Device.load = load
    for kind in (DirectRunner, StagedRunner):
        kind.__call__ = faulty(kind.__call__)
    runpy.run_module("gatedffn.engine", run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "gatedffn.engine":
        run_engine()
    from gatedffn import cli
    from gatedffn.supervisor import children

    children.ENGINE_COMMAND = [*COMMAND, "gatedffn.engine"]
    cli.main()
