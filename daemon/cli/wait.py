"""`rollwatch wait`: blocks until runs have an incident or have ended, or until a deadline."""

import argparse
import asyncio
import logging
import math
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon.cli.client import Client
from rollwatch.daemon.cli.mute import seconds_in
from rollwatch.daemon.config.settings import Http, load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.logs import configure_logs
from rollwatch.daemon.service.access import Access
from rollwatch.daemon.service.app import serve
from rollwatch.daemon.service.parts import Parts, ResolvedConfig
from rollwatch.daemon.sources.discovery import absolute, is_matched, why_unusable
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.sources.stream_id import STDIN
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.store import Store
from rollwatch.exporters.brief import brief_text
from rollwatch.exporters.views import RunList, to_json
from rollwatch.exporters.waiting import WaitOutcome, outcome_of, read_cursor
from rollwatch.processors.snapshot import RunSnapshot

_POLL_SECONDS = {"logs": 0.25, "daemon": 1.0}
_FIRST_READ_SECONDS = 30.0  # even a deadline of 0 is answered from logs that have been read

Runs = Callable[[], Awaitable[list[RunSnapshot] | None]]  # None while they are still being read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 all have finished with nothing wrong, 1 an incident or a stop, 3 the time ran out."
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="as for `run`; with a daemon, a run's name or glob will do too")
    add("--timeout", metavar="TIME", help="such as 90s, 10m or 2h (default: none)")
    add("--after", default="", metavar="CURSOR", help="go on from the answer that gave this cursor")
    add("--json", action="store_true", help="print one JSON object")
    add("--config", type=Path, metavar="FILE", help="take rules, checks, formats and runs from this config")
    add("--url", metavar="URL", help="ask the daemon at this address, and read no log")
    add("--state-dir", metavar="DIR", help="ask the daemon of this state folder, and read no log")


def main(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + (math.inf if args.timeout is None else seconds_in(args.timeout, "--timeout"))
    try:
        told = read_cursor(args.after)
    except ValueError:
        raise UserError("--after takes the cursor that an earlier `rollwatch wait` has printed") from None

    async def wait(runs: Runs, pause_seconds: float) -> WaitOutcome:
        patience = max(deadline, time.monotonic() + _FIRST_READ_SECONDS)
        while True:
            found = await runs()
            is_late = time.monotonic() >= (patience if found is None else deadline)
            if outcome := outcome_of(found or [], told, is_late=is_late):
                return outcome
            await asyncio.sleep(pause_seconds)

    if args.url or args.state_dir:
        outcome = asyncio.run(wait(_runs_of_a_daemon(args), _POLL_SECONDS["daemon"]))
    else:
        outcome = _with_own_daemon(args, lambda parts: wait(lambda: _runs_in(parts), _POLL_SECONDS["logs"]))
    sys.stdout.buffer.write(to_json(outcome, indent=True) if args.json else _text(outcome).encode())
    return {"finished": Exit.DONE, "timeout": Exit.COULD_NOT_CHECK}.get(outcome.outcome, Exit.CHECK_FAILED)


def _text(outcome: WaitOutcome) -> str:
    runs = [*map(brief_text, outcome.runs)] or ["No run has been found yet.\n"]
    more = [f"{outcome.runs_left_out:,} more runs are not shown.\n"] * bool(outcome.runs_left_out)
    return "\n".join([f"Outcome: {outcome.outcome}\n", *runs, *more, f"To go on: --after {outcome.cursor}\n"])


def _runs_of_a_daemon(args: argparse.Namespace) -> Runs:
    client = Client(args)

    def is_wanted(run: RunSnapshot) -> bool:
        return any(
            one == run.name or fnmatchcase(run.name, one) or one in run.sources or is_matched(one, run.sources)
            for one in args.sources
        )

    async def runs() -> list[RunSnapshot] | None:
        wanted = list(filter(is_wanted, client.fetch("runs", RunList).runs))
        return None if any(run.is_behind for run in wanted) else wanted

    return runs


async def _runs_in(parts: Parts) -> list[RunSnapshot] | None:
    runs = parts.registry.visible()
    if not all(run.is_caught_up and run.is_grouped for run in runs):
        return None
    return [snapshot async for snapshot in parts.registry.snapshots(runs)]


def _with_own_daemon(args: argparse.Namespace, wait: Callable[[Parts], Awaitable[WaitOutcome]]) -> WaitOutcome:
    """Watch the sources with a daemon that serves nothing, notifies nobody and runs no job."""
    sources = tuple(dict.fromkeys(one if stream_name(one) else absolute(one) for one in args.sources))
    if STDIN in sources:
        raise UserError("`wait` needs a log that it can come back to; save the output to a file")
    for source in (one for one in sources if not stream_name(one)):
        if fault := why_unusable(source):
            raise UserError(f"cannot read {source}: {fault}")
    config = replace(load_config(args.config), sources=sources, jobs=(), webhooks=(), dashboard_json=None)
    settings, outcomes = ResolvedConfig(config, Access.of(Http()), []), list[WaitOutcome]()

    async def until(parts: Parts) -> None:
        outcomes.append(await wait(parts))

    configure_logs(logging.CRITICAL)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the folder is removed
    with (
        tempfile.TemporaryDirectory(prefix="rollwatch-wait-") as folder,
        closing(Store(Database(Path(folder)))) as store,
    ):
        asyncio.run(serve(settings, None, store, Path(folder), until=until))
    return outcomes[0]
