"""`rollwatch compare`: which group of seeds is best, where each run parts from the first, and which settings differ."""

import argparse
import sys
from pathlib import Path

from rollwatch.daemon.cli.reading import Bugs, add_log_arguments, replay_logs
from rollwatch.daemon.cli.report import with_history, write_page
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.exporters.views import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in the shape of /api/compare")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with the runs on shared axes")


def main(args: argparse.Namespace) -> int:
    from rollwatch.exporters.terminal.text import render_comparison, show
    from rollwatch.processors.history.compare import Profile
    from rollwatch.processors.history.groups import compare_runs

    bugs = Bugs()
    histories = [with_history(run) for run in replay_logs(args, bugs, keeps_history=True, output=args.html)]
    if len(histories) < 2:
        raise UserError(f"these logs are all one run, {histories[0].run.name!a}; give at least two runs to compare")
    comparison = compare_runs([Profile.of(one) for one in histories])
    if args.html:
        write_page(args.html, histories, opens_on="compare")
    if args.json:
        sys.stdout.buffer.write(to_json(comparison, indent=True))
    else:
        show(*render_comparison(comparison))
    is_complete = not bugs.places and all(one.compared_signals for one in comparison.runs[1:])
    return Exit.DONE if is_complete else Exit.COULD_NOT_CHECK
