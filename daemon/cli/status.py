"""`rollwatch status`: a running daemon's overview, with what needs attention first."""

import argparse
import sys
import time
from pathlib import Path
from urllib.parse import urlencode

from rollwatch.daemon.cli.client import base_url, fetch, secret_of
from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import Exit
from rollwatch.exporters.cards import cards_of
from rollwatch.exporters.terminal.parts import overview, show, table
from rollwatch.exporters.views import JobView, to_json
from rollwatch.processors.snapshot import RunSnapshot

_JOBS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", "--listen", metavar="URL", help="the daemon's address (default: the config's http.listen)"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="take the address and the token from this config")
    parser.add_argument("--state-dir", metavar="DIR", help="with --link: the daemon's state folder")
    add_output = parser.add_mutually_exclusive_group().add_argument
    add_output("--json", action="store_true", help="print /api/runs")
    add_output("--link", action="store_true", help="print a link to the page that lets its holder acknowledge and mute")


def main(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    if args.link:
        print(f"{base_url(args.url, config)}/#{urlencode({'key': secret_of(args)})}")
        return Exit.DONE
    runs = fetch(args.url, config, "runs", RunSnapshot)
    if args.json:
        sys.stdout.buffer.write(to_json({"runs": runs}, indent=True))
        return Exit.DONE
    show(overview(cards_of(runs, time.time())) if runs else "The daemon is up, and has found no logs yet.")
    if jobs := fetch(args.url, config, "jobs", JobView)[:_JOBS_SHOWN]:
        rows = ([job.status, job.name, job.run or "-", job.summary] for job in jobs)
        show("", table("Latest jobs", ("status", "job", "run", "summary"), rows, left=range(4)))
    return Exit.DONE
