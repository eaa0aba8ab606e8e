"""What the commands that read logs once have in common."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon.cli.wandb_runs import with_wandb_runs
from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.runs.finding import find_runs, listed_briefly
from rollwatch.daemon.runs.replay import Replayed, Replayer
from rollwatch.daemon.sources.wandb_address import is_wandb

_PROGRESS_BAR_BYTES = 20 * 2**20


class Bugs:
    def __init__(self) -> None:
        self.places: set[str] = set()

    def note(self, part: str, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (place := f"{frame.filename}:{frame.lineno}") not in self.places:
            self.places.add(place)
            print(f"rollwatch: a bug in a {part} cost lines or checks: {error!r} at {place}", file=sys.stderr)


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="a file (plain or gzip), a folder, a quoted glob, wandb:ENTITY/PROJECT[/RUN] or -",
    )
    parser.add_argument("--exclude", action="append", default=[], metavar="GLOB", help="skip these; may be repeated")
    parser.add_argument("--config", type=Path, metavar="FILE", help="take runs, formats and rules from this config")


def replay_logs(
    args: argparse.Namespace, bugs: Bugs, *, keeps_history: bool, output: Path | None = None
) -> list[Replayed]:
    config = load_config(args.config)
    config = replace(config, exclude=(*config.exclude, *getattr(args, "exclude", ())))
    replayer = Replayer(config, bugs.note, keeps_history=keeps_history)
    runs = find_runs([log for log in args.logs if not is_wandb(log)], config, _say_passed_over)
    if output and str(output.resolve()) in {path for run in runs for path in run.paths}:
        raise UserError(f"--html {output} is one of the logs; choose another file")
    with (
        with_wandb_runs(args.logs, runs, config.wandb) as runs,
        _progress([Path(path) for run in runs for path in run.paths]) as on_read,
    ):
        return [replayer.replay(run, on_read) for run in runs]


def _say_passed_over(paths: list[str]) -> None:
    print(f"rollwatch: passed over, as excluded or showing no training: {listed_briefly(paths)}", file=sys.stderr)


@contextmanager
def _progress(paths: list[Path]) -> Iterator[Callable[[int], None] | None]:
    size = sum(path.stat().st_size for path in paths if path.is_file()) if sys.stderr.isatty() else 0
    if size <= _PROGRESS_BAR_BYTES:
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Reading", total=size)
        yield lambda file_bytes: progress.advance(task, file_bytes)
