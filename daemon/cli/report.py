"""`rollwatch report`: replays logs through the daemon's own decoders, windows and rules."""

import argparse
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.naming import folders_below, name_runs
from rollwatch.daemon.runs.replay import replay
from rollwatch.daemon.sources.discovery import find_logs
from rollwatch.daemon.sources.whole import STDIN, OnRead
from rollwatch.exporters.views import to_json
from rollwatch.processors.incidents.alerts import SEVERITY_RANK
from rollwatch.processors.snapshot import RunSnapshot

_PROGRESS_BAR_BYTES = 20 * 2**20


class _Bugs:
    def __init__(self) -> None:
        self.places: set[str] = set()

    def note(self, part: str, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (place := f"{frame.filename}:{frame.lineno}") not in self.places:
            self.places.add(place)
            print(f"rollwatch: a bug in a {part} cost lines or checks: {error!r} at {place}", file=sys.stderr)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", metavar="LOG", help="a file (plain or gzip), a folder, a quoted glob or -")
    add("--json", action="store_true", help="print JSON in the shape of /api/runs")
    add("--detail", action="store_true", help="with --json, add the series, samples and TriMode tables")
    add("--html", type=Path, metavar="FILE", help="also write the page, as one self-contained file")
    add("--fail-on", choices=("warning", "critical"), help="exit 1 if any alert reached this severity")
    add("--config", type=Path, metavar="FILE", help="take rule settings, windows and formats from this config")


def main(args: argparse.Namespace) -> int:
    config, paths = load_config(args.config), _paths(args.logs)
    if args.html and args.html.resolve() in {path.resolve() for path in paths}:
        raise UserError(f"--html {args.html} is one of the logs; choose another file")
    named = [Path("stdin") if path == STDIN else path.absolute() for path in paths]
    names = name_runs(named, kept_folders=dict(zip(named, paths.values(), strict=True)))
    pipelines, bugs = [], _Bugs()
    for path, name in zip(paths, names, strict=True):
        with _progress(path) as on_read:
            pipelines.append(replay(path, name, config, on_read=on_read, on_error=bugs.note))
    runs = [pipeline.snapshot(detail=args.detail or not args.json) for pipeline in pipelines]
    if args.html:
        _write_page(args.html, [pipeline.snapshot(detail=True) for pipeline in pipelines])
    if args.json:
        sys.stdout.buffer.write(to_json({"runs": runs}, indent=True))
    else:
        _print(runs)
    return _status(runs, args.fail_on, bugs)


def _paths(logs: list[str]) -> dict[Path, int]:
    """Each log, with the number of folders that its name keeps."""
    paths: dict[Path, int] = {}
    for log in logs:
        is_one = log == "-" or (Path(log).exists() and not Path(log).is_dir())
        try:
            found = [log] if is_one else sorted(find_logs(log, archives=True))
        except OSError as error:
            raise UserError(f"cannot read {log}: {error.strerror}") from None
        if not found:
            raise UserError(
                f"cannot read {log}: {'it holds no logs' if Path(log).is_dir() else 'No such file or directory'}"
            )
        for path in found:
            paths.setdefault(Path(path), 0 if is_one else folders_below(log, path))
    return paths


def _status(runs: list[RunSnapshot], fail_on: str | None, bugs: _Bugs) -> Exit:
    if fail_on is None:
        return Exit.DONE
    if any(SEVERITY_RANK[alert.severity] >= SEVERITY_RANK[fail_on] for run in runs for alert in run.alerts):
        return Exit.CHECK_FAILED
    # A gate must not pass a log that it could not read, or judge in full.
    return Exit.COULD_NOT_CHECK if bugs.places or any(run.health == "unknown" for run in runs) else Exit.DONE


@contextmanager
def _progress(path: Path) -> Iterator[OnRead | None]:
    if not (sys.stderr.isatty() and path.is_file() and (size := path.stat().st_size) > _PROGRESS_BAR_BYTES):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Reading", total=size)
        yield lambda position: progress.update(task, completed=position)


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
