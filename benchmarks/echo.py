"""A bare ASGI app that returns each request's body: the least that a worker on uvicorn can cost.

python -m benchmarks.echo --port N
"""

import sys

import uvicorn

from gatedffn import allocator

BUFFER = memoryview(bytearray(4 << 20))  # stands for the shared memory; every request's body is the same


async def echo(scope, receive, send) -> None:
    length, more = 0, True
    while more:
        message = await receive()
        chunk, more = message.get("body", b""), message.get("more_body")
        BUFFER[length : length + len(chunk)] = chunk
        length += len(chunk)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % length)]})
    await send({"type": "http.response.body", "body": BUFFER[:length]})


if __name__ == "__main__":
    allocator.reuse_buffers()
    options = {"lifespan": "off", "access_log": False, "proxy_headers": False, "server_header": False, "ws": "none"}
    uvicorn.run(echo, port=int(sys.argv[-1]), log_level="warning", **options)
