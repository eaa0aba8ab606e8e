"""Connections that belong to other users, which only root can make."""

import http.client
import os
import select
import socket
import socketserver
import threading
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest

from tests.support.processes import PATIENCE_SECONDS, program

OWNER, STRANGER = 54321, 54322
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def as_user(uid):
    """What to put before a command. The user may still read every file, wherever Python is installed."""
    return [program("setpriv"), f"--reuid={uid}", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def connect_as(uid, url):
    """Linux lists a socket under the user who owns its descriptor."""
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), PATIENCE_SECONDS)
    os.fchown(connection.fileno(), uid, -1)
    return connection


def ask_as(uid, url, path, headers=None, method="GET"):
    """Status and body."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as client:
        client.sock = connect_as(uid, url)
        client.request(method, path, headers=headers or {})
        reply = client.getresponse()
        return reply.status, reply.read().decode()


@contextmanager
def tunnel_of(uid, url):
    """The URL of a port that leads to `url`, as that user's SSH tunnel would."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), connect_as(uid, url) as far:
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
