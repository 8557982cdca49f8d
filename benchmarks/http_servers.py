"""Compares HTTP servers by the CPU time that they spend on each server-sent event.

    pip install aiohttp uvicorn httptools 'granian>=3' uvloop psutil
    python benchmarks/http_servers.py

Each runs as the gateway would run it: inside a uvloop loop that it does not own, with every stream
woken once a step to send one small chunk.
"""

import asyncio
import socket
import statistics
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

import psutil
import uvloop

HOST = "127.0.0.1"
STREAMS = 250
STEPS = 100
STEP_SECONDS = 0.01
ROUNDS = 3
CHUNK = b"data: " + b"x" * 180 + b"\n\n"
step = asyncio.Event()


async def chunks() -> AsyncIterator[bytes]:
    for _ in range(STEPS):
        await step.wait()
        yield CHUNK


async def serve_aiohttp(port: int) -> None:
    from aiohttp import web

    async def handle(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        async for chunk in chunks():
            await response.write(chunk)
        return response

    app = web.Application()
    app.router.add_get("/", handle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, HOST, port, backlog=STREAMS).start()


async def asgi_app(_scope: Any, _receive: Any, send: Any) -> None:
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    async for chunk in chunks():
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


async def serve_uvicorn(port: int) -> None:
    from uvicorn import Config, Server

    config = Config(asgi_app, HOST, port, http="httptools", lifespan="off", log_level="error")
    await Server(config).serve()


async def rsgi_app(_scope: Any, protocol: Any) -> None:
    transport = protocol.writer(200, [("content-type", "text/event-stream")])
    async for chunk in chunks():
        await transport.write_bytes(chunk)


async def serve_granian(port: int, app: Any, interface: str) -> None:
    from granian.server.embed.asyncio import Server

    await Server(
        app, HOST, port, interface=interface, backlog=1024, backpressure=1024, log_enabled=False
    ).serve()


SERVERS = {
    "aiohttp": serve_aiohttp,
    "uvicorn": serve_uvicorn,
    "granian-asgi": lambda port: serve_granian(port, asgi_app, "asginl"),
    "granian-rsgi": lambda port: serve_granian(port, rsgi_app, "rsgi"),
}


async def serve(name: str, port: int) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(SERVERS[name](port))
        while True:
            await asyncio.sleep(STEP_SECONDS)
            step.set()
            step.clear()


async def read_stream(port: int) -> None:
    while True:
        try:
            reader, writer = await asyncio.open_connection(HOST, port)
            break
        except ConnectionRefusedError:  # The server is still starting.
            await asyncio.sleep(0.05)
    writer.write(b"GET / HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
    if (await reader.read()).count(CHUNK) != STEPS:
        raise RuntimeError("a stream was incomplete")
    writer.close()


async def microseconds_per_chunk(server: psutil.Process, port: int) -> float:
    await asyncio.wait_for(read_stream(port), 20)
    before = sum(server.cpu_times()[:2])
    await asyncio.gather(*(read_stream(port) for _ in range(STREAMS)))
    return (sum(server.cpu_times()[:2]) - before) / (STREAMS * STEPS) * 1e6


def measure(name: str) -> float:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, __file__, name, str(port)]) as server:
        try:
            return uvloop.run(microseconds_per_chunk(psutil.Process(server.pid), port))
        finally:
            server.kill()


def main() -> None:
    rounds = [{name: measure(name) for name in SERVERS} for _ in range(ROUNDS)]
    for name in SERVERS:
        costs = [figures[name] for figures in rounds]
        spread = f"{min(costs):.1f} to {max(costs):.1f}"
        print(f"{name:13} {statistics.median(costs):5.1f} µs of CPU a chunk ({spread})")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        uvloop.run(serve(sys.argv[1], int(sys.argv[2])))
    else:
        main()
