"""`rollwatch wandb-check`: judge a run's validation rollouts, from W&B, an offline run folder or a console log."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.replay import Replayer, logged_rows
from rollwatch.daemon.workers.wandb_check.checks import CheckResult, Limits, Outcome, judge
from rollwatch.daemon.workers.wandb_check.history import CouldNotCheckError, History
from rollwatch.daemon.workers.wandb_check.output import as_json, as_text
from rollwatch.daemon.workers.wandb_check.readers import deadline, history_of_log, read_offline, read_online
from rollwatch.daemon.workers.wandb_client import ClientError
from rollwatch.processors.events import Fields
from rollwatch.processors.history.entries import each_step

_STATUSES: dict[Outcome, Exit] = {
    "passed": Exit.DONE,
    "failed": Exit.CHECK_FAILED,
    "could_not_check": Exit.COULD_NOT_CHECK,
}
_LONGEST_TIMEOUT_SECONDS = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 passed, 1 failed, 2 bad usage or input, 3 could not check."
    parser.add_argument("project", metavar="PROJECT", nargs="?", help="the W&B project, or ENTITY/PROJECT")
    parser.add_argument("run_name", metavar="RUN_NAME", nargs="?", help="a display name (its newest run) or a run id")
    for kind in ("reward", "trace"):
        parser.add_argument(
            f"--{kind}-tolerance",
            metavar="N",
            type=_rollouts,
            default=0,
            help=f"how far val/n_rollouts_w_{kind} may fall (default: %(default)s)",
        )
    parser.add_argument(
        "--max-shortfall",
        metavar="N",
        type=_rollouts,
        help="fail if more than N of val/n_rollouts lack a reward, or a trace (default: only warn)",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=300,
        help="give up after this long (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON instead of text and annotations")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--entity", help="the W&B team or user (default: WANDB_ENTITY, else the account's own)")
    source.add_argument("--log", metavar="FILE", type=Path, help="read a console log, with no network")
    source.add_argument("--offline", metavar="DIR", type=Path, help="read a W&B run folder, with no network")


def main(args: argparse.Namespace) -> int:
    try:
        with deadline(args.timeout):
            history = _read(args)
    except UserError:
        raise
    except (CouldNotCheckError, ClientError) as error:
        result = CheckResult.could_not_check(str(error))
    except Exception as error:  # A traceback would exit with 1, which blames the run.
        result = CheckResult.could_not_check(f"{type(error).__name__}: {error}")
    else:
        result = judge(history, Limits(args.reward_tolerance, args.trace_tolerance, args.max_shortfall))
    print(as_json(result) if args.json else as_text(result))
    return _STATUSES[result.outcome]


def _read(args: argparse.Namespace) -> History:
    if args.log:
        return history_of_log(args.log, args.run_name, logged_rows(args.log), _assembled(args.log))

    entity, _, project = (args.project or "").rpartition("/")
    if args.offline:
        return read_offline(args.offline, project or None, args.run_name)
    if not (project and args.run_name):
        raise UserError("wandb-check needs PROJECT and RUN_NAME, or --log FILE, or --offline DIR")
    if entity and args.entity and entity != args.entity:
        raise UserError(f"{args.project} and --entity {args.entity} name different entities; give only one")
    return read_online(entity or args.entity, project, args.run_name)


def _assembled(log: Path) -> Iterator[tuple[int, Fields]]:
    if log.is_file():  # a pipe cannot be read again
        replayed = Replayer(Config()).replay_one(log, log.name)
        yield from ((step.step, step.fields) for step in each_step(replayed.history))


def _rollouts(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of rollouts, 0 or more")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) <= _LONGEST_TIMEOUT_SECONDS:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds above 0 and up to {_LONGEST_TIMEOUT_SECONDS}"
    )
