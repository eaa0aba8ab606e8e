"""`rollwatch trigger`: queues a configured job by hand."""

import argparse
import time
from pathlib import Path

from rollwatch.daemon.client import add_address_argument, fetch
from rollwatch.daemon.config import load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.jobs import requests
from rollwatch.daemon.store.database import default_state_dir, is_locked
from rollwatch.exporters.views import JobView

_EXITS = {"failed": Exit.CHECK_FAILED, "could_not_check": Exit.COULD_NOT_CHECK}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the name of a [[job]] in the daemon's config")
    parser.add_argument("--run", metavar="NAME", help="the run that its placeholders speak of")
    parser.add_argument("--wait", action="store_true", help="wait for the job, and exit as it ended")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the daemon's config")
    parser.add_argument("--state-dir", metavar="DIR", help="the daemon's state folder")
    add_address_argument(parser)


def main(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    state_dir = Path(args.state_dir or config.state_dir or default_state_dir()).expanduser()
    if args.config and args.job not in (names := [job.name for job in config.jobs]):
        raise UserError(f"{args.config} has no job named {args.job}; it has {', '.join(names) or 'none'}")
    try:
        if not is_locked(state_dir):
            raise UserError(f"no daemon is using {state_dir}; start one, or give its --state-dir", Exit.COULD_NOT_CHECK)
        request = requests.submit(state_dir, args.job, args.run)
    except OSError as error:
        raise UserError(f"cannot write to {state_dir}: {error.strerror}; run this as the daemon's user") from None
    print(f"Queued {args.job} as {request.id}.", flush=True)
    while args.wait:
        time.sleep(0.5)
        for job in fetch(args.url, config, "jobs", JobView):
            if job.id == request.id and job.finished_at:
                print(f"{job.status}: {job.summary!r}")
                return _EXITS.get(job.status, Exit.DONE)
    return Exit.DONE
