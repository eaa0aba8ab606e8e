"""`rollwatch rules`: what each rule fires on, what it needs and may ask for, and its settings."""

import argparse
import sys
from pathlib import Path
from typing import Any

import msgspec
from rich.text import Text

from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import Exit
from rollwatch.exporters.terminal.text import show, table
from rollwatch.exporters.views import to_json
from rollwatch.processors.incidents.alerts import Action
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.rules.checks import Check
from rollwatch.processors.rules.liveness import Crash, Stall


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="show the settings that this config gives")
    parser.add_argument("--run", metavar="NAME", help="apply the overrides and checks that match this run")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    rules = [rule for rule in load_config(args.config).rules_for(args.run) if not rule.case]
    if args.json:
        listed = [
            {
                "name": rule.name,
                "fires_when": rule.fires_when,
                "needs": _needs(rule),
                "advice": rule.advice,
                "action": _strongest_action(rule),
                "stop_records": rule.stop_records if _strongest_action(rule) == "stop" else None,
                "settings": rule,
            }
            for rule in rules
        ]
        sys.stdout.buffer.write(to_json({"rules": listed}, indent=True))
        return Exit.DONE
    rows = []
    for rule in rules:
        lines = [f"{key} = {to_json(value).decode().strip()}" for key, value in _settings_shown(rule).items()]
        action = _strongest_action(rule)
        rows.append(
            [
                Text(rule.name, "bold"),
                Text(rule.fires_when),
                Text(" or ".join(_needs(rule)) or "-"),
                Text(f"stop after {rule.stop_records}" if action == "stop" else action),
                Text("\n".join(lines)),
            ]
        )
    listing = table("", ("rule", "fires when", "needs", "action", "settings"), rows, left=range(5))
    listing.show_lines = True
    listing.columns[0].no_wrap = listing.columns[4].no_wrap = True
    notes = (
        "The action is the most that a rule asks for. A stop usually takes that many critical records in a row.",
        'Settings go under [rules.NAME], with `enabled = false` or `severity = "warning"` for any rule.',
    )
    show(listing, Text("\n".join(notes)))
    return Exit.DONE


def _strongest_action(rule: Rule) -> Action:
    if rule.severity not in (None, "critical"):
        return "look"
    return "stop" if rule.stop_records else "restart" if isinstance(rule, Crash | Stall) else "look"


def _needs(rule: Rule) -> tuple[str, ...]:
    return (rule.key,) if isinstance(rule, Check) else rule.needs


def _settings_shown(rule: Rule) -> dict[str, Any]:
    settings = {field.name: (getattr(rule, field.name), field.default) for field in msgspec.structs.fields(rule)}
    if isinstance(rule, Check):
        return {key: value for key, (value, usual) in settings.items() if value != usual and key not in ("name", "key")}
    return {key: value for key, (value, _) in settings.items() if value is not None and value is not True}
