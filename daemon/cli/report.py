"""`rollwatch report`: replays logs through the daemon's own parsers, windows and rules."""

import argparse
import io
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.cli.reading import Bugs, add_log_arguments, replay_logs
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.replay import Replayed
from rollwatch.exporters.brief import brief_of, brief_text
from rollwatch.exporters.cards import card_of
from rollwatch.exporters.views import to_json
from rollwatch.processors.incidents.alerts import SEVERITY_RANK
from rollwatch.processors.snapshot import RunSnapshot

# `report --json` needs neither numpy nor rich, and would take twice as long to start with them.
if TYPE_CHECKING:
    from rollwatch.processors.history.run_history import RunHistory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    add, add_format = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--brief", action="store_true", help="print the verdict, evidence, action, advice and checkpoint of each run")
    add("--summary", action="store_true", help="print one line for each run: rewards, checkpoint and waste")
    add_format("--json", action="store_true", help="print JSON in the shape of /api/runs, or of /api/summary")
    add_format("--csv", action="store_true", help="print the summary as CSV")
    add("--detail", action="store_true", help="with --json, add the series, samples and TriMode tables")
    add("--html", type=Path, metavar="FILE", help="also write the page, as one self-contained file")
    add("--fail-on", choices=("warning", "critical"), help="exit 1 if any alert reached this severity")
    add("--require", choices=("finished",), help="exit 1 unless every run reached its normal end")


def main(args: argparse.Namespace) -> int:
    bugs, is_summary = Bugs(), args.summary or args.csv
    if args.brief and (is_summary or args.detail):
        raise UserError("--brief goes with none of --summary, --csv and --detail")
    shows_detail = not (is_summary or args.brief) and (args.detail or not args.json)
    replayed = replay_logs(args, bugs, keeps_history=is_summary or shows_detail or bool(args.html), output=args.html)
    runs = [run.snapshot(detail=shows_detail) for run in replayed]
    histories = [with_history(run) for run in replayed] if is_summary or args.html else []
    if args.html:
        write_page(args.html, histories, opens_on="summary" if is_summary else "overview")
    if is_summary:
        _print_summary(histories, args)
    elif args.brief:
        _print_briefs(runs, as_json=args.json)
    elif args.json:
        sys.stdout.buffer.write(to_json({"runs": runs}, indent=True))
    else:
        _print(runs)
    return _status(runs, args, bugs)


def with_history(replayed: Replayed) -> "RunHistory":
    from rollwatch.processors.history.run_history import RunFacts, RunHistory

    return RunHistory(replayed.snapshot(detail=False), RunFacts.of(replayed.pipeline.state.run), replayed.history)


def write_page(path: Path, histories: list["RunHistory"], *, opens_on: str) -> None:
    from rollwatch.exporters.web.page import saved_report

    try:
        write_atomically(path, saved_report(histories, time.time(), opens_on=opens_on).encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _status(runs: list[RunSnapshot], args: argparse.Namespace, bugs: Bugs) -> Exit:
    unfinished = [card_of(run, None) for run in runs if args.require and run.state != "finished"]
    for card in unfinished:
        print(f"rollwatch: {card.name!a} did not finish: {card.state}, at step {card.step}", file=sys.stderr)
    if unfinished:
        return Exit.CHECK_FAILED
    if args.fail_on is None:
        return Exit.DONE
    if any(SEVERITY_RANK[alert.severity] >= SEVERITY_RANK[args.fail_on] for run in runs for alert in run.alerts):
        return Exit.CHECK_FAILED
    # A gate must not pass a log that it could not read, or judge in full.
    return Exit.COULD_NOT_CHECK if bugs.places or any(run.health == "unknown" for run in runs) else Exit.DONE


def _print(runs: list[RunSnapshot]) -> None:
    from rollwatch.exporters.terminal.report import render_report
    from rollwatch.exporters.terminal.text import show

    show(*render_report(runs))


def _print_briefs(runs: list[RunSnapshot], *, as_json: bool) -> None:
    briefs = [brief_of(run) for run in runs]
    text = "\n".join(map(brief_text, briefs)).encode(sys.stdout.encoding, errors="replace")
    sys.stdout.buffer.write(to_json({"runs": briefs}, indent=True) if as_json else text)


def _print_summary(histories: list["RunHistory"], args: argparse.Namespace) -> None:
    from rollwatch.exporters.sweep import sweep_table, write_csv
    from rollwatch.exporters.terminal.text import show_lines, summary_lines
    from rollwatch.processors.history.summary import outcome_of

    outcomes = [outcome_of(one) for one in histories]
    if args.json:
        sys.stdout.buffer.write(to_json({"runs": outcomes}, indent=True))
    elif args.csv:
        write_csv(text := io.StringIO(), outcomes)
        sys.stdout.buffer.write(text.getvalue().encode())
    else:
        show_lines(summary_lines(sweep_table(outcomes)))
