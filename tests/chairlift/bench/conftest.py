"""A scripted server with OpenAI's API, which can behave as other servers do."""

import asyncio
import json

import pytest
from aiohttp import web


class MockServer:
    """A reply is `max_tokens` tokens in chunks of two. Some prompts ask for something else."""

    def __init__(self):
        self.models = ["mock"]
        self.key = None
        self.bodies = []
        self.paths = []
        self.hanging = asyncio.Event()

    async def list_models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.paths.append(request.path)
        prompt = body.get("prompt") or body["messages"][-1]["content"]
        if prompt == "refuse" or body["model"] not in self.models:
            return web.json_response({"error": {"message": "<b>full\x1b[2J"}}, status=429)
        response = web.StreamResponse()
        await response.prepare(request)

        async def send(**chunk):
            data = f": comment\r\ndata: {json.dumps(chunk)}\r\n\r\n".encode()
            await response.write(data[:20])
            await asyncio.sleep(0)
            await response.write(data[20:])

        def choice(text, **more):
            piece = {"delta": {"content": text}} if "messages" in body else {"text": text}
            return [piece | more]

        if "messages" in body:
            await send(choices=[{"delta": {"role": "assistant", "content": ""}}])
        tokens = 1 if prompt == "short" else body["max_tokens"]
        for _ in range(0, tokens, 2):
            await send(choices=choice("ab"), usage=None)
        match prompt:
            case "hang":
                self.hanging.set()
                await asyncio.Event().wait()
            case "break":
                await send(error={"message": "worker lost"})
            case "garble":
                await response.write(b"data: {oops\n\n")
            case "drop":
                request.transport.close()
                return response
            case "cut":
                return response
        await send(choices=choice("", finish_reason="length"))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
        if prompt != "no usage":
            await send(choices=[], usage=usage | {"prompt_tokens_details": {"cached_tokens": 1}})
        await response.write(b"data: [DONE]\n\n")
        return response


@pytest.fixture
async def mock():
    server = MockServer()
    app = web.Application()
    app.router.add_get("/v1/models", server.list_models)
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/chat/completions", server.complete)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield server
    await runner.cleanup()
