"""Events that a gateway process delivers for each second of its own CPU time.

    python -m benchmarks.gateway_events [MODEL]

The gateway is real, and uses MODEL's tokenizer. The scheduler and worker are simulated and instant.
A step gives each of 1,000 generations one token, and the next waits until the clients have them
all, so that every event holds one token.
"""

import asyncio
import random
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop

from chairlift.address import SchedulerAddress
from chairlift.plan.v1.plan_pb2 import ModelInfo
from chairlift.v1 import inference_pb2 as api
from chairlift.v1.inference_pb2_grpc import InferenceStub
from tests.support.fake_scheduler import FakeScheduler
from tests.support.models import SMOL
from tests.support.server import free_ports

NUM_GENERATIONS = 1000
NUM_ROUNDS = 5
TOKEN_IDS = range(1000, 30_000)
MESSAGES = [{"role": "user", "content": "Hello"}]

# Returns once every generation has had its next event.
WaitForStep = Callable[[], Awaitable[None]]


@asynccontextmanager
async def grpc_clients(port: int) -> AsyncIterator[WaitForStep]:
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        call = InferenceStub(channel).Generate()
        for id in range(NUM_GENERATIONS):
            await call.write(api.GenerateRequest(id=str(id), start=api.Start(text="Hello")))

        async def wait_for_step() -> None:
            num_events = 0
            while num_events < NUM_GENERATIONS:
                num_events += len((await call.read()).events)

        yield wait_for_step


@asynccontextmanager
async def http_clients(
    http: aiohttp.ClientSession, path: str, **body: Any
) -> AsyncIterator[WaitForStep]:
    body |= {"stream": True, "max_tokens": 4000}
    calls = [asyncio.ensure_future(http.post(path, json=body)) for _ in range(NUM_GENERATIONS)]

    async def wait_for_step() -> None:
        for call in calls:
            content = (await call).content
            while b'"role":' in await content.readuntil(b"\n\n"):  # Chat's opening has no token.
                pass

    yield wait_for_step
    for call in calls:
        call.result().close()


async def measure(
    name: str,
    clients: AbstractAsyncContextManager[WaitForStep],
    num_steps: int,
    scheduler: FakeScheduler,
    gateway: psutil.Process,
) -> None:
    rates = []
    async with clients as wait_for_step:
        sequence_ids = [await scheduler.next_sequence() for _ in range(NUM_GENERATIONS)]
        for _ in range(1 + NUM_ROUNDS):
            before = sum(gateway.cpu_times()[:2])
            for _ in range(num_steps):
                scheduler.step(sequence_ids, random.choices(TOKEN_IDS, k=NUM_GENERATIONS))
                await wait_for_step()
            rates.append(num_steps * NUM_GENERATIONS / (sum(gateway.cpu_times()[:2]) - before))
    for _ in sequence_ids:
        await scheduler.next("cancel")
    del rates[0]  # It warms up.
    spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
    print(f"{name:<18}{statistics.median(rates):>9,.0f} events per CPU-second ({spread})")


async def until_ready(http: aiohttp.ClientSession, gateway: asyncio.subprocess.Process) -> None:
    while gateway.returncode is None:
        with suppress(aiohttp.ClientConnectionError):
            async with http.get("/health") as response:
                if response.ok:
                    return
        await asyncio.sleep(0.05)
    sys.exit("the gateway did not start")


async def main(model: str, sockets: str) -> None:
    info = ModelInfo(name="model", source=model, vocab_size=1 << 20, max_model_len=8192)
    info.block_size, info.num_blocks = 16, 1 << 20
    scheduler = FakeScheduler(SchedulerAddress.parse(sockets).for_gateways, [info])
    await scheduler.start()
    grpc_port, http_port = free_ports(2)
    flags = [f"--scheduler-address={sockets}", f"--grpc-port={grpc_port}", f"--port={http_port}"]
    gateway = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "gateway", *flags, "--log-level=warning"
    )
    try:
        unlimited = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{http_port}", connector=unlimited
        ) as http:
            await until_ready(http, gateway)
            for name, clients, num_steps in [
                ("gRPC, one stream", grpc_clients(grpc_port), 150),
                ("HTTP completions", http_clients(http, "/v1/completions", prompt="Hello"), 30),
                ("HTTP chat", http_clients(http, "/v1/chat/completions", messages=MESSAGES), 30),
            ]:
                await measure(name, clients, num_steps, scheduler, psutil.Process(gateway.pid))
    finally:
        with suppress(ProcessLookupError):
            gateway.terminate()
        await gateway.wait()
        await scheduler.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(main(sys.argv[1] if len(sys.argv) > 1 else SMOL, folder))
