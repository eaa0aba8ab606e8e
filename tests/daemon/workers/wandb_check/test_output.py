import json
import math

import pytest

from rollwatch.daemon.workers.wandb_check.checks import CheckResult, Limits, judge
from rollwatch.daemon.workers.wandb_check.history import History, RunInfo, join_on_step
from rollwatch.daemon.workers.wandb_check.output import as_json, as_text
from tests.daemon.workers.wandb_check.standin import validation

AWKWARD = "50%0A\n::error::forged\r ##[error]old\x1b[2J\u2028caf\udce9"


def verdict_on(rewards: list[float], name: str = "demo") -> CheckResult:
    rows = [validation(10 * index, reward) for index, reward in enumerate(rewards)]
    return judge(History(RunInfo(name, "team/agents", "run0", "finished"), join_on_step(rows)), Limits())


def test_text_shows_the_run_its_validations_and_the_annotations() -> None:
    assert as_text(verdict_on([0.25, 0.125])).splitlines() == [
        "Run 'demo' (id run0, finished) in team/agents",
        "step  reward  rollouts  with reward  with trace  response length",
        "   0    0.25         8            8           8             42.5",
        "  10   0.125         8            8           8             42.5",
        "::warning title=Training no improvement::No improvement: "
        "val/reward went from 0.2500 at step 0 to 0.1250 at step 10.",
        "Run 'demo' passed on 2 validations, with 1 warning.",
    ]


@pytest.mark.parametrize("verdict", [verdict_on([0.1, 0.2], AWKWARD), CheckResult.could_not_check(AWKWARD)])
def test_text_from_a_run_cannot_become_a_workflow_command(verdict: CheckResult) -> None:
    text = as_text(verdict)
    lines = text.encode().decode().splitlines()
    assert sum(line.lstrip().startswith("::") for line in lines) == len(verdict.findings)
    assert all(line.isprintable() for line in lines)
    assert "##[" not in text


def test_an_annotation_keeps_percent_signs_and_line_breaks_as_text() -> None:
    annotation = as_text(CheckResult.could_not_check("50%0A\r\nmore")).splitlines()[0]
    assert annotation == "::error::Could not check: 50%250A%0D%0Amore."


def test_json_is_one_strict_line_that_keeps_names_and_non_finite_values() -> None:
    (line,) = as_json(verdict_on([-math.inf, math.nan], AWKWARD)).encode().decode().splitlines()
    document = json.loads(line, parse_constant=pytest.fail)
    assert (document["outcome"], document["run"]["name"]) == ("failed", AWKWARD)
    assert (document["first"]["val/reward"], document["last"]["val/reward"]) == ("-Infinity", "NaN")


def test_output_does_not_grow_with_the_run() -> None:
    verdict = verdict_on([math.nan] * 5000)
    assert len(as_json(verdict)) < 1000
    assert len(as_text(verdict).splitlines()) < 30
