"""`rollwatch bundle`: build a dataset bundle from a spec, or verify one."""

import argparse
import json
import os
import sys
from pathlib import Path

import msgspec

from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.workers.bundle.spec import DURASEED_SPEC, Spec, TokenizerRule, load_spec
from rollwatch.processors.wording import counted

# Enough to use a small machine fully, and a small share of a training node.
_MOST_DEFAULT_WORKERS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--duraseed", type=Path, metavar="DIR", help="bundle a DuraSeed checkout, by the shipped spec")
    mode.add_argument("--spec", type=Path, metavar="FILE", help="bundle what this TOML spec describes")
    mode.add_argument("--verify", action="store_true", help="check the bundle in --out against its manifest")
    mode.add_argument("--print-spec", action="store_true", help="print the shipped spec, as a start for your own")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the bundle's folder")
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="a hub model or a folder, in place of every one in the spec"
    )
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        default=min(_usable_cores(), _MOST_DEFAULT_WORKERS),
        help=f"processes to use (default: one for each core, at most {_MOST_DEFAULT_WORKERS})",
    )
    parser.add_argument("--force", action="store_true", help="rebuild files that look unchanged too")
    parser.add_argument("--strict", action="store_true", help="on any warning, exit 1 and leave the bundle as it was")
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")


def main(args: argparse.Namespace) -> int:
    if args.print_spec:
        print(DURASEED_SPEC.read_text(encoding="utf-8"), end="")
        return Exit.DONE
    try:
        result = _run(args)
    except UserError as error:
        if args.json:
            print(json.dumps({"ok": False, "summary": " ".join(str(error).split())}))
        raise
    print(json.dumps(result) if args.json else result["summary"])
    return Exit.DONE if result["ok"] else Exit.CHECK_FAILED


def _run(args: argparse.Namespace) -> dict[str, object]:
    if args.out is None:
        raise UserError("name the bundle's folder with --out DIR")
    if args.workers < 1:
        raise UserError("--workers must be at least 1")
    try:
        return _verify(args) if args.verify else _build(args)
    except OSError as error:
        raise UserError(f"{error.filename or args.out}: {error.strerror or error}") from error


def _build(args: argparse.Namespace) -> dict[str, object]:
    from rich.filesize import decimal

    from rollwatch.daemon.workers.bundle.build import Options, build

    report = build(_chosen_spec(args), args.out, Options(args.workers, args.force, args.strict))
    for warning in report.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    totals = report.totals
    summary = (
        f"Bundled {counted(totals.files, 'file')} and {counted(totals.rows, 'row')}, "
        f"{decimal(totals.source_bytes)} -> {decimal(totals.bundle_bytes)} "
        f"({report.built:,} built, {report.unchanged:,} unchanged, {report.removed:,} removed; "
        f"{counted(report.withheld_rows, 'row')} withheld; {counted(len(report.warnings), 'warning')})."
    )
    details = msgspec.to_builtins(report)
    return {"ok": True, "summary": summary, **details.pop("totals"), **details}


def _verify(args: argparse.Namespace) -> dict[str, object]:
    from rollwatch.daemon.workers.bundle.verify import verify

    verdict = verify(args.out, args.workers)
    problems = verdict.problems
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    if problems:
        summary = f"The bundle does not match its manifest: {counted(len(problems), 'problem')}, first {problems[0]}."
    else:
        summary = f"The bundle matches its manifest: {counted(verdict.totals.files, 'file')} checked."
    return {"ok": not problems, "summary": summary, **msgspec.structs.asdict(verdict.totals), "problems": problems}


def _chosen_spec(args: argparse.Namespace) -> Spec:
    spec = load_spec(args.spec or DURASEED_SPEC)
    if args.duraseed:
        spec = msgspec.structs.replace(spec, root=str(args.duraseed))
    if args.tokenizer:
        spec = msgspec.structs.replace(spec, tokenizer=(TokenizerRule(args.tokenizer),))
    return spec


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
