"""What every role shares (protocols, settings, logging), the command line and the Python client."""

import importlib
import os
from typing import TYPE_CHECKING

# gRPC's C core writes routine notes straight to standard error, in a format of its own. It reads
# this variable when it is imported, which is why the line is here.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

__all__ = ["AsyncClient", "ChairliftError", "Client"]

if TYPE_CHECKING:
    from chairlift.client import AsyncClient, ChairliftError, Client
else:

    def __getattr__(name):
        # Imported on first use, so that the roles do not pay for the client.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("chairlift.client"), name)
