import pytest

from tests.support.echo_server import EchoServer


@pytest.fixture
def echo():
    with EchoServer() as server:
        yield server
