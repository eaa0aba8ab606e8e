"""`rollwatch dashboard`: writes the training dashboard JSON from logs."""

import argparse
import math
from collections.abc import Iterator
from datetime import datetime
from itertools import product
from pathlib import Path

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.naming import name_runs
from rollwatch.daemon.runs.replay import Replayer
from rollwatch.exporters import dashboard
from rollwatch.exporters.views import to_json
from rollwatch.processors.events import PHASES
from rollwatch.processors.run import latest_comparisons

_RESULTS = Path("results")
_ROLE_OPTIONS = [*product(dashboard.NAMED_ROLES, [None]), *product(dashboard.NAMED_ROLES, PHASES)]


def _option(role: str, phase: str | None) -> str:
    return "_".join(filter(None, (role, phase, "log")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for role, phase in _ROLE_OPTIONS:
        flag = "--" + _option(role, phase).replace("_", "-")
        add(flag, type=Path, metavar="LOG", help=f"the {role} role's {phase.upper() if phase else 'training'} log")
    add("--log", action="append", default=[], metavar="[ROLE[:PHASE]=]LOG", help="a log of any role; may be repeated")
    add("--eval-log", action="append", type=Path, default=[], metavar="LOG", help="a log with eval_result lines")
    add(
        "--output", type=Path, default=_RESULTS / "training_dashboard.json", metavar="FILE", help="default: %(default)s"
    )
    add("--status", help="sets the top-level status")
    add("--updated-at", help="sets the top-level updated_at")
    add("--config", type=Path, metavar="FILE", help="take formats from this config")
    parser.epilog = "With no training log named, results/*.log are read."


def main(args: argparse.Namespace) -> int:
    replayer, document = Replayer(load_config(args.config)), _existing(args.output)
    logs = list(_named_logs(args)) or [(path, None, None) for path in sorted(_RESULTS.glob("*.log"))]
    written = []
    for (path, role, phase), name in zip(logs, name_runs([log[0] for log in logs]), strict=True):
        replayed = replayer.replay_one(path, name)
        state = replayed.pipeline.state
        if not dashboard.has_series(state.run):
            continue
        identity = dashboard.identify(state.run, name, state.source, role, phase)
        entries = (
            dashboard.series_entry(
                dashboard.read_rows(replayed.history, state.run.history.rows, math.inf), state.source, identity
            ),
            dashboard.with_ends(dashboard.summary_entry(state.run), replayed.history),
        )
        dashboard.put_series(document, identity.key, *entries)
        if identity.role not in document["training_series"]:
            dashboard.put_series(document, identity.role, *entries)
        written.append(identity.key)
    evaluated = (replayer.replay_one(path, path.stem).pipeline.state.run for path in args.eval_log)
    if comparisons := [row for run in evaluated for row in run.comparisons]:
        document["comparisons"] = latest_comparisons(comparisons)
    if args.status:
        document["status"] = args.status
    if args.updated_at or (written and "updated_at" not in document):
        document["updated_at"] = args.updated_at or datetime.now().astimezone().isoformat(timespec="seconds")
    try:
        write_atomically(args.output, to_json(document, indent=True))
    except OSError as error:
        raise UserError(f"cannot write {args.output}: {error.strerror}") from None
    print(f"Wrote {args.output} with series: {', '.join(written) or 'none'}")
    return Exit.DONE


def _named_logs(args: argparse.Namespace) -> Iterator[tuple[Path, str | None, str | None]]:
    for role, phase in _ROLE_OPTIONS:
        if path := getattr(args, _option(role, phase)):
            yield path, role, phase
    for given in args.log:
        label, _, path = ("", "", given) if "=" not in given or Path(given).exists() else given.partition("=")
        role, _, phase = label.partition(":")
        yield Path(path), role or None, phase or None


def _existing(path: Path) -> dashboard.Document:
    try:
        return dashboard.parse_document(path.read_bytes())
    except FileNotFoundError:
        return dashboard.blank_document()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"{path} was left untouched, because {error}; mend it, or choose another --output") from None
