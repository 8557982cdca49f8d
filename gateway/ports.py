"""What both protocols need in order to listen."""

from chairlift.address import host_and_port
from chairlift.errors import StartupError

# On shutdown, how long the last events have to reach their clients.
GRACE_SECONDS = 0.2


def cannot_listen(host: str, port: int, flag: str, cause: str) -> StartupError:
    return StartupError(
        f"cannot listen on {host_and_port(host, port)}: {cause}. "
        f"Choose another port with {flag}, or another address with --host"
    )
