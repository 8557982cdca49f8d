"""The Python client. docs/python-client.md is its manual."""

from chairlift.client.clients import AsyncClient, Client
from chairlift.client.errors import ChairliftError
from chairlift.client.generation import AsyncGeneration, Completion, Generation
from chairlift.client.requests import Messages, Options

__all__ = [
    "AsyncClient",
    "AsyncGeneration",
    "ChairliftError",
    "Client",
    "Completion",
    "Generation",
    "Messages",
    "Options",
]
