import socket
from pathlib import Path

import pytest

from envbuild.engines.embedded_engine import check_port_socket
from envbuild.engines.podman_service import is_listening
from envbuild.util.errors import UnavailableError


@pytest.mark.parametrize("longest", ["/" + "h" * 51, "/h" + "\u00e9" * 25])
def test_ports_are_refused_from_a_home_of_more_than_52_bytes(longest):
    check_port_socket(Path(longest, "data/engine"))
    with pytest.raises(UnavailableError, match="1 byte too long"):
        check_port_socket(Path(longest + "h", "data/engine"))


def test_a_service_is_ready_only_once_it_listens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path("api.sock")
    assert not is_listening(path)
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(str(path))
        assert path.exists()
        assert not is_listening(path)
        service.listen()
        assert is_listening(path)
