"""`rollwatch mute`: holds back the notifications of some runs, and the jobs that their alerts would start."""

import argparse
import re
import time

from rollwatch.daemon.cli.client import Owner, add_daemon_arguments
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.service.changes import LONGEST_MUTE_DAYS, Muted, MuteRequest
from rollwatch.daemon.text import clean_text
from rollwatch.processors.wording import counted

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d{1,9}(?:\.\d+)?)([smhd])")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN_GLOB", help="a run's name, or a quoted glob; later runs match too")
    parser.add_argument("--for", dest="length", required=True, metavar="TIME", help="such as 90m, 2h or 1d; 0 lifts it")
    parser.add_argument("--rule", help="only incidents that this rule leads")
    add_daemon_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if not 0 < len(args.runs) <= 1000:
        raise UserError("give a run's name or a glob, of at most 1,000 characters")
    request = MuteRequest(clean_text(args.runs), seconds_in(args.length, "--for"), args.rule and clean_text(args.rule))
    done = Owner(args).ask("mute", Muted, request)
    until = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(done.until))
    muted = f"Muted until {until}; it matches {counted(len(done.runs), 'run')} now."
    print(muted if request.seconds else _lifting(done))
    return Exit.DONE


def _lifting(done: Muted) -> str:
    if done.still_muted:
        runs = counted(len(done.still_muted), "run")
        return f"Every rule is still muted for {runs}; leave out --rule to lift that."
    return "Lifted." if done.lifted else "No such mute is in force; `rollwatch status` lists those that are."


def seconds_in(text: str, option: str) -> float:
    seconds: float = sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in _PART.findall(text))
    if text != "0" and (not text or _PART.sub("", text) or seconds > LONGEST_MUTE_DAYS * 86400):
        raise UserError(
            f"{option} takes a time with its unit, such as 90m, 2h or 1h30m, of up to {LONGEST_MUTE_DAYS} days"
        )
    return seconds
