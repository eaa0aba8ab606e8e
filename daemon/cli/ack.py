"""`rollwatch ack`: says that someone knows of a run's incidents."""

import argparse

from rollwatch.daemon.cli.client import Owner, add_daemon_arguments
from rollwatch.daemon.errors import Exit
from rollwatch.daemon.service.changes import Acknowledged, AckRequest
from rollwatch.daemon.text import clean_text
from rollwatch.processors.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="its name, as `rollwatch status` shows it")
    parser.add_argument("--incident", type=int, metavar="N", help="default: those that stand and are not acknowledged")
    parser.add_argument("--note", metavar="TEXT", help="shown beside the incident; an empty one removes it")
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--false-alarm",
        action=argparse.BooleanOptionalAction,
        help="also print the override that would have kept it quiet",
    )
    either("--undo", action="store_true", help="take back the acknowledgement and any false alarm; the note stays")
    add_daemon_arguments(parser)


def main(args: argparse.Namespace) -> int:
    note = args.note and clean_text(args.note)
    request = AckRequest(clean_text(args.run), note, args.false_alarm, args.incident, undo=args.undo)
    done = Owner(args).ask("ack", Acknowledged, request)
    incidents = counted(len(done.incidents), "incident")
    if done.override:
        print(f"# Acknowledged as a false alarm. This config would have kept it quiet:\n{done.override}", end="")
    elif args.undo:
        print(f"Took back the acknowledgement of {incidents}." if done.incidents else "Nothing was acknowledged.")
    else:
        print(f"Acknowledged {incidents}." if done.incidents else "Nothing is wrong with it.")
    return Exit.DONE
