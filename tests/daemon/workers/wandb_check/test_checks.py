import math
from collections.abc import Sequence

import pytest

from rollwatch.daemon.workers.wandb_check.checks import CheckResult, Limits, judge
from rollwatch.daemon.workers.wandb_check.history import History, RunInfo, join_on_step
from tests.daemon.workers.wandb_check.standin import Row, validation

WITH_REWARD = "val/n_rollouts_w_reward"
WITH_TRACE = "val/n_rollouts_w_trace"
LENGTH = "val/mean_response_length"
REQUIRED_KEYS = ["val/reward", WITH_REWARD, WITH_TRACE, LENGTH]


def improving(key: str, values: Sequence[object], rollouts: int = 8) -> list[Row]:
    """Validations every 10 steps, healthy but for the given values of one key."""
    return [validation(10 * index, index / 10, rollouts, {key: value}) for index, value in enumerate(values)]


def without(key: str, rows: Sequence[Row]) -> list[Row]:
    return [{name: value for name, value in row.items() if name != key} for row in rows]


def verdict_on(rows: Sequence[Row], state: str = "finished", **limits: int) -> CheckResult:
    return judge(History(RunInfo("demo", "team/agents", "run0", state), join_on_step(rows)), Limits(**limits))


def found(verdict: CheckResult, level: str) -> dict[str, str]:
    return {finding.check: finding.message for finding in verdict.findings if finding.level == level}


HEALTHY = improving(WITH_REWARD, [8, 8, 8])


def test_a_healthy_run_passes_with_a_notice_of_its_improvement() -> None:
    verdict = verdict_on(HEALTHY)
    assert (verdict.outcome, verdict.summary) == ("passed", "Run 'demo' passed on 3 validations.")
    assert [finding.message for finding in verdict.findings] == [
        "val/reward improved from 0.0000 at step 0 to 0.2000 at step 20."
    ]


@pytest.mark.parametrize("last", [0.5, 0.4])
def test_a_reward_that_ends_no_higher_only_warns(last: float) -> None:
    verdict = verdict_on(improving("val/reward", [0.5, 0.9, last]))
    assert (verdict.outcome, list(found(verdict, "warning"))) == ("passed", ["no_improvement"])


def test_one_validation_is_not_called_a_lack_of_improvement() -> None:
    verdict = verdict_on(HEALTHY[:1])
    assert (verdict.outcome, list(found(verdict, "warning"))) == ("passed", ["one_validation"])


@pytest.mark.parametrize(("key", "limit"), [(WITH_REWARD, "reward_tolerance"), (WITH_TRACE, "trace_tolerance")])
@pytest.mark.parametrize("counts", [[8, 8, 5], [8, 5, 8], [8, 7, 6, 5], [5, 8, 5]], ids=str)
def test_a_fall_warns_within_its_own_tolerance_and_fails_beyond(key: str, limit: str, counts: list[int]) -> None:
    rows = improving(key, counts)
    within = verdict_on(rows, "finished", **{limit: 3})
    beyond = verdict_on(rows, "finished", **{"reward_tolerance": 9, "trace_tolerance": 9, limit: 2})
    assert (within.outcome, beyond.outcome) == ("passed", "failed")
    assert found(within, "warning")["rollouts_fell"].startswith(f"{key} fell from 8 at step")
    assert "beyond the tolerance of 2" in found(beyond, "error")["rollouts_fell"]


@pytest.mark.parametrize("key", [WITH_REWARD, WITH_TRACE])
@pytest.mark.parametrize("counts", [[0, 0], [8, 0, 8], [8, 0], [0, 8]], ids=str)
def test_no_tolerance_excuses_a_count_of_zero(key: str, counts: list[int]) -> None:
    verdict = verdict_on(improving(key, counts), reward_tolerance=100, trace_tolerance=100)
    assert found(verdict, "error")["no_rollouts"].startswith(f"{key} is 0 at step {10 * counts.index(0)}")


