"""Asks a gateway's HTTP port whether it is ready."""

import http.client
from contextlib import closing
from http import HTTPStatus

PROBE_SECONDS = 3.0


def reachable_host(listening_host: str) -> str:
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(
        listening_host, listening_host
    )


def gateway_is_ready(host: str, port: int) -> bool:
    # Unlike urllib, http.client goes through no proxy.
    connection = http.client.HTTPConnection(reachable_host(host), port, timeout=PROBE_SECONDS)
    try:
        with closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status == HTTPStatus.OK
    except (OSError, http.client.HTTPException):
        return False
