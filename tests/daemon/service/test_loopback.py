import os
import socket
from pathlib import Path

import pytest

from rollwatch.daemon.service.access import owner_of


@pytest.fixture
def connect():
    """Gives a client's socket, and the two addresses as the server sees them."""
    sockets = []

    def connected(listen="127.0.0.1", host="127.0.0.1"):
        listener = socket.create_server((listen, 0), family=socket.AF_INET6 if ":" in listen else socket.AF_INET)
        client = socket.create_connection((host, listener.getsockname()[1]))
        served, peer = listener.accept()
        sockets.extend((listener, client, served))
        return client, (peer[:2], served.getsockname()[:2])

    yield connected
    for one in sockets:
        one.close()


@pytest.mark.parametrize(
    ("listen", "host"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "127.0.0.2"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_an_open_connection_has_its_makers_uid(connect, listen, host):
    _, ends = connect(listen, host)
    assert owner_of(*ends) == os.geteuid()


def test_a_closed_connection_is_nobodys_though_the_table_lists_it_under_root(connect):
    client, ends = connect()
    client.close()
    assert owner_of(*ends) is None


def test_a_connection_to_another_port_says_nothing(connect):
    _, (client, (host, port)) = connect()
    assert owner_of(client, (host, port ^ 1)) is None


def test_nobody_is_known_without_the_tables(connect, tmp_path):
    _, ends = connect()
    assert owner_of(*ends, proc=tmp_path) is None


@pytest.mark.parametrize(("uid_map", "is_known"), [("0 0 4294967295", True), ("0 1000 1", False)])
def test_the_uid_that_a_namespace_shows_for_all_outsiders_is_nobodys(connect, tmp_path, uid_map, is_known):
    _, ends = connect()
    files = {
        "net/tcp": Path("/proc/net/tcp").read_text(),
        "sys/kernel/overflowuid": str(os.geteuid()),
        "self/uid_map": uid_map,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert owner_of(*ends, proc=tmp_path) == (os.geteuid() if is_known else None)