def test_a_rise_only_warns() -> None:
    verdict = verdict_on([validation(0, 0.1, 8), validation(10, 0.2, 10)])
    assert verdict.outcome == "passed"
    assert "rose from 8 at step 0 to 10 at step 10" in found(verdict, "warning")["rollouts_rose"]


@pytest.mark.parametrize("key", [WITH_REWARD, WITH_TRACE])
def test_a_steady_shortfall_is_reported_and_fails_on_request(key: str) -> None:
    rows = improving(key, [1, 1], rollouts=100)
    assert "at worst 1 of 100" in found(verdict_on(rows), "warning")["shortfall"]
    outcomes = [verdict_on(rows).outcome, *(verdict_on(rows, max_shortfall=limit).outcome for limit in (99, 98))]
    assert outcomes == ["passed", "passed", "failed"]


def test_the_total_is_needed_only_to_limit_the_shortfall() -> None:
    rows = without("val/n_rollouts", HEALTHY)
    assert verdict_on(rows).outcome == "passed"
    assert found(verdict_on(rows), "notice")["missing_key"].startswith("val/n_rollouts was never logged")
    assert verdict_on(rows, max_shortfall=0).outcome == "failed"


@pytest.mark.parametrize("key", [LENGTH, "val/mean_response_length_per_turn"])
def test_responses_must_end_at_one_token_or_more_under_either_key(key: str) -> None:
    def lengths(*values: float) -> CheckResult:
        return verdict_on([{**row, key: value} for row, value in zip(without(LENGTH, HEALTHY), values, strict=True)])

    assert lengths(40, 40, 1).summary == "Run 'demo' passed on 3 validations."
    assert found(lengths(40, 40, 0.5), "error") == {"short_responses": f"{key} is 0.5 at step 20, below 1."}
    assert list(found(lengths(40, 0, 40), "warning")) == ["short_responses"]


@pytest.mark.parametrize("key", REQUIRED_KEYS)
@pytest.mark.parametrize(
    "value", [None, math.nan, math.inf, "NaN", "Infinity", "-Infinity", "oops", {"a": 1}], ids=repr
)
def test_a_value_that_is_no_finite_number_fails_wherever_it_stands(key: str, value: object) -> None:
    for position in range(3):
        verdict = verdict_on(improving(key, [value if index == position else 8 for index in range(3)]))
        assert [(finding.check, finding.step) for finding in verdict.findings] == [("non_finite", 10 * position)]
        assert verdict.outcome == "failed"
        assert key in verdict.summary


@pytest.mark.parametrize("key", REQUIRED_KEYS)
def test_a_missing_key_is_named(key: str) -> None:
    assert found(verdict_on(without(key, HEALTHY)), "error")["missing_key"].startswith(key)
    last_lacks_it = verdict_on([*HEALTHY[:2], *without(key, HEALTHY[2:])])
    assert found(last_lacks_it, "error") == {"non_finite": f"{key} is null or not a number at step 20."}


def test_one_fault_does_not_hide_the_next() -> None:
    verdict = verdict_on(without(WITH_REWARD, improving(WITH_TRACE, [8, 2])))
    assert list(found(verdict, "error")) == ["missing_key", "rollouts_fell"]
    assert verdict.summary.endswith("(and 1 more error).")


@pytest.mark.parametrize("state", ["crashed", "failed", "killed"])
def test_a_run_that_broke_off_fails(state: str) -> None:
    assert state in found(verdict_on(HEALTHY, state), "error")["run_state"]


def test_a_live_run_is_judged_so_far_with_a_warning() -> None:
    verdict = verdict_on(HEALTHY, "running")
    assert (verdict.outcome, list(found(verdict, "warning"))) == ("passed", ["run_state"])


def test_a_run_without_validations_fails_only_once_it_has_ended() -> None:
    training = [{"_step": 1, "actor/entropy": 0.7}]
    assert verdict_on(training, "running").outcome == "could_not_check"
    assert "val/reward" in found(verdict_on(training), "error")["no_validation"]
