"""The two ways of offering load. A closed loop waits for responses, and an open loop sends at a fixed rate."""

import asyncio
import itertools
import math
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter, process_time

from gatedffn.client.nonblocking import Pool
from gatedffn.commands.loadtest.plan import Load
from gatedffn.commands.loadtest.samples import Sample
from gatedffn.commands.loadtest.tally import Tally

REFUSED_STATUSES = (429, 503)
MOST_IN_FLIGHT = 1000  # in an open loop; later requests wait in the tester, and that counts in their latency
GRACE_SECONDS = 0.1  # after an open loop's end, for requests that are a little behind
PAUSE_SECONDS = 0.01  # a closed loop's client pauses after an error, or it would spin


class Driver:
    """Offers one stage's load."""

    def __init__(self, pool: Pool, rounds: Sequence[Sequence[Sample]]) -> None:
        """Each round has a sample for each module, in the order of a model's layers."""
        self._pool, self._rounds = pool, rounds
        self.tally = Tally()

    async def offer(self, load: Load, seconds: float, timeout: float) -> None:
        tally, cpu_began = self.tally, process_time()
        loop = self._closed_loop if load.loop == "closed" else self._open_loop
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds + timeout), asyncio.TaskGroup() as tasks:
                await loop(tasks, load.level, seconds)
        tally.tester_cpu = (process_time() - cpu_began) / max(seconds, tally.last_response - tally.began)
        self._pool.close()

    async def _closed_loop(self, tasks: asyncio.TaskGroup, clients: float, seconds: float) -> None:
        async def client(samples: Iterator[Sample]) -> None:
            while perf_counter() < self.tally.began + seconds:
                if not await self._request(next(samples)):
                    await asyncio.sleep(PAUSE_SECONDS)

        for number in range(int(clients)):
            tasks.create_task(client(self._samples(number / clients)))

    async def _open_loop(self, tasks: asyncio.TaskGroup, rate: float, seconds: float) -> None:
        tally, slots, unblocked = self.tally, asyncio.Semaphore(MOST_IN_FLIGHT), 0.0
        tally.unsent, samples = math.ceil(round(rate * seconds, 6)), self._samples(0)

        async def request(planned: float) -> None:
            await self._request(next(samples), planned)
            slots.release()

        with _fine_sleep() as sleep:
            for number in range(tally.unsent):
                planned = tally.began + number / rate
                await sleep(planned - perf_counter())
                is_blocked = slots.locked()
                tally.waited += is_blocked
                await slots.acquire()
                if (now := perf_counter()) > tally.began + seconds + GRACE_SECONDS:
                    break
                if is_blocked:  # the server caused the delay so far, not the tester
                    unblocked = now
                tally.lags.add(now - max(planned, unblocked))
                tally.unsent -= 1
                tasks.create_task(request(planned))

    def _samples(self, phase: float) -> Iterator[Sample]:
        """An endless cycle. `phase`, from 0 to 1, sets its first round and layer, as real clients are not in step."""
        rounds, layers = len(self._rounds), len(self._rounds[0])
        for step in itertools.count(int(phase * rounds) * layers + int(phase * layers)):
            yield self._rounds[step // layers % rounds][step % layers]

    async def _request(self, sample: Sample, planned: float | None = None) -> bool:
        """Whether it was served. Its latency runs from `planned`, or else from the moment that it is sent."""
        tally = self.tally
        try:
            connection = await self._pool.take()
            began = planned or perf_counter()
            status, _, body = await connection.exchange([sample.message])
        except OSError as error:
            tally.failures[str(error)] += 1
            return False
        except asyncio.CancelledError:
            tally.failures["no response within --timeout"] += 1
            raise
        tally.last_response = perf_counter()
        self._pool.give_back(connection)
        if status in REFUSED_STATUSES:
            tally.refused += 1
        elif status != 200:
            tally.failures[f"status {status}"] += 1
        elif sample.accepts(body):
            tally.right += 1
            tally.latencies.add(tally.last_response - began)
        else:
            tally.wrong += 1
        return status == 200


@contextmanager
def _fine_sleep() -> Iterator[Callable[[float], Awaitable[None]]]:
    """Sleeps on SIGALRM. The event loop's timers round to whole milliseconds, and many responses take less."""
    loop, alarm = asyncio.get_running_loop(), asyncio.Event()

    async def sleep(seconds: float) -> None:
        alarm.clear()
        if seconds > 0:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            await alarm.wait()
        else:
            await asyncio.sleep(0)

    loop.add_signal_handler(signal.SIGALRM, alarm.set)
    try:
        yield sleep
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        loop.remove_signal_handler(signal.SIGALRM)
