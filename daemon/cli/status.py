"""`rollwatch status`: a running daemon's overview, with what needs attention first."""

import argparse
import sys
import time
from pathlib import Path

from rollwatch.daemon.cli.client import Client
from rollwatch.daemon.errors import Exit
from rollwatch.exporters.cards import cards_of
from rollwatch.exporters.terminal.text import STYLES, overview, safe, show, table
from rollwatch.exporters.views import JobViews, MuteView, RunList, to_json
from rollwatch.processors.wording import counted, duration

_JOBS_SHOWN = _FILES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", "--listen", metavar="URL", help="the daemon's address (default: that of the state folder's daemon)"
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
    answer = daemon.fetch("runs", RunList)
    if args.json:
        sys.stdout.buffer.write(to_json(answer, indent=True))
        return Exit.DONE
    for problem in answer.problems:
        show(safe(problem, STYLES["warning"]))
    show(
        overview(cards_of(answer.runs, time.time())) if answer.runs else "The daemon is up, and has found no logs yet."
    )
    if answer.mutes:
        show("", table("Mutes", ("runs", "rule", "time left"), map(_mute_row, answer.mutes), left=range(3)))
    if count := answer.passed_over_count:
        title = f"{counted(count, 'file')} passed over{', of which --json lists more' * (count > _FILES_SHOWN)}"
        show("", table(title, ("file", "why"), list(answer.passed_over.items())[:_FILES_SHOWN], left=range(2)))
    if jobs := daemon.fetch("jobs", JobViews).jobs[:_JOBS_SHOWN]:
        rows = ([job.status, job.name, job.run or "-", job.summary] for job in jobs)
        show("", table("Latest jobs", ("status", "job", "run", "summary"), rows, left=range(4)))
    return Exit.DONE


def _mute_row(mute: MuteView) -> tuple[str, str, str]:
    runs = f"{mute.runs}, but not {', '.join(mute.spared)}" if mute.spared else mute.runs
    return runs, mute.rule or "every rule", duration(mute.until - time.time())
