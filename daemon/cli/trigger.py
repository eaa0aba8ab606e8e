"""`rollwatch trigger`: queues a configured job by hand."""

import argparse
import time
from pathlib import Path

import msgspec

from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.jobs import requests
from rollwatch.daemon.store.database import default_state_dir, is_locked, peek
from rollwatch.daemon.store.schema import StoredJob
from rollwatch.daemon.text import clean_text
from rollwatch.exporters.terminal.parts import safe
from rollwatch.exporters.views import JobView

_EXITS = {"failed": Exit.CHECK_FAILED, "could_not_check": Exit.COULD_NOT_CHECK}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the name of a [[job]] in the daemon's config")
    parser.add_argument("--run", metavar="NAME", help="the run that its placeholders speak of")
    parser.add_argument("--wait", action="store_true", help="wait for the job, and exit as it ended")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the daemon's config, for its state_dir")
    parser.add_argument("--state-dir", metavar="DIR", help="the daemon's state folder")


def main(args: argparse.Namespace) -> int:
    state_dir = Path(args.state_dir or load_config(args.config).state_dir or default_state_dir()).expanduser()
    try:
        if not is_locked(state_dir):
            raise UserError(f"no daemon is using {state_dir}; start one, or give its --state-dir", Exit.COULD_NOT_CHECK)
        request, path = requests.submit(state_dir, clean_text(args.job), args.run and clean_text(args.run))
    except OSError as error:
        raise UserError(f"cannot write to {state_dir}: {error.strerror}; run this as the daemon's user") from None
    while path.exists():
        _pause(state_dir)
    if refusal := requests.take_refusal(path):
        raise UserError(refusal)
    print(f"Queued {args.job} as {request.id}.", flush=True)
    if not args.wait:
        return Exit.DONE
    while not (job := _saved_job(state_dir, request.id)).finished_at:
        _pause(state_dir)
    print(safe(f"{job.status}: {job.summary}").plain)
    return _EXITS.get(job.status, Exit.DONE)


def _pause(state_dir: Path) -> None:
    if not is_locked(state_dir):
        raise UserError("the daemon has stopped; it will run the job when it next starts", Exit.COULD_NOT_CHECK)
    time.sleep(0.2)


def _saved_job(state_dir: Path, job_id: str) -> JobView:
    if (body := peek(state_dir, "job", job_id)) is None:
        raise UserError("the daemon has not saved the job; see /readyz and /api/jobs", Exit.COULD_NOT_CHECK)
    return msgspec.msgpack.decode(body, type=StoredJob).view
