"""`rollwatch run`: the daemon."""

import argparse
import asyncio
import ctypes
import os
import resource
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon.config.settings import DEFAULT_LISTEN, WEBHOOK_VARIABLE, Webhook, load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.logs import configure_logs
from rollwatch.daemon.service.app import serve
from rollwatch.daemon.service.parts import ResolvedConfig
from rollwatch.daemon.sources.discovery import absolute, why_unusable
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.store.database import Database, default_state_dir
from rollwatch.daemon.store.store import Store

_M_ARENA_MAX = -8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a file, a folder, a quoted glob, journald:UNIT, wandb:ENTITY/PROJECT[/RUN] or -; it need not exist yet",
    )
    add("--config", type=Path, metavar="FILE", help="a TOML config; `rollwatch reload` or SIGHUP reads it again")
    add("--exclude", action="append", default=[], metavar="GLOB", help="never read these; may be repeated")
    add("--listen", metavar="HOST:PORT", help=f"default: {DEFAULT_LISTEN}")
    add("--state-dir", metavar="DIR", help="default: systemd's state directory, else ~/.local/state/rollwatch")
    add("--dashboard-json", metavar="FILE", help="keep this dashboard JSON up to date")
    add(
        "--webhook",
        action="append",
        default=[],
        metavar="URL",
        help=f"post incidents here; {WEBHOOK_VARIABLE} keeps it out of `ps`",
    )
    add("--allow-unauthenticated", action="store_true", help="listen beyond loopback with no token")


def main(args: argparse.Namespace) -> int:
    settings = _settings(args)
    faults = {source: None if stream_name(source) else why_unusable(source) for source in settings.config.sources}
    # One bad source among good ones is reported by the daemon, which goes on with the rest.
    if faults and all(faults.values()):
        raise UserError("cannot read {}: {}".format(*next(iter(faults.items()))))
    state_dir = Path(settings.config.state_dir) if settings.config.state_dir else default_state_dir()
    configure_logs()
    with suppress(AttributeError):  # glibc would give each of our threads a heap of its own
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each log is held open
    with settings.access.bind() as listener, closing(Store(Database(state_dir))) as store:
        asyncio.run(serve(settings, listener, store, state_dir, reload=lambda: _settings(args)))
    return Exit.DONE


def _settings(args: argparse.Namespace) -> ResolvedConfig:
    """The config, with the command line's sources and webhooks added, and its other options in charge."""
    config = load_config(args.config)
    given = (*config.sources, *args.sources, *(files for entry in config.runs for files in entry.files))
    sources = [source if stream_name(source) else absolute(source) for source in given]
    if not sources and not config.jobs:
        raise UserError("nothing to watch: give a SOURCE, as in `rollwatch run train.log`, or `sources` in a --config")
    is_open = args.allow_unauthenticated or config.http.allow_unauthenticated
    return ResolvedConfig.of(
        replace(
            config,
            sources=tuple(dict.fromkeys(sources)),
            exclude=(*config.exclude, *args.exclude),
            state_dir=_expanded(args.state_dir or config.state_dir),
            dashboard_json=_expanded(args.dashboard_json or config.dashboard_json),
            http=replace(config.http, listen=args.listen or config.http.listen, allow_unauthenticated=is_open),
            webhooks=(*config.webhooks, *(Webhook(url) for url in args.webhook)),
        )
    )


def _expanded(path: str | None) -> str | None:
    return path and os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
