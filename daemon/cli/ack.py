"""`rollwatch ack`: says that someone knows of a run's incidents."""

import argparse

from rollwatch.daemon.cli.client import Owner, add_daemon_arguments
from rollwatch.daemon.errors import Exit
from rollwatch.daemon.jobs.requests import Acknowledged, AckRequest
from rollwatch.daemon.text import clean_text
from rollwatch.processors.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="its name, as `rollwatch status` shows it")
    parser.add_argument("--note", metavar="TEXT", help="shown beside the incident")
    parser.add_argument(
        "--false-alarm", action="store_true", help="also print the override that would have kept it quiet"
    )
    add_daemon_arguments(parser)


def main(args: argparse.Namespace) -> int:
    request = AckRequest(clean_text(args.run), args.note and clean_text(args.note), args.false_alarm)
    done = Owner(args).ask("ack", Acknowledged, request)
    if done.override:
        print(f"# Acknowledged as a false alarm. This config would have kept it quiet:\n{done.override}", end="")
    else:
        print(
            f"Acknowledged {counted(done.acknowledged, 'incident')}."
            if done.acknowledged
            else "Nothing is wrong with it."
        )
    return Exit.DONE
