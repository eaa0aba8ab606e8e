"""`rollwatch trigger`: queues a configured job by hand."""

import argparse
import time

from rollwatch.daemon.cli.client import Owner, add_daemon_arguments
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.jobs.requests import Triggered, TriggerRequest
from rollwatch.daemon.text import clean_text
from rollwatch.exporters.terminal.text import safe
from rollwatch.exporters.views import JobViews

_POLL_SECONDS = 0.2
_EXITS = {"failed": Exit.CHECK_FAILED, "could_not_check": Exit.COULD_NOT_CHECK, "skipped": Exit.COULD_NOT_CHECK}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the name of a [[job]] in the daemon's config")
    parser.add_argument("--run", metavar="NAME", help="the run that its placeholders speak of")
    parser.add_argument("--wait", action="store_true", help="wait for the job, and exit as it ended")
    add_daemon_arguments(parser)


def main(args: argparse.Namespace) -> int:
    daemon = Owner(args)
    queued = daemon.ask("trigger", Triggered, TriggerRequest(clean_text(args.job), args.run and clean_text(args.run)))
    print(f"Queued {args.job} as {queued.id}.", flush=True)
    while args.wait:
        job = next((one for one in daemon.ask("jobs", JobViews).jobs if one.id == queued.id), None)
        if job is None:
            raise UserError("the daemon no longer lists the job; see /api/jobs", Exit.COULD_NOT_CHECK)
        if job.finished_at:
            print(safe(f"{job.status}: {job.summary}").plain)
            return _EXITS.get(job.status, Exit.DONE)
        time.sleep(_POLL_SECONDS)
    return Exit.DONE
