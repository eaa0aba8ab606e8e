"""`rollwatch trigger`: queues a configured job by hand."""

import argparse
from pathlib import Path

import msgspec

from rollwatch.daemon.cli.asking import add_daemon_arguments, ask, pause, state_dir_of
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.jobs.requests import Request
from rollwatch.daemon.store.database import peek
from rollwatch.daemon.store.schema import StoredJob
from rollwatch.daemon.text import clean_text
from rollwatch.exporters.terminal.text import safe
from rollwatch.exporters.views import JobView

_EXITS = {"failed": Exit.CHECK_FAILED, "could_not_check": Exit.COULD_NOT_CHECK, "skipped": Exit.COULD_NOT_CHECK}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the name of a [[job]] in the daemon's config")
    parser.add_argument("--run", metavar="NAME", help="the run that its placeholders speak of")
    parser.add_argument("--wait", action="store_true", help="wait for the job, and exit as it ended")
    add_daemon_arguments(parser)


def main(args: argparse.Namespace) -> int:
    state_dir, request = state_dir_of(args), Request(job=clean_text(args.job), run=args.run and clean_text(args.run))
    ask(state_dir, request)
    print(f"Queued {args.job} as {request.id}.", flush=True)
    if not args.wait:
        return Exit.DONE
    while not (job := _saved_job(state_dir, request.id)).finished_at:
        pause(state_dir)
    print(safe(f"{job.status}: {job.summary}").plain)
    return _EXITS.get(job.status, Exit.DONE)


def _saved_job(state_dir: Path, job_id: str) -> JobView:
    if (body := peek(state_dir, "job", job_id)) is None:
        raise UserError("the daemon has not saved the job; see /readyz and /api/jobs", Exit.COULD_NOT_CHECK)
    return msgspec.msgpack.decode(body, type=StoredJob).view
