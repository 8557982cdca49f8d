"""Prints a reply as it is written. Start a server first: `chairlift serve MODEL`."""

from chairlift import Client

for event in Client().chat("Why is the sky blue?", max_tokens=100):
    print(event.text, end="", flush=True)
print()
