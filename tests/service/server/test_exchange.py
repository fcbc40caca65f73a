import asyncio
import threading

import pytest

from gatedffn.errors import DeadlineError
from gatedffn.server.exchange import Exchange


@pytest.mark.parametrize("commits", [False, True])
def test_an_abandoned_request_outlasts_its_thread_and_a_commit_stands(commits):
    may_end, exchanges = threading.Event(), []

    async def request():
        exchanges.append(Exchange(None, {"headers": []}, None, None))
        return await exchanges[0].in_thread(may_end.wait, 30, commits=commits)

    async def scenario():
        task = asyncio.create_task(request())
        await asyncio.sleep(0)
        exchanges[0].abandon(DeadlineError())
        assert not (await asyncio.wait([task], timeout=0.05))[0]
        may_end.set()
        return await asyncio.gather(task, return_exceptions=True)

    (outcome,) = asyncio.run(scenario())
    assert outcome is True if commits else isinstance(outcome, DeadlineError)
