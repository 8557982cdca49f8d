import gc
import os

from chairlift.role import run_role
from chairlift.settings import GatewaySettings


def main(settings: GatewaySettings) -> None:
    # Imported here so that --help is quick, and a signal during the imports is a clean exit.
    import uvloop

    from gateway.server import serve

    gc.freeze()  # Or each full collection would stall the streams to scan every module.
    uvloop.run(serve(settings))


if __name__ == "__main__":
    # The gateway has threads of its own for tokenizing, and must leave the other cores alone.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    run_role("gateway", GatewaySettings, main)
    # A normal exit would wait for any thread that is still tokenizing or downloading.
    os._exit(0)
