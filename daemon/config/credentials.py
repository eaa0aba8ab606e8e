"""Secrets that the config names but does not hold."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon import own_secrets
from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Config, Http
from rollwatch.daemon.errors import UserError


def read_secret(variable: str | None, file: str | None, place: str) -> str | None:
    if file is not None:
        try:
            secret = Path(os.path.expandvars(file)).expanduser().read_text("utf-8-sig", "replace").strip()
        except RuntimeError:
            raise UserError(f"{place}: cannot read {file}: no such user") from None
        except OSError as error:
            raise UserError(f"{place}: cannot read {file}: {error.strerror}") from None
    elif variable is not None:
        secret = os.environ.get(variable, "").strip()
    else:
        return None
    if not secret:
        raise UserError(f"{place}: {file or f'the environment variable {variable}'} is empty or not set")
    return secret


def read_token(http: Http) -> str | None:
    token = read_secret(http.token_env, http.token_file, "http") or os.environ.get(TOKEN_VARIABLE, "").strip() or None
    own_secrets.keep([token])
    return token


def own_secret(state_dir: Path, *, if_missing: str | None = None) -> str:
    """What stands in for a token where none is configured. Only the state folder's owner can read it."""
    path = state_dir / "secret"
    try:
        if if_missing and not (path.exists() and path.stat().st_size):
            write_atomically(path, if_missing.encode(), 0o600)
        secret = path.read_text("ascii", "replace").strip()
    except OSError as error:
        raise UserError(
            f"cannot use {path}: {error.strerror}; be the daemon's user or root, and give its --state-dir or --config"
        ) from None
    own_secrets.keep([secret])
    return secret


def secrets_of(config: Config) -> Iterator[str | None]:
    """Yield every secret of a config that can be read. Whoever needs one reports why it cannot."""
    yield from (os.environ.get(variable, "").strip() for variable in (*config.secret_variables(), "WANDB_API_KEY"))
    yield from (webhook.url for webhook in config.webhooks)
    files = (file for webhook in config.webhooks for file in (webhook.url_file, webhook.secret_file))
    for file in filter(None, (config.http.token_file, *files)):
        with suppress(UserError):
            yield read_secret(None, file, "")
