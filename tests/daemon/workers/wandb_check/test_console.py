"""`--log`: which validations of a console log count, and the whole command on real files."""

import gzip
from pathlib import Path

import pytest

from rollwatch.daemon.workers.wandb_check.readers import history_of_log
from tests.daemon.workers.wandb_check.conftest import Command
from tests.daemon.workers.wandb_check.standin import StandIn, validation


def attempt(number: int, first: int, last: int) -> list[tuple[int | None, dict[str, float]]]:
    """Steps first to last, validated at every tenth. The reward tells the attempts apart."""
    return [(step, {"val/reward": number} if step % 10 == 0 else {"loss": 1}) for step in range(first, last + 1)]


def kept(*attempts: list[tuple[int | None, dict[str, float]]]) -> dict[int, float | None]:
    history = history_of_log(Path("train.log"), None, [row for rows in attempts for row in rows])
    return {validation.step: validation.values["val/reward"] for validation in history.validations}


def test_a_resumed_run_keeps_what_led_to_its_checkpoint() -> None:
    assert kept(attempt(1, 0, 35), attempt(2, 11, 20)) == {0: 1, 10: 1, 20: 2}


def test_a_validation_repeated_on_resuming_replaces_the_first() -> None:
    assert kept(attempt(1, 0, 10), attempt(2, 10, 20)) == {0: 1, 10: 2, 20: 2}


@pytest.mark.parametrize(("first_step", "expected"), [(0, {0: 2, 10: 2}), (1, {10: 2})])
def test_a_fresh_start_discards_the_earlier_attempt(first_step: int, expected: dict[int, int]) -> None:
    assert kept(attempt(1, 0, 35), attempt(2, first_step, 10)) == expected


def test_a_training_line_of_the_same_step_and_a_stepless_echo_change_nothing() -> None:
    assert kept(attempt(1, 0, 10), [(10, {"loss": 1}), (None, {"val/reward": 9})]) == {0: 1, 10: 1}


def test_abandoned_validations_are_counted() -> None:
    history = history_of_log(Path("train.log"), None, attempt(1, 0, 35) + attempt(2, 11, 20))
    assert history.caveats == ("The run was restarted; validations of abandoned steps were left out: 2.",)


def console_line(step: int, reward: str, with_reward: int = 8) -> str:
    row = validation(step, f"np.float64({reward})", changes={"val/n_rollouts_w_reward": with_reward})
    fields = [f"step:{row.pop('_step')}", *(f"{key}:{value}" for key, value in row.items())]
    return f"\x1b[36m(TaskRunner pid=4242)\x1b[0m {' - '.join(fields)}\n"


def test_a_log_is_judged_on_its_last_attempt_without_a_request(
    tmp_path: Path, server: StandIn, command: Command
) -> None:
    lines = [console_line(0, "0.1"), console_line(10, "0.0", 0), console_line(0, "0.1"), console_line(10, "0.4")]
    (log := tmp_path / "train.log.gz").write_bytes(gzip.compress("".join(lines).encode()))
    verdict = command.verdict("--log", log, "agents", "nightly")
    assert verdict["summary"] == "Run 'nightly' passed on 2 validations, with 1 warning."
    assert server.operations == []


def test_faults_in_a_log_fail(tmp_path: Path, command: Command) -> None:
    (log := tmp_path / "train.log").write_text(console_line(0, "0.1") + console_line(10, "nan", 5))
    findings = command.verdict("--log", log)["findings"]
    assert [finding["check"] for finding in findings if finding["level"] == "error"] == ["non_finite", "rollouts_fell"]


def test_a_log_without_metrics_cannot_be_checked(tmp_path: Path, command: Command) -> None:
    (log := tmp_path / "train.log").write_text("Loading the model\n")
    verdict = command.verdict("--log", log)
    assert verdict["outcome"] == "could_not_check"
    assert "console logger" in verdict["summary"]


def test_an_unreadable_log_is_bad_input(tmp_path: Path, command: Command) -> None:
    result = command.run("--log", tmp_path / "absent.log")
    assert result.returncode == 2
    assert "absent.log" in result.stderr
