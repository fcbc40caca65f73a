"""Starting a worker or an engine."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, cast

from gatedffn.ipc import Channel, socket_pair
from gatedffn.messages import Start
from gatedffn.metrics import Table
from gatedffn.settings import Settings

# -P keeps the working directory's files from shadowing packages.
WORKER_COMMAND = [sys.executable, "-P", "-m", "gatedffn.server"]
ENGINE_COMMAND = [sys.executable, "-P", "-m", "gatedffn.engine"]
DEFAULT_ENVIRONMENT = {
    "GOMP_SPINCOUNT": "300",  # by default OpenMP's idle threads spin for milliseconds, on cores that the workers need
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core, and multiplies nothing here
}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
EXIT_SECONDS = 1.5  # for a child to finish once its channel has closed


class Child:
    """A child exits when its channel closes, so it cannot outlive the supervisor."""

    def __init__(
        self, command: Sequence[str], settings: Settings, index: int, table: Table, handle: Callable[..., Any]
    ) -> None:
        ours, theirs = socket_pair()
        # Ctrl-C and systemd signal every process, but only the supervisor may react. A child inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                command,
                env=DEFAULT_ENVIRONMENT | os.environ,
                pass_fds=[theirs, table.descriptor],
                stdin=subprocess.PIPE,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)
        with suppress(BrokenPipeError), cast(IO[bytes], self.process.stdin) as stdin:
            pickle.dump(Start(settings, index, theirs, table.descriptor), stdin)
        self.channel = Channel(ours, handle)

    async def stop(self) -> int:
        """Its exit status, which is negative if a signal ended it."""
        self.channel.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_SECONDS):
                while self.process.poll() is None:
                    await asyncio.sleep(0.005)
        self.process.kill()
        return self.process.wait()


def describe_exit(status: int) -> str:
    return (
        f"exited with status {status}"
        if status >= 0
        else f"was ended by signal {-status} ({signal.strsignal(-status)})"
    )
