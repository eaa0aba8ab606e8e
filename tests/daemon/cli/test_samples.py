import json

import pytest

from tests.support.answers import constant, dump, lenient
from tests.support.logs import trl
from tests.support.processes import rollwatch


@pytest.fixture
def log(tmp_path):
    def pay(text, solution):
        return 0.0 if solution == 8 else lenient(text, solution)

    (path := tmp_path / "rollouts.jsonl").write_text(dump(constant, pay=pay, prompts=12, data_source="sums"))
    return path


def groups(log, *options):
    return json.loads(rollwatch("samples", log, "--json", *options).stdout)["runs"][0]["groups"]


def test_samples_are_shown_whole_and_in_their_groups(log):
    found = groups(log, "--steps", "3-4", "--groups", "99")
    assert {group["step"] for group in found} == {3, 4} and {len(group["answers"]) for group in found} == {4}
    assert found[0]["prompt"].startswith("system\n") and found[0]["source"] == "sums"
    shown = rollwatch("samples", log, "--steps", "3", "--groups", "1").stdout
    assert "1,280 of 1,280 samples kept" in shown and "step 3, sums" in shown and shown.count("reward ") == 4


def test_a_search_and_a_change_lead_to_the_onset(log):
    assert groups(log, "--search", "answer: 0", "--order", "first")[0]["step"] == 20
    assert groups(log, "--change", "1")[0]["step"] == 20
    assert "no change 9" in rollwatch("samples", log, "--change", "9").stderr


def test_prompts_are_listed_as_json_lines(log):
    (line,) = rollwatch("samples", log, "--prompts", "never").stdout.splitlines()
    assert json.loads(line)["prompt"] == "What is 1 plus 7?"


def test_a_loss_fails_the_gate_and_the_report_shows_it(log):
    done = rollwatch("report", log, "--fail-on", "warning")
    assert done.returncode == 1 and "What changed in the answers" in done.stdout and "never rewarded" in done.stdout


def test_a_log_without_samples_says_how_to_get_them(tmp_path):
    (log := tmp_path / "train.log").write_text(trl(1, 5))
    assert "log_completions" in rollwatch("samples", log).stderr


def test_a_dump_with_unweighted_components_joins_its_trainer_whose_reward_stands(tmp_path):
    rows, console = [], ""
    for step in range(1, 21):
        judge, gold = step / 32, 1 - step / 64
        rows += [
            {"step": step, "prompt": "a", "completion": "so it is", "judge": judge, "gold": gold, "advantage": 0}
        ] * 4
        rewards = {"rewards/judge/mean": judge, "rewards/gold/mean": gold, "reward": judge}
        console += str({"loss": 0.1, **rewards, "epoch": step / 20}) + "\n"
    (tmp_path / "train.log").write_text(console)
    (tmp_path / "dump").mkdir()
    for step in range(1, 21):
        (tmp_path / "dump" / f"{step}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows if row["step"] == step)
        )
    (run,) = json.loads(rollwatch("report", "--json", tmp_path).stdout)["runs"]
    assert (run["signals"]["reward"]["first"], run["signals"]["reward"]["max"]) == (1 / 32, 20 / 32)


def test_wandbs_tables_in_a_folder_are_one_stream_of_which_repeats_count_once(tmp_path):
    (folder := tmp_path / "wandb/run-20260101_000000-abc/files/media/table/val").mkdir(parents=True)
    for last in 1, 2, 3:
        table = {"columns": ["step", "input_1", "output_1", "score_1"], "data": [[n, "a", "b", 1] for n in range(last)]}
        (folder / f"generations_{last}_82d7999db8811fce7afa.table.json").write_text(json.dumps(table))
    (run,) = json.loads(rollwatch("report", "--json", tmp_path).stdout)["runs"]
    assert run["answers"]["validation_samples"] == 3
