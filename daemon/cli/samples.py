"""`rollwatch samples`: the prompts and answers that were kept, or the prompts that teach the model nothing."""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import get_args

from msgspec.structs import asdict, replace

from rollwatch.daemon.cli.reading import Bugs, add_log_arguments, replay_logs
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.replay import Replayed
from rollwatch.exporters.views import to_json
from rollwatch.processors.answers.browse import LAST_STEP, Matches, Order, Query, find_groups
from rollwatch.processors.answers.prompts import MOST_PROMPTS, Outcome
from rollwatch.processors.snapshot import RunSnapshot
from rollwatch.processors.wording import counted

_STEPS = re.compile(r"(\d{0,12})(-?)(\d{0,12})")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    add = parser.add_argument
    add("--steps", type=_steps, metavar="FROM-TO", help="only these steps, as in 12, 10-20 or 40-")
    add("--search", default="", metavar="TEXT", help="only groups whose prompt or some answer holds these words")
    add("--change", type=int, metavar="N", help="the samples of the Nth change in `report`, from its onset")
    add("--validation", action="store_true", help="validation samples, and not those of training")
    add("--order", choices=get_args(Order), help="which groups come first (default: the last, unless you choose steps)")
    add("--groups", type=_count, default=10, metavar="N", help="how many groups to show (default: %(default)s)")
    add(
        "--prompts",
        choices=get_args(Outcome),
        help="instead, list the prompts that are never or always rewarded, as JSON lines",
    )
    add("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    bugs = Bugs()
    runs = [run for run in replay_logs(args, bugs, keeps_history=not args.prompts) if _has_samples(run)]
    if not runs:
        raise UserError("these logs hold no samples; with TRL set log_completions, and with verl rollout_data_dir")
    if args.prompts:
        sys.stdout.buffer.writelines(line for run in runs for line in _prompt_lines(run, args.prompts))
    else:
        snapshots = [run.snapshot(detail=False) for run in runs]
        found = [(one, find_groups(run.history, _query(args, one))) for run, one in zip(runs, snapshots, strict=True)]
        (_print_json if args.json else _print)(found)
    return Exit.COULD_NOT_CHECK if bugs.places else Exit.DONE


def _has_samples(run: Replayed) -> bool:
    return run.pipeline.state.run.answers is not None or "samples" in run.pipeline.state.run.history.rows


def _steps(text: str) -> range:
    if not (found := _STEPS.fullmatch(text)) or not (found[1] or found[3]):
        raise argparse.ArgumentTypeError("give a step or a span, as in 12, 10-20 or 40-")
    return range(int(found[1] or 0), int((found[3] if found[2] else found[1]) or LAST_STEP) + 1)


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= LAST_STEP:
        raise argparse.ArgumentTypeError("give a whole number over 0")
    return int(text)


def _query(args: argparse.Namespace, run: RunSnapshot) -> Query:
    answers = run.answers
    order: Order = args.order or ("first" if args.steps or args.change else "last")
    is_validation = args.validation or (answers is not None and answers.samples == answers.validation_samples)
    query = Query(args.steps, args.search, is_validation, order, most=args.groups)
    if args.change is None:
        return query
    changes = answers.changes if answers else []
    if not 1 <= args.change <= len(changes):
        raise UserError(f"{run.name!a} has {counted(len(changes), 'change')}, so there is no change {args.change}")
    change = changes[args.change - 1]
    since = None if change.from_step is None else range(change.from_step, LAST_STEP)
    search = change.search if (change.after or 0) > (change.before or 0) else None  # else it is what they lack
    return replace(
        query, steps=args.steps or since, search=args.search or search or "", is_validation=change.is_validation
    )


def _prompt_lines(run: Replayed, outcome: Outcome) -> Iterator[bytes]:
    state = run.pipeline.state
    if (answers := state.run.answers) is None:
        return
    if answers.prompts.left_out:
        print(f"rollwatch: only the first {MOST_PROMPTS:,} prompts of {state.name!a} were followed", file=sys.stderr)
    for prompt in answers.prompts.listed(outcome):
        yield to_json({"run": state.name, **asdict(prompt)})


def _print_json(found: list[tuple[RunSnapshot, Matches]]) -> None:
    def document(run: RunSnapshot, its: Matches) -> dict[str, object]:
        counts = {"samples": run.answers.samples, "kept": run.answers.kept} if run.answers else {}
        return {"name": run.name, **counts, **asdict(its)}

    sys.stdout.buffer.write(to_json({"runs": [document(*one) for one in found]}, indent=True))


def _print(found: list[tuple[RunSnapshot, Matches]]) -> None:
    from rich.console import Group

    from rollwatch.exporters.terminal.answers import group_sections, share_kept
    from rollwatch.exporters.terminal.text import safe, show

    for run, its in found:
        share = f" ({share_kept(run.answers)})" if run.answers else ""
        title = f"{run.name}: {len(its.groups):,} of {counted(its.matching_groups, 'matching group')}{share}"
        show(Group(safe(title, "bold"), *(part for group in its.groups for part in group_sections(group))))
