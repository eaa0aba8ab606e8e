import json
from pathlib import Path

import pytest

from rollwatch.daemon.cli import main

OUTPUT = Path("results/training_dashboard.json")
LOG = """\
{"message": "training_start", "role": "Center", "phase": "grpo"}
{"message": "reward_batch", "role": "center", "count": 4, "mean_reward": "0.5", "invalid_payloads": 1}
{'loss': '0.1', 'rewards/reward_completions/mean': '0.2', 'completions/mean_length': '10', 'completions/clipped_ratio': '0'}
\r 50%|█████     | 1/2 [00:01<00:01,  1.00it/s]{'loss': nan, 'reward': 0.4, 'completions/mean_length': 20.0}
{'train_runtime': 5.0, 'train_loss': 0.1}
"""


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OUTPUT.parent.mkdir()


def dashboard(*arguments):
    assert main(["dashboard", *arguments]) == 0
    return json.loads(OUTPUT.read_text(), parse_constant=pytest.fail)


def test_a_role_log_gives_its_series_its_alias_and_its_summary(capsys):
    Path("results/job.log").write_text(LOG, encoding="utf-16")
    document = dashboard()
    assert capsys.readouterr().out == "Wrote results/training_dashboard.json with series: center_grpo\n"
    series = document["training_series"]["center_grpo"]
    assert document["training_series"] == {"center_grpo": series, "center": series}
    assert (series["source_log"], series["role"], series["phase"]) == ("results/job.log", "center", "grpo")
    assert series["reward_batches"][0]["mean_reward"] == 0.5
    assert series["steps"][1] == {
        "loss": None, "reward": 0.4, "completions/mean_length": 20, "completion_length": 20, "clipped_ratio": None, "step": 2,
    }  # fmt: skip
    assert document["training_summary"]["center"] == {
        "steps": 2, "reward_batches": 1, "invalid_payloads": 1, "invalid_actions": 0,
        "first_reward": 0.2, "last_reward": 0.4, "best_reward": 0.4, "mean_reward": 0.30000000000000004,
        "first_loss": 0.1, "last_loss": None, "mean_loss": 0.1, "mean_clipped_ratio": 0, "mean_completion_length": 15,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("file", "arguments", "keys"),
    [
        ("warehouse-sft.log", [], {"warehouse_sft", "warehouse"}),
        ("center_grpo.log", [], {"center_grpo", "center"}),
        ("qwen.log", [], {"qwen"}),
        ("x.log", ["--warehouse-grpo-log", "results/x.log"], {"warehouse_grpo", "warehouse"}),
        ("x.log", ["--log", "planner:sft=results/x.log"], {"planner_sft", "planner"}),
    ],
)
def test_the_role_and_phase_come_from_the_flag_or_the_file_name(file, arguments, keys):
    Path("results", file).write_text("{'loss': 1.0}\n")
    assert dashboard(*arguments)["training_series"].keys() == keys


def test_the_last_evaluation_of_a_role_and_label_wins():
    rows = [("base", 1), ("tuned", 2), ("base", 3)]
    lines = [
        {"message": "eval_result", "role": "center", "label": label, "score": score, "episodes": [1]}
        for label, score in rows
    ]
    Path("eval.txt").write_text("\n".join(map(json.dumps, lines)))
    comparisons = dashboard("--eval-log", "eval.txt")["comparisons"]
    assert [(row["label"], row["score"], "episodes" in row) for row in comparisons] == [
        ("tuned", 2, False),
        ("base", 3, False),
    ]


def test_what_others_keep_in_the_file_is_kept():
    OUTPUT.write_text(
        '{"notes": "é", "updated_at": "then", "training_series": {"center": "theirs"}}', encoding="utf-16"
    )
    Path("results/job.log").write_text(LOG)
    document = dashboard("--status", "done")
    assert (document["notes"], document["updated_at"], document["status"]) == ("é", "then", "done")
    assert document["training_series"]["center"] == "theirs"
    assert dashboard("--updated-at", "now")["updated_at"] == "now"


@pytest.mark.parametrize(
    "content", ['{"half": ', "[1]", '{"training_series": 3}', '{"rollwatch": {"format_version": 2}}']
)
def test_a_damaged_file_is_reported_and_left_untouched(content, capsys):
    OUTPUT.write_text(content)
    assert (main(["dashboard"]), OUTPUT.read_text()) == (2, content)
    assert "was left untouched" in capsys.readouterr().err
