"""A result as text with GitHub annotations, or as one line of JSON."""

import json
import math
from collections.abc import Iterator

import msgspec

from rollwatch.daemon.workers.wandb_check.checks import CheckResult, Remark
from rollwatch.daemon.workers.wandb_check.history import Figure, History, Validation
from rollwatch.processors.wording import printable

_ROWS_AT_EACH_END = 10
_TITLES = {
    "reward_improved": "Training completed",
    "loss_improved": "Training completed",
    "no_improvement": "Training no improvement",
}


def as_text(result: CheckResult) -> str:
    lines = [
        *(_describe(result.history) if result.history else ()),
        *map(_annotation, result.findings),
        _plain(result.summary),
    ]
    return "\n".join(lines)


def as_json(result: CheckResult) -> str:
    """Return one line that does not grow with the run, since the daemon keeps only so much of a job's output."""
    history = result.history
    validations = history.validations if history else ()
    document = {
        "outcome": result.outcome,
        "summary": result.summary,
        "findings": result.findings,
        "run": history.run if history else None,
        "validations": len(validations),
        "first": _strict_row(validations[0]) if validations else None,
        "last": _strict_row(validations[-1]) if validations else None,
    }
    # Unlike msgspec, the standard encoder accepts the lone surrogates of a file name that is not UTF-8.
    return json.dumps(document, default=msgspec.structs.asdict, allow_nan=False)


def _strict_row(validation: Validation) -> dict[str, float | str | None]:
    values = {
        key: value if value is None or math.isfinite(value) else json.dumps(value)  # "NaN", "Infinity"
        for key, value in validation.values.items()
    }
    return {"step": validation.step, **values}


def _describe(history: History) -> Iterator[str]:
    run = history.run
    details = f" (id {run.id}, {run.state})" if run.id else ""
    yield _plain(f"Run '{run.name}'{details} in {run.source}")
    if history.validations:
        yield from _table(history)


def _table(history: History) -> list[str]:
    if history.score is None:
        headings = [figure.name.lower().replace("_", " ") for figure in Figure]
        rows = [[str(one.step), *(_cell(one.value(figure)) for figure in Figure)] for one in history.validations]
    else:
        headings = ["loss" if history.score.is_loss else "reward"]
        rows = [[str(one.step), _cell(one.mean())] for one in history.validations]
    if len(rows) > 2 * _ROWS_AT_EACH_END + 1:
        rows[_ROWS_AT_EACH_END:-_ROWS_AT_EACH_END] = [["..."] * len(rows[0])]
    rows.insert(0, ["step", *headings])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def _annotation(finding: Remark) -> str:
    title = f" title={_TITLES[finding.check]}" if finding.check in _TITLES else ""
    message = finding.message.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    return f"::{finding.level}{title}::{_plain(message)}"


def _plain(text: str) -> str:
    """Make text inert: no line breaks or terminal codes, and no `##[command]`, which GitHub obeys even in mid-line."""
    visible = printable(text)
    return visible.replace("##[", "## [")
