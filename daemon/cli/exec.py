"""`rollwatch exec`: runs a training command, watches it, and stops or relaunches it if asked to."""

import argparse
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs.leases import Duty
from rollwatch.daemon.launcher.children import Children, die_of
from rollwatch.daemon.launcher.launcher import NOT_FOUND, NOT_RUNNABLE, Launcher
from rollwatch.daemon.launcher.link import WatcherLink
from rollwatch.daemon.launcher.messages import WatchPlan
from rollwatch.daemon.launcher.output import Output
from rollwatch.daemon.launcher.retries import CHECKPOINT, Retries
from rollwatch.daemon.processes import Process, file_id

_LOG_FOLDER = Path("rollwatch-logs")
_MOST_RETRIES = 100
_APPEND = os.O_RDWR | os.O_CREAT | os.O_APPEND


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rollwatch exec [OPTIONS] -- COMMAND..."
    parser.epilog = "It exits as the last launch did, or with 1 if it stopped the job."
    add = parser.add_argument_group("what it may do (by default it only watches)").add_argument
    add("--stop", action="store_true", help="stop the job when going on is sure to be waste")
    add("--keep", metavar="DIR", help="at an incident, copy the last good checkpoint here")
    add("--retries", type=int, default=0, metavar="N", help="relaunch up to N times, where that can cure the failure")
    add("--resume", default="", metavar="ARGS", help=f"words to add to a relaunch, as in '--resume_from {CHECKPOINT}'")
    add("--grace-seconds", type=float, default=30.0, metavar="N", help="between SIGTERM and SIGKILL (default: 30)")
    add = parser.add_argument
    add(
        "--webhook",
        action="append",
        default=[],
        metavar="URL",
        help="post incidents here; or set ROLLWATCH_WEBHOOK_URL",
    )
    add("--log", type=Path, metavar="FILE", help=f"add the output to this file (default: a new one in {_LOG_FOLDER})")
    add("--watch", action="append", default=[], metavar="SOURCE", help="a further log of the job")
    add("--output-dir", metavar="DIR", help="where the job saves, if neither its arguments nor its log say so")
    add("--config", metavar="FILE", help="take rules, checks, formats and webhooks from this config")
    add("--listen", metavar="HOST:PORT", help="for the page (default: a free port on loopback)")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the training command, with its arguments")


def main(args: argparse.Namespace) -> int:
    command = args.command[args.command[:1] == ["--"] :]
    if not command:
        raise UserError("give the training command, as in `rollwatch exec -- python train.py`")
    if (we := Process.of(os.getpid())) is None:
        raise UserError("`exec` needs Linux; start the job yourself, and watch its log with `rollwatch run`")
    if not 0 <= args.retries <= _MOST_RETRIES or not 0 <= args.grace_seconds < float("inf"):
        raise UserError(f"--retries takes 0 to {_MOST_RETRIES}, and --grace-seconds a time that is not negative")
    retries = Retries(args.retries, _words(args.resume))
    if shutil.which(command[0]) is None:
        is_there = "/" in command[0] and Path(command[0]).exists()
        print(f"rollwatch: {command[0]} {'cannot be run' if is_there else 'was not found'}", file=sys.stderr)
        return NOT_RUNNABLE if is_there else NOT_FOUND
    children = Children()
    output = Output(children, *_open_log(args.log, command))
    # Not `os.environ`, to which Python and we have added.
    environment = {**we.environment(), "PYTHONUNBUFFERED": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="rollwatch-exec-", ignore_cleanup_errors=True) as state_dir,
        closing(WatcherLink(children, _plan(args, command, output, state_dir), output.say)) as link,
    ):
        status = Launcher(command, environment, args.stop, args.grace_seconds, retries, children, output, link).run()
    if not output.size_bytes and args.log is None:
        output.path.unlink(missing_ok=True)
    return status if status >= 0 else die_of(-status)


def _plan(args: argparse.Namespace, command: list[str], output: Output, state_dir: str) -> WatchPlan:
    duties: dict[Duty, object] = {"stop": args.stop, "keep": args.keep, "restart": args.retries}
    stdout = Path("/proc/self/fd/1")
    return WatchPlan(
        launcher=os.getpid(),
        others=[],
        command=command,
        log=str(output.path.resolve()),
        began_at=output.began_at,
        echo=str(stdout.resolve()) if file_id(stdout) else None,
        state_dir=state_dir,
        duties=[duty for duty, is_asked_for in duties.items() if is_asked_for],
        keep=args.keep,
        output_dir=args.output_dir,
        watch=args.watch,
        config=args.config,
        webhooks=args.webhook,
        listen=args.listen,
    )


def _words(resume: str) -> list[str]:
    try:
        words = shlex.split(resume)
    except ValueError as error:
        raise UserError(f"--resume cannot be split into words: {error}") from None
    if unknown := [one for one in re.findall(r"(?<!\$)\{[a-z_]+\}", resume) if one != CHECKPOINT]:
        raise UserError(f"--resume knows {CHECKPOINT}, but not {unknown[0]}")
    return words


def _open_log(given: Path | None, command: list[str]) -> tuple[Path, int]:
    if given is not None:
        if file_id(given) and file_id(given) == file_id(Path("/proc/self/fd/1")):
            raise UserError(
                f"the output goes to {given} already, so it would get each line twice; leave out one of them"
            )
        try:
            given.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(given, _APPEND | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise UserError(f"cannot write the log {given}: {error.strerror}") from None
        if not file_id(given):
            raise UserError(f"the log {given} must be a regular file")
        return given, descriptor
    script = next((word for word in command if word.endswith((".py", ".sh", ".yaml"))), command[0])
    stem = re.sub(r"[^\w-]+", "_", Path(script).stem)[:40].strip("_-") or "job"
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.log"
    with suppress(OSError):
        _LOG_FOLDER.mkdir(exist_ok=True)
        return _LOG_FOLDER / name, os.open(_LOG_FOLDER / name, _APPEND | os.O_EXCL, 0o666)
    path = Path(tempfile.gettempdir(), name)  # a job may well run in a folder that is read-only
    return path, os.open(path, _APPEND | os.O_EXCL, 0o600)
