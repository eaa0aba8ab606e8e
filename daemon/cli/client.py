"""Asks a running daemon for its JSON or for a change, and gives its secret to nobody else."""

import argparse
import os
import secrets
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from rollwatch.daemon.config.credentials import own_secret, read_token
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.jobs.requests import CONTROL_FILE, Control
from rollwatch.daemon.service import proof
from rollwatch.daemon.service.access import SECRET_REALM, is_loopback
from rollwatch.daemon.service.changes import Request
from rollwatch.daemon.store.database import default_state_dir

Item = TypeVar("Item")

_TIMEOUT_SECONDS = 30


class Client:
    """The daemon that a command's `--url`, `--config` and `--state-dir` name."""

    def __init__(self, args: argparse.Namespace) -> None:
        config = load_config(args.config)
        address = args.url or _address_in(state_dir_of(args)) or config.http.listen
        self._args, self._base, self._token = args, _url_of(address), read_token(config.http)

    def link(self) -> str:
        """The page's address, with the key to it. Whoever listens there gets that key once the link is opened."""
        key = self._token or self._own_secret()
        # A link may be made before the daemon starts, or for the far end of a tunnel.
        with _explaining_faults(self._base), suppress(ConnectionRefusedError):
            if not self._token and self._is_local():
                with _proven_connection(self._base, key):
                    pass
        return f"{self._base}/{'?link' if self._token else ''}#{urlencode({'key': key})}"

    def fetch(self, route: str, shape: type[Item]) -> Item:
        """The answer of `/api/ROUTE`."""
        with _explaining_faults(self._base):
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
            with _proven_connection(self._base, secret) as connection:
                return _exchange(connection, path, secret)
        except UserError as fault:
            raise UserError(
                f"{self._base} wants its secret, but we {fault}, or set {TOKEN_VARIABLE} to the secret",
                Exit.COULD_NOT_CHECK,
            ) from None

    def _own_secret(self) -> str:
        return own_secret(state_dir_of(self._args))

    def _is_local(self) -> bool:
        url = urlsplit(self._base)
        return url.scheme == "http" and is_loopback(url.hostname or "")


class Owner:
    """Speaks to the daemon of a state folder as its owner, who alone can read the key there."""

    def __init__(self, args: argparse.Namespace) -> None:
        state_dir = state_dir_of(args)
        try:
            self._control = _control_in(state_dir)
        except (FileNotFoundError, msgspec.DecodeError):
            fault = f"no daemon is using {state_dir}; start one, or give its --state-dir"
            raise UserError(fault, Exit.COULD_NOT_CHECK) from None
        except OSError as error:
            raise UserError(f"cannot use {state_dir}: {error.strerror}; run this as the daemon's user") from None
        self._base, self._secret = _url_of(self._control.address), own_secret(state_dir)

    def ask(self, route: str, shape: type[Item], request: Request | None = None) -> Item:
        """Return the answer of `/api/ROUTE`, to which the request is posted if there is one."""
        with _explaining_faults(self._base), _proven_connection(self._base, self._secret) as connection:
            return msgspec.json.decode(_exchange(connection, f"/api/{route}", self._control.key, request), type=shape)


def add_daemon_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="the daemon's config, for its state_dir")
    parser.add_argument("--state-dir", metavar="DIR", help="the daemon's state folder")


def state_dir_of(args: argparse.Namespace) -> Path:
    given = getattr(args, "state_dir", None) or load_config(args.config).state_dir
    return Path(os.path.expanduser(given or default_state_dir()))  # noqa: PTH111 (pathlib raises for an unknown user)


def _control_in(state_dir: Path) -> Control:
    return msgspec.json.decode((state_dir / CONTROL_FILE).read_bytes(), type=Control)


def _address_in(state_dir: Path) -> str | None:
    """Return where the daemon of this state folder really listens, which `--listen` may have chosen."""
    with suppress(OSError, msgspec.DecodeError):
        return _control_in(state_dir).address
    return None


def _exchange(connection: HTTPConnection, path: str, secret: str, request: Request | None = None) -> bytes:
    body = None if request is None else msgspec.json.encode(request)
    connection.request("GET" if body is None else "POST", path, body, {"Authorization": _bearer(secret)})
    reply = connection.getresponse()
    if reply.status == 400:
        raise UserError(reply.read().decode(errors="replace").strip())
    if reply.status != 200:
        raise urllib.error.HTTPError(path, reply.status, reply.reason, reply.headers, None)
    return reply.read()


@contextmanager
def _proven_connection(base: str, secret: str) -> Iterator[HTTPConnection]:
    """A connection whose other end has shown that it knows the secret already."""
    challenge = secrets.token_hex()
    with closing(HTTPConnection(urlsplit(base).netloc, timeout=_TIMEOUT_SECONDS)) as connection:
        connection.auto_open = False  # a second connection might reach someone else
        connection.connect()
        listener = connection.sock.getpeername()[:2]
        connection.request("GET", "/healthz", headers={proof.CHALLENGE_HEADER: challenge})
        reply = connection.getresponse()
        if not proof.is_proof(reply.headers.get(proof.PROOF_HEADER, ""), secret, challenge, listener):
            raise UserError(
                f"cannot trust {base}: it is not the daemon of this state folder; "
                "give the daemon's own --url, and its --state-dir or --config",
                Exit.COULD_NOT_CHECK,
            )
        reply.read()
        yield connection


@contextmanager
def _explaining_faults(base: str) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        remedies = {401: f"; set {TOKEN_VARIABLE} to its token", 503: "; it may still be restoring its state"}
        fault = f"{base} answered {error.code} {error.reason}{remedies.get(error.code, '')}"
    except OSError as error:
        fault = f"no daemon answers at {base} ({getattr(error, 'reason', error)}); start one, or give --url"
    except (ValueError, HTTPException):
        fault = f"{base} does not answer as rollwatch does; check --url"
    else:
        return
    raise UserError(fault, Exit.COULD_NOT_CHECK)


def _url_of(address: str) -> str:
    address = address.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
    return (address if "://" in address else f"http://{'localhost' if address[0] == ':' else ''}{address}").rstrip("/")


def _bearer(secret: str) -> str:
    return f"Bearer {secret}".encode().decode("latin-1")
