"""Runs several prompts together on one stream, and prints each reply as it finishes."""

import asyncio

from chairlift import AsyncClient, ChairliftError


async def describe(client: AsyncClient, animal: str) -> None:
    try:
        reply = await client.chat(f"Describe a {animal}.", max_tokens=40, timeout=120).result()
        print(f"{animal}: {reply.text!r}")
    except ChairliftError as error:
        print(f"{animal} failed with {error.code.name}: {error.message}")


async def main() -> None:
    async with AsyncClient() as client:
        await asyncio.gather(*(describe(client, name) for name in ("marmot", "chamois", "lynx")))


asyncio.run(main())
