"""What the commands that ask something of a running daemon have in common."""

import argparse
import os
import time
from pathlib import Path

from msgspec import Raw

from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.jobs import requests
from rollwatch.daemon.store.database import default_state_dir, is_locked


def add_daemon_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="the daemon's config, for its state_dir")
    parser.add_argument("--state-dir", metavar="DIR", help="the daemon's state folder")


def state_dir_of(args: argparse.Namespace) -> Path:
    given = getattr(args, "state_dir", None) or load_config(args.config).state_dir
    return Path(os.path.expanduser(given or default_state_dir()))  # noqa: PTH111 (pathlib raises for an unknown user)


def ask(state_dir: Path, request: requests.Request) -> Raw:
    try:
        if not is_locked(state_dir):
            raise UserError(f"no daemon is using {state_dir}; start one, or give its --state-dir", Exit.COULD_NOT_CHECK)
        path = requests.submit(state_dir, request)
    except OSError as error:
        raise UserError(f"cannot write to {state_dir}: {error.strerror}; run this as the daemon's user") from None
    while path.exists():
        pause(state_dir)
    answer = requests.take_answer(path)
    if answer.refusal:
        raise UserError(answer.refusal)
    return answer.result


def pause(state_dir: Path) -> None:
    if not is_locked(state_dir):
        raise UserError("the daemon has stopped; it will do this when it next starts", Exit.COULD_NOT_CHECK)
    time.sleep(0.1)
