"""`rollwatch status`: a running daemon's overview, with what needs attention first."""

import argparse
import sys
import time
from pathlib import Path

from msgspec import Struct

from rollwatch.daemon.cli.client import Client
from rollwatch.daemon.errors import Exit
from rollwatch.exporters.cards import cards_of
from rollwatch.exporters.terminal.text import STYLES, overview, safe, show, table
from rollwatch.exporters.views import JobViews, to_json
from rollwatch.processors.snapshot import RunSnapshot

_JOBS_SHOWN = 5


class _Runs(Struct):
    runs: list[RunSnapshot]
    problems: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", "--listen", metavar="URL", help="the daemon's address (default: the config's http.listen)"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="take the address and the token from this config")
    parser.add_argument("--state-dir", metavar="DIR", help="the daemon's state folder, which holds its secret")
    add_output = parser.add_mutually_exclusive_group().add_argument
    add_output("--json", action="store_true", help="print /api/runs")
    add_output("--link", action="store_true", help="print a link that lets its holder read, acknowledge and mute")


def main(args: argparse.Namespace) -> int:
    daemon = Client(args)
    if args.link:
        print(daemon.link())
        return Exit.DONE
    answer = daemon.fetch("runs", _Runs)
    if args.json:
        sys.stdout.buffer.write(to_json(answer, indent=True))
        return Exit.DONE
    for problem in answer.problems:
        show(safe(problem, STYLES["warning"]))
    show(
        overview(cards_of(answer.runs, time.time())) if answer.runs else "The daemon is up, and has found no logs yet."
    )
    if jobs := daemon.fetch("jobs", JobViews).jobs[:_JOBS_SHOWN]:
        rows = ([job.status, job.name, job.run or "-", job.summary] for job in jobs)
        show("", table("Latest jobs", ("status", "job", "run", "summary"), rows, left=range(4)))
    return Exit.DONE
