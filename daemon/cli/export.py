"""`rollwatch export`: every number that the logs hold, as a table on stdout."""

import argparse
import io
import sys
from difflib import get_close_matches
from itertools import chain

from rollwatch.daemon.cli.reading import Bugs, add_log_arguments, replay_logs
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.exporters import table
from rollwatch.processors.history.entries import each_step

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


def main(args: argparse.Namespace) -> int:
    bugs = Bugs()
    runs = [(run, table.Keys(*run.pipeline.state.run.names())) for run in replay_logs(args, bugs, keeps_history=True)]
    columns = list(dict.fromkeys(name for _, keys in runs for name in keys.chosen(args.keys)))
    if not columns:
        raise UserError(_why_empty(args.keys, [name for _, keys in runs for name in keys.chosen(["*"])]))
    rows = (table.rows_of(run.pipeline.state.name, keys, columns, each_step(run.history)) for run, keys in runs)
    stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8", newline="")
    try:
        _WRITERS[args.format](stdout, columns, chain.from_iterable(rows))
    finally:
        stdout.detach()
    for run, keys in runs:
        if not keys.logged:
            print(f"rollwatch: {run.pipeline.state.source} holds no values that we can read", file=sys.stderr)
    return Exit.COULD_NOT_CHECK if bugs.places else Exit.DONE


def _why_empty(globs: list[str], names: list[str]) -> str:
    if not names:
        return "the logs hold no values that we can read; `rollwatch report` says why"
    near = [name for glob in globs for name in get_close_matches(glob, names, n=2)] or names[:8]
    return f"no key matches {' or '.join(globs)}; the logs have {', '.join(map(ascii, dict.fromkeys(near)))}"
