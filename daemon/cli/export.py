"""`rollwatch export`: every number that the logs hold, as a table on stdout."""

import argparse
import io
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import chain

from rollwatch.daemon.cli.reading import Bugs, add_log_arguments, replay_logs
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.replay import Replayed
from rollwatch.exporters import table
from rollwatch.processors.history.entries import each_step

_USUAL_CONTEXT = 10
_WRITERS = {"csv": table.write_csv, "jsonl": table.write_json_lines}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    parser.add_argument("--format", choices=_WRITERS, default="csv", help="default: %(default)s")
    parser.add_argument(
        "--keys",
        action="append",
        default=[],
        metavar="GLOB",
        help="only the keys and signals that match; may be repeated (default: every key in the logs)",
    )
    parser.add_argument("--around", type=int, metavar="STEP", help="only this step and the logged steps next to it")
    parser.add_argument(
        "--context", type=int, metavar="N", help=f"with --around, how many on each side (default: {_USUAL_CONTEXT})"
    )


def main(args: argparse.Namespace) -> int:
    if args.context is not None and (args.around is None or args.context < 0):
        raise UserError("--context takes a number from 0 up, and goes with --around")
    bugs = Bugs()
    runs = [(run, table.Keys(*run.pipeline.state.run.names())) for run in replay_logs(args, bugs, keeps_history=True)]
    columns = list(dict.fromkeys(name for _, keys in runs for name in keys.chosen(args.keys)))
    if not columns:
        raise UserError(_why_empty(args.keys, [name for _, keys in runs for name in keys.chosen(["*"])]))
    rows = (_rows(run, keys, columns, args) for run, keys in runs)
    stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8", newline="")
    try:
        _WRITERS[args.format](stdout, columns, chain.from_iterable(rows))
    finally:
        stdout.detach()
    for run, keys in runs:
        if not keys.logged:
            print(f"rollwatch: {run.pipeline.state.source} holds no values that we can read", file=sys.stderr)
    return Exit.COULD_NOT_CHECK if bugs.places else Exit.DONE


def _rows(run: Replayed, keys: table.Keys, columns: list[str], args: argparse.Namespace) -> Iterator[table.Row]:
    def every_row() -> Iterator[table.Row]:
        return table.rows_of(run.pipeline.state.name, keys, columns, each_step(run.history))

    if args.around is None:
        return every_row()
    # Logged steps are counted, since a run may log only every hundredth.
    logged, context = (
        sorted({row.step for row in every_row()}),
        _USUAL_CONTEXT if args.context is None else args.context,
    )
    near = set(logged[max(bisect_left(logged, args.around) - context, 0) : bisect_right(logged, args.around) + context])
    return (row for row in every_row() if row.step in near)


def _why_empty(globs: list[str], names: list[str]) -> str:
    if not names:
        return "the logs hold no values that we can read; `rollwatch report` says why"
    near = [name for glob in globs for name in get_close_matches(glob, names, n=2)] or names[:8]
    return f"no key matches {' or '.join(globs)}; the logs have {', '.join(map(ascii, dict.fromkeys(near)))}"
