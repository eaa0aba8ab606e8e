"""`rollwatch setup`: prints or installs the files for a service, for monitoring, and for a coding agent."""

import argparse
import os
import pwd
import re
import sys
from collections.abc import Callable
from pathlib import Path

from rollwatch.daemon.cli.setup.installing import install
from rollwatch.daemon.cli.setup.monitoring import alertmanager_plan, grafana_plan, prometheus_plan, rules_plan
from rollwatch.daemon.cli.setup.plan import Plan
from rollwatch.daemon.cli.setup.service import CONFIG_OPTIONS, config_plan, unit_plan
from rollwatch.daemon.cli.setup.skill import skill_plan
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.sources.discovery import absolute
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.sources.stream_id import STDIN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "what",
        choices=_PLANS,
        metavar="WHAT",
        help="unit (installed with a config), config, prometheus (installed with the rules), rules, alertmanager, "
        "grafana (the dashboard, installed with its provisioning) or skill (which teaches a coding agent our commands)",
    )
    add("--install", action="store_true", help="write the files, and say what to run next")
    add("--force", action="store_true", help="replace a file that differs, and keep a copy of it")
    add("--user", action="store_true", help="without root: a user unit, and files in your home folder")
    add("--dir", type=_path, metavar="DIR", help="install into this folder")

    add = parser.add_argument_group("unit and config").add_argument
    add("--source", action="append", type=_source, help="a file, folder, quoted glob or journald:UNIT; repeatable")
    add("--listen", type=_address, metavar="HOST:PORT", help="the daemon's address")
    add("--state-dir", type=_path, metavar="DIR", help="a folder on a local disk")
    add("--token-file", type=_path, metavar="FILE", help="holds the daemon's token; also for prometheus")

    add = parser.add_argument_group("system unit").add_argument
    add("--run-as", type=_account, metavar="USER", help="default: you, also under sudo; for root, a dynamic user")
    add("--writable", action="append", type=_path, metavar="DIR", help="a folder that jobs write to; repeatable")

    add = parser.add_argument_group("prometheus and alertmanager").add_argument
    add("--target", action="append", type=_address, metavar="HOST:PORT", help="a daemon to scrape; repeatable")
    add("--alertmanager", action="append", type=_address, metavar="HOST:PORT", help="where Prometheus sends alerts")
    add("--webhook", metavar="URL", help="where Alertmanager sends alerts: Slack, Discord or your own receiver")


def main(args: argparse.Namespace) -> int:
    make_plan, options = _PLANS[args.what]
    for option in sorted({option for _, known in _PLANS.values() for option in known} - set(options)):
        if getattr(args, option):
            owners = " and ".join(what for what, (_, known) in _PLANS.items() if option in known)
            raise UserError(f"--{option.replace('_', '-')} is for {owners}, not for {args.what}")
    plan = make_plan(args)
    if args.install:
        for outcome in install(plan.files, force=args.force):
            print(outcome)
        print(f"Next: {plan.next_step}")
    else:
        sys.stdout.write(plan.files[0].text)
    for warning in plan.warnings:
        print(f"rollwatch: warning: {warning}", file=sys.stderr)
    return Exit.DONE


def _printable(text: str) -> str:
    if not text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!a} is empty, or holds a character that these files cannot")
    return text


def _path(text: str) -> Path:
    return Path(_printable(os.path.normpath(Path(os.path.expanduser(_printable(text))).absolute())))  # noqa: PTH111


def _source(text: str) -> str:
    if text == STDIN:
        raise argparse.ArgumentTypeError("a service has no standard input; give a file, a folder or journald:UNIT")
    return _printable(text if stream_name(_printable(text)) else absolute(text))


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) < 2**16:
        raise argparse.ArgumentTypeError(f"write {text!a} as HOST:PORT, such as 127.0.0.1:9466")
    return text


def _account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise argparse.ArgumentTypeError(f"this machine has no user named {name!a}") from None


_PLANS: dict[str, tuple[Callable[[argparse.Namespace], Plan], tuple[str, ...]]] = {
    "unit": (unit_plan, (*CONFIG_OPTIONS, "run_as", "writable")),
    "config": (config_plan, CONFIG_OPTIONS),
    "prometheus": (prometheus_plan, ("target", "token_file", "alertmanager")),
    "rules": (rules_plan, ()),
    "alertmanager": (alertmanager_plan, ("webhook",)),
    "grafana": (grafana_plan, ()),
    "skill": (skill_plan, ()),
}
