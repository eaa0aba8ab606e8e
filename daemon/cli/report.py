"""`rollwatch report`: replays logs through the daemon's own decoders, windows and rules."""

import argparse
import sys
from pathlib import Path

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.cli.reading import Bugs, add_log_arguments, replay_logs
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.exporters.views import to_json
from rollwatch.processors.incidents.alerts import SEVERITY_RANK
from rollwatch.processors.snapshot import RunSnapshot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON in the shape of /api/runs")
    add("--detail", action="store_true", help="with --json, add the series, samples and TriMode tables")
    add("--html", type=Path, metavar="FILE", help="also write the page, as one self-contained file")
    add("--fail-on", choices=("warning", "critical"), help="exit 1 if any alert reached this severity")


def main(args: argparse.Namespace) -> int:
    bugs, shows_detail = Bugs(), args.detail or not args.json
    replayed = replay_logs(args, bugs, keeps_history=shows_detail or bool(args.html), output=args.html)
    runs = [run.snapshot(detail=shows_detail) for run in replayed]
    if args.html:
        _write_page(args.html, runs if shows_detail else [run.snapshot(detail=True) for run in replayed])
    if args.json:
        sys.stdout.buffer.write(to_json({"runs": runs}, indent=True))
    else:
        _print(runs)
    return _status(runs, args.fail_on, bugs)


def _status(runs: list[RunSnapshot], fail_on: str | None, bugs: Bugs) -> Exit:
    if fail_on is None:
        return Exit.DONE
    if any(SEVERITY_RANK[alert.severity] >= SEVERITY_RANK[fail_on] for run in runs for alert in run.alerts):
        return Exit.CHECK_FAILED
    # A gate must not pass a log that it could not read, or judge in full.
    return Exit.COULD_NOT_CHECK if bugs.places or any(run.health == "unknown" for run in runs) else Exit.DONE


def _print(runs: list[RunSnapshot]) -> None:
    from rollwatch.exporters.terminal.parts import show
    from rollwatch.exporters.terminal.report import render_report

    show(*render_report(runs))


def _write_page(path: Path, runs: list[RunSnapshot]) -> None:
    from rollwatch.exporters.web.page import static_page

    try:
        write_atomically(path, static_page(runs).encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
