"""`rollwatch rules`: what each rule fires on, what it needs, and its settings."""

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
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.rules.checks import Check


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
                "settings": rule,
            }
            for rule in rules
        ]
        sys.stdout.buffer.write(to_json({"rules": listed}, indent=True))
        return Exit.DONE
    rows = []
    for rule in rules:
        lines = [f"{key} = {to_json(value).decode().strip()}" for key, value in _settings_shown(rule).items()]
        rows.append(
            [
                Text(rule.name, "bold"),
                Text(rule.fires_when),
                Text(" or ".join(_needs(rule)) or "-"),
                Text("\n".join(lines)),
            ]
        )
    listing = table("", ("rule", "fires when", "needs", "settings"), rows, left=range(4))
    listing.show_lines = True
    listing.columns[0].no_wrap = listing.columns[3].no_wrap = True
    show(listing, Text('Set these under [rules.NAME], with `enabled = false` or `severity = "warning"` for any rule.'))
    return Exit.DONE


def _needs(rule: Rule) -> tuple[str, ...]:
    return (rule.key,) if isinstance(rule, Check) else rule.needs


def _settings_shown(rule: Rule) -> dict[str, Any]:
    settings = {field.name: (getattr(rule, field.name), field.default) for field in msgspec.structs.fields(rule)}
    if isinstance(rule, Check):
        return {key: value for key, (value, usual) in settings.items() if value != usual and key not in ("name", "key")}
    return {key: value for key, (value, _) in settings.items() if value is not None and value is not True}
