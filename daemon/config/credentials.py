"""Secrets that the config names but does not hold."""

import os
from pathlib import Path

from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Http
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
    return read_secret(http.token_env, http.token_file, "http") or os.environ.get(TOKEN_VARIABLE) or None
