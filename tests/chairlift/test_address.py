import socket
import tempfile
from pathlib import Path

import pytest

from chairlift.address import MAX_FOLDER_BYTES, SchedulerAddress


@pytest.mark.parametrize("host", ["scheduler", "[::1]"])
def test_workers_use_the_next_port(host):
    address = SchedulerAddress.parse(f"{host}:7000")
    assert (address.for_gateways, address.for_workers) == (f"{host}:7000", f"tcp://{host}:7001")
    assert address.folder is None


def test_both_sockets_can_be_bound_in_the_longest_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        address = SchedulerAddress.parse(f"{parent}/".ljust(MAX_FOLDER_BYTES, "x"))
        address.folder.mkdir()
        for endpoint in (address.for_gateways, address.for_workers):
            path = Path(endpoint.partition(":")[2].removeprefix("//"))
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(path))
        assert len(list(address.folder.iterdir())) == 2


@pytest.mark.parametrize("text", ["", "relative/x", ":1", "a:0", "a:65535", "/" + "é" * 44])
def test_bad_addresses_are_refused(text):
    with pytest.raises(ValueError):
        SchedulerAddress.parse(text)
