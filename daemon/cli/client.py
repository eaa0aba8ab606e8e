"""Asks a running daemon for its JSON, and gives its secret to nobody else."""

import argparse
import secrets
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from rollwatch.daemon.config.credentials import own_secret, read_token
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Config, load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.service import proof
from rollwatch.daemon.service.access import SECRET_REALM
from rollwatch.daemon.service.loopback import is_loopback

Item = TypeVar("Item")

_TIMEOUT_SECONDS = 30


class Client:
    """The daemon that a command's `--url`, `--config` and `--state-dir` name."""

    def __init__(self, args: argparse.Namespace) -> None:
        config = load_config(args.config)
        self._args, self._base, self._token = args, _base_url(args.url, config), read_token(config.http)

    def link(self) -> str:
        """The page's address, with the key to it. Whoever listens there gets that key once the link is opened."""
        key = self._token or self._own_secret()
        # A link may be made before the daemon starts, or for the far end of a tunnel.
        with self._explaining_faults(), suppress(ConnectionRefusedError):
            if not self._token and self._is_local():
                with self._proven_connection(key):
                    pass
        return f"{self._base}/#{urlencode({'key': key})}"

    def fetch(self, route: str, shape: type[Item]) -> Item:
        """The answer of `/api/ROUTE`."""
        with self._explaining_faults():
            try:
                body = self._get(f"/api/{route}")
            except urllib.error.HTTPError as refusal:
                if SECRET_REALM not in refusal.headers.get("WWW-Authenticate", ""):
                    raise
                body = self._get_with_own_secret(f"/api/{route}")
            return msgspec.json.decode(body, type=shape)

    def _get(self, path: str) -> bytes:
        request = urllib.request.Request(self._base + path)
        if self._token:
            request.add_unredirected_header("Authorization", _bearer(self._token))
        # A cluster's proxy is for the internet, and cannot reach a daemon inside.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as reply:
            return bytes(reply.read())

    def _get_with_own_secret(self, path: str) -> bytes:
        try:
            secret = self._own_secret()
            with self._proven_connection(secret) as connection:
                connection.request("GET", path, headers={"Authorization": _bearer(secret)})
                reply = connection.getresponse()
                if reply.status != 200:
                    raise urllib.error.HTTPError(self._base, reply.status, reply.reason, reply.headers, None)
                return reply.read()
        except UserError as fault:
            raise UserError(
                f"{self._base} wants its secret, but we {fault}, or set {TOKEN_VARIABLE} to the secret",
                Exit.COULD_NOT_CHECK,
            ) from None

    def _own_secret(self) -> str:
        from rollwatch.daemon.cli.asking import state_dir_of  # loads SQLite, which `status` seldom needs

        return own_secret(state_dir_of(self._args))

    def _is_local(self) -> bool:
        url = urlsplit(self._base)
        return url.scheme == "http" and is_loopback(url.hostname or "")

    @contextmanager
    def _proven_connection(self, secret: str) -> Iterator[HTTPConnection]:
        """A connection whose other end has shown that it knows the secret already."""
        challenge = secrets.token_hex()
        with closing(HTTPConnection(urlsplit(self._base).netloc, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.auto_open = False  # a second connection might reach someone else
            connection.connect()
            listener = connection.sock.getpeername()[:2]
            connection.request("GET", "/healthz", headers={proof.CHALLENGE_HEADER: challenge})
            reply = connection.getresponse()
            if not proof.is_proof(reply.headers.get(proof.PROOF_HEADER, ""), secret, challenge, listener):
                raise UserError(
                    f"cannot trust {self._base}: it is not the daemon of this state folder; "
                    "give the daemon's own --url, and its --state-dir or --config",
                    Exit.COULD_NOT_CHECK,
                )
            reply.read()
            yield connection

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            remedy = f"; set {TOKEN_VARIABLE} to its token" if error.code == 401 else ""
            fault = f"{self._base} answered {error.code} {error.reason}{remedy}"
        except OSError as error:
            fault = f"no daemon answers at {self._base} ({getattr(error, 'reason', error)}); start one, or give --url"
        except (ValueError, HTTPException):
            fault = f"{self._base} does not answer as rollwatch does; check --url"
        else:
            return
        raise UserError(fault, Exit.COULD_NOT_CHECK)


def _base_url(url: str | None, config: Config) -> str:
    address = url or config.http.listen.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
    return (address if "://" in address else f"http://{'localhost' if address[0] == ':' else ''}{address}").rstrip("/")


def _bearer(secret: str) -> str:
    return f"Bearer {secret}".encode().decode("latin-1")
