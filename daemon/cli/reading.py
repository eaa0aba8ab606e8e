"""What the commands that read logs once have in common."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.runs.finding import find_streams, listed_briefly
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
    args: argparse.Namespace,
    bugs: Bugs,
    *,
    keeps_history: bool,
    output: Path | None = None,
    on_passed_over: Callable[[dict[str, str]], None] | None = None,
) -> list[Replayed]:
    config = load_config(args.config)
    config = replace(config, exclude=(*config.exclude, *getattr(args, "exclude", ())))
    replayer = Replayer(config, bugs.note, keeps_history=keeps_history)
    found = find_streams([log for log in args.logs if not is_wandb(log)], config)
    if on_passed_over is not None:
        on_passed_over(found.passed_over)
    elif found.passed_over and not found.logs:
        paths = listed_briefly(found.passed_over)
        raise UserError(f"no training shows in {paths}; name a file to have it read all the same")
    elif found.passed_over:
        print(
            f"rollwatch: passed over {listed_briefly(found.passed_over)}; `rollwatch inspect` says why", file=sys.stderr
        )
    if output and str(output.resolve()) in {log.id.path for log in found.logs}:
        raise UserError(f"--html {output} is one of the logs; choose another file")
    with _progress([Path(log.id.path) for log in found.logs]) as replayer.on_read:
        local = replayer.replay_all(found)
    if not (on_wandb := list(filter(is_wandb, args.logs))):
        return local
    from rollwatch.daemon.cli.wandb_runs import replay_wandb_runs  # most reports need no worker

    remote = replay_wandb_runs(on_wandb, {run.pipeline.state.name for run in local}, replayer, config.wandb)
    return [*remote, *local] if is_wandb(args.logs[0]) else [*local, *remote]  # `compare` goes by the first given


@contextmanager
def _progress(paths: list[Path]) -> Iterator[Callable[[int], None]]:
    size = sum(path.stat().st_size for path in paths if path.is_file()) if sys.stderr.isatty() else 0
    if size <= _PROGRESS_BAR_BYTES:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Reading", total=size)
        yield lambda file_bytes: progress.advance(task, file_bytes)
