"""The whole command, with the real wandb client, against the stand-in."""

import math
import signal
import time
from http import HTTPStatus
from pathlib import Path

import pytest

from rollwatch.daemon.cli import main
from tests.daemon.workers.wandb_check.conftest import Command
from tests.daemon.workers.wandb_check.standin import PROJECT, Row, StandIn, StoredRun, validation

HEALTHY = [validation(0, 0.1), {"_step": 5, "actor/entropy": 0.7}, validation(10, 0.4)]
BROKEN = [validation(0, 0.1), validation(10, 0.4, changes={"val/n_rollouts_w_reward": 5, "val/n_rollouts_w_trace": 7})]


def test_the_newest_run_of_a_name_is_judged(server: StandIn, command: Command) -> None:
    older = [StoredRun("-nightly", BROKEN, f"old{number}") for number in range(60)]
    server.runs = [*older, StoredRun("-nightly", HEALTHY, "new"), StoredRun("other", BROKEN, "newer")]
    result = command.run("--", PROJECT, "-nightly")
    assert (result.returncode, result.stderr) == (0, "")
    assert "::notice::61 runs match; the newest, new, was checked.\n" in result.stdout
    assert "::notice title=Training completed::" in result.stdout


def test_an_id_picks_an_older_run_and_each_tolerance_reaches_its_count(server: StandIn, command: Command) -> None:
    server.runs = [StoredRun("nightly", BROKEN, "old"), StoredRun("nightly", HEALTHY, "new")]
    result = command.run(PROJECT, "old", "--reward-tolerance", "3", "--trace-tolerance", "0")
    assert result.returncode == 1
    assert "::warning::val/n_rollouts_w_reward fell from 8 at step 0 to 5 at step 10" in result.stdout
    assert "::error::val/n_rollouts_w_trace fell from 8 at step 0 to 7 at step 10" in result.stdout


def test_an_account_without_a_default_entity_can_name_one(server: StandIn, command: Command) -> None:
    server.default_entity = None
    server.runs = [StoredRun("demo", HEALTHY, entity="lab")]
    assert "--entity" in command.verdict(PROJECT, "demo")["summary"]
    assert command.verdict("--entity", "lab", PROJECT, "demo")["outcome"] == "passed"
    assert command.verdict(f"lab/{PROJECT}", "demo")["outcome"] == "passed"


def test_every_row_of_a_long_history_is_read(server: StandIn, command: Command) -> None:
    rows = [validation(step, step / 2500) for step in range(2500)]
    rows[1000]["val/n_rollouts_w_trace"] = 3
    server.runs = [StoredRun("long", rows)]
    verdict = command.verdict(PROJECT, "long")
    assert (verdict["outcome"], verdict["validations"]) == ("failed", 2500)
    assert (verdict["findings"][0]["check"], verdict["findings"][0]["step"]) == ("rollouts_fell", 1000)


def test_a_renamed_or_missing_key_does_not_empty_the_history(server: StandIn, command: Command) -> None:
    rows = [validation(0, 0.1), validation(10, 0.4)]
    for row in rows:
        row["val/mean_response_length_per_turn"] = row.pop("val/mean_response_length")
        del row["val/n_rollouts_w_reward"]
    server.runs = [StoredRun("demo", rows)]
    verdict = command.verdict(PROJECT, "demo")
    assert verdict["summary"] == "Run 'demo' failed: val/n_rollouts_w_reward was never logged."


def test_nan_and_null_from_the_server_fail(server: StandIn, command: Command) -> None:
    nulls = {**dict.fromkeys(validation(20, None)), "_step": 20}
    server.runs = [StoredRun("demo", [validation(0, 0.1), validation(10, math.nan), nulls])]
    messages = [finding["message"] for finding in command.verdict(PROJECT, "demo")["findings"]]
    assert "val/reward is NaN at step 10, and in 1 later validation." in messages
    assert "val/n_rollouts_w_trace is null or not a number at step 20." in messages


def test_training_steps_of_an_exported_history_are_not_null_validations(server: StandIn, command: Command) -> None:
    # Steps 0 to 20, with a healthy validation at every tenth and null in the validation columns of the rest.
    export = Path(__file__).with_name("exported_history.parquet").read_bytes()
    server.runs = [StoredRun("demo", [{"_step": 20}], parquet=export)]
    assert command.verdict(PROJECT, "demo")["summary"] == "Run 'demo' passed on 3 validations."


