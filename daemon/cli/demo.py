"""`rollwatch demo`: the real daemon, watching two made-up runs as they are written to real files."""

import argparse
import asyncio
import logging
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rollwatch.daemon.cli.toy_trainer import toy_steps
from rollwatch.daemon.config.settings import DEFAULT_LISTEN, Config, Http
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.logs import configure_logs
from rollwatch.daemon.service.parts import Settings
from rollwatch.daemon.service.service import serve
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.store import Store

_STEPS = 2000
_COLLAPSE_STEP = 40
_RUNS = {"healthy.log": None, "collapsing.log": _COLLAPSE_STEP}
_GUIDE = """\
Two made-up runs are training into {logs}.
`healthy` learns. `collapsing` starts to answer with one token in about {seconds:.0f} seconds.

  Page     {url}/
  Metrics  {url}/metrics
  JSON     {url}/api/runs

Incidents appear below and on the page. Ctrl-C stops the demo and removes its files.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help=f"default: {DEFAULT_LISTEN}, or a free port if that is busy"
    )
    parser.add_argument(
        "--step-seconds", type=float, default=0.25, metavar="S", help="the runs' pace (default: %(default)s)"
    )


def main(args: argparse.Namespace) -> int:
    configure_logs(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="rollwatch-demo-") as folder:
        logs, state_dir = Path(folder, "logs"), Path(folder, "state")
        logs.mkdir()
        settings = _settings(logs, args.listen or DEFAULT_LISTEN)
        try:
            listener = settings.access.bind()
        except UserError:
            if args.listen:
                raise
            settings = _settings(logs, "127.0.0.1:0")
            listener = settings.access.bind()
        url = "http://{}:{}".format(*listener.getsockname()[:2])
        print(_GUIDE.format(logs=logs, url=url, seconds=_COLLAPSE_STEP * args.step_seconds), flush=True)

        async def play_and_watch(store: Store) -> None:
            players = [asyncio.create_task(_play(logs / name, step, args.step_seconds)) for name, step in _RUNS.items()]
            await serve(settings, lambda: settings, listener, store, state_dir)
            for player in players:
                player.cancel()

        with listener, closing(Store(Database(state_dir))) as store:
            asyncio.run(play_and_watch(store))
    return Exit.DONE


def _settings(logs: Path, listen: str) -> Settings:
    """Settings under which a made-up failure pages nobody, and any local user may look, as nothing else is watched."""
    config = Config(sources=tuple(str(logs / name) for name in _RUNS), http=Http(listen))
    return Settings(config, replace(Settings.of(config).access, has_private_logs=False), receivers=[])


async def _play(path: Path, collapse_step: int | None, step_seconds: float) -> None:
    with path.open("w", encoding="utf-8") as log:
        for text in toy_steps(_STEPS, collapse_step=collapse_step, step_seconds=step_seconds):
            log.write(text)
            log.flush()
            await asyncio.sleep(step_seconds)
