"""Asks a running daemon for its JSON."""

import argparse
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import TypeVar

import msgspec

from rollwatch.daemon.config.credentials import own_secret, read_token
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Config, load_config
from rollwatch.daemon.errors import Exit, UserError

Item = TypeVar("Item")


def base_url(url: str | None, config: Config) -> str:
    address = url or config.http.listen.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
    return (address if "://" in address else f"http://{'localhost' if address[0] == ':' else ''}{address}").rstrip("/")


def secret_of(args: argparse.Namespace) -> str:
    """What the daemon takes for a change."""
    from rollwatch.daemon.cli.asking import state_dir_of

    return read_token(load_config(args.config).http) or own_secret(state_dir_of(args))


def fetch(url: str | None, config: Config, route: str, shape: type[Item]) -> Item:
    """The answer of `/api/ROUTE`."""
    base, token = base_url(url, config), read_token(config.http)
    try:
        request = urllib.request.Request(f"{base}/api/{route}")
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}".encode().decode("latin-1"))
        # A cluster's proxy is for the internet, and cannot reach a daemon inside.
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return msgspec.json.decode(reply.read(), type=shape)
    except urllib.error.HTTPError as error:
        remedy = f"; set {TOKEN_VARIABLE} to its token" if error.code == 401 else ""
        raise UserError(f"{base} answered {error.code} {error.reason}{remedy}", Exit.COULD_NOT_CHECK) from None
    except OSError as error:
        fault = getattr(error, "reason", error)
        raise UserError(
            f"no daemon answers at {base} ({fault}); start one, or give --url", Exit.COULD_NOT_CHECK
        ) from None
    except (ValueError, HTTPException):
        raise UserError(f"{base} does not answer as rollwatch does; check --url", Exit.COULD_NOT_CHECK) from None