def test_a_validation_that_arrives_in_mid_check_is_not_half_read(server: StandIn, command: Command) -> None:
    rows: list[Row] = [*HEALTHY]

    def keep_training(_operation: str) -> None:
        rows.append(validation(rows[-1]["_step"] + 1, 0.5))

    server.runs = [StoredRun("demo", rows, state="running")]
    server.on_request = keep_training
    verdict = command.verdict(PROJECT, "demo")
    assert [finding["check"] for finding in verdict["findings"]] == ["run_state", "reward_improved"]


def test_a_check_started_by_a_trainer_ignores_its_service_and_mode(server: StandIn, command: Command) -> None:
    server.runs = [StoredRun("demo", HEALTHY)]
    command.env |= {"WANDB_SERVICE": f"3-1-unix-{command.folders[1]}/gone", "WANDB_MODE": "offline"}
    assert command.verdict(PROJECT, "demo")["outcome"] == "passed"


@pytest.mark.parametrize(("project", "name"), [("unknown", "demo"), (PROJECT, "unknown")])
def test_an_unknown_project_or_run_cannot_be_checked(
    server: StandIn, command: Command, project: str, name: str
) -> None:
    server.runs = [StoredRun("demo", HEALTHY)]
    verdict = command.verdict(project, name)
    assert verdict["outcome"] == "could_not_check"
    assert "unknown" in verdict["summary"]


@pytest.mark.parametrize(("key", "hint"), [("1" * 40, "refused the API key"), ("", "WANDB_API_KEY")])
def test_a_wrong_or_absent_key_cannot_check(command: Command, key: str, hint: str) -> None:
    command.env["WANDB_API_KEY"] = key
    verdict = command.verdict(PROJECT, "demo")
    assert verdict["outcome"] == "could_not_check"
    assert hint in verdict["summary"]
    assert not key or key not in verdict["summary"]


@pytest.mark.parametrize("operation", ["Runs", "SampledHistoryPage"])
def test_a_refused_request_does_not_blame_the_run(server: StandIn, command: Command, operation: str) -> None:
    server.runs = [StoredRun("demo", HEALTHY)]
    server.refusals[operation] = HTTPStatus.FORBIDDEN
    result = command.run(PROJECT, "demo")
    assert result.returncode == 3
    assert result.stdout.startswith("::error::Could not check: the request to W&B failed")


def test_the_deadline_ends_a_scan_that_the_client_would_keep_retrying(server: StandIn, command: Command) -> None:
    server.runs = [StoredRun("demo", HEALTHY)]
    server.silent_on = "SampledHistoryPage"
    verdict = command.verdict(PROJECT, "demo", "--timeout", "4")
    assert verdict["summary"].startswith("Could not check: the run was not read within 4 s")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_wandb_core_does_not_outlive_a_killed_check(server: StandIn, command: Command, ending: signal.Signals) -> None:
    server.runs = [StoredRun("demo", HEALTHY)]
    server.silent_on = "SampledHistoryPage"
    with command.start(PROJECT, "demo") as process:
        assert server.fell_silent.wait(60)
        assert "wandb-core" in command.processes_left()
        process.send_signal(ending)

    for _ in range(600):  # They are not our children, so there is nothing to wait on.
        if not command.processes_left():
            break
        time.sleep(0.05)
    assert command.processes_left() == []
    assert ending == signal.SIGKILL or command.files_left() == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["--reward-tolerance", "-1"],
        ["--trace-tolerance", "1.5"],
        ["--timeout", "0"],
        ["--timeout", "nan"],
        ["--timeout", "soon"],
        ["--log", "train.log"],
    ],
    ids=" ".join,
)
def test_a_bad_option_is_bad_usage(arguments: list[str], tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit, match="2"):
        main(["wandb-check", "--offline", str(tmp_path), *arguments])
    assert f"argument {arguments[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], [PROJECT], [f"lab/{PROJECT}", "demo", "--entity", "team"]], ids=str)
def test_an_unclear_run_is_bad_usage(server: StandIn, command: Command, arguments: list[str]) -> None:
    result = command.run(*arguments)
    assert (result.returncode, result.stdout, server.operations) == (2, "", [])
    assert result.stderr.startswith("rollwatch: ")
