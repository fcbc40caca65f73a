import asyncio
from contextlib import contextmanager

import pytest

from gatedffn.client import AsyncClient, Client


@contextmanager
def awaiting(*arguments, **options):
    """An `AsyncClient` whose methods are run to their end, so that one test suits both clients."""

    class Awaiting:
        def __getattr__(self, name):
            return lambda *args, **kwargs: runner.run(getattr(client, name)(*args, **kwargs))

    client = AsyncClient(*arguments, **options)
    with asyncio.Runner() as runner:
        try:
            yield Awaiting()
        finally:
            runner.run(client.close())


@pytest.fixture(params=[Client, awaiting], ids=["blocking", "async"])
def connect(request):
    return request.param
