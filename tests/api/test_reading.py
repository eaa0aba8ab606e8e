import json
import math
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import rollwatch
from tests.support import processes
from tests.support.logs import collapsed, trl


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "good.log").write_text(trl(1, 40))
    (tmp_path / "<b>bad.log").write_text(trl(1, 30) + collapsed(31, 50))
    return tmp_path


@pytest.mark.parametrize("detail", [False, True])
def test_a_report_is_what_the_command_prints(logs, detail):
    printed = processes.rollwatch("report", logs, "--json", *["--detail"] * detail).stdout
    runs = rollwatch.report(logs, detail=detail)
    assert isinstance(runs, list)
    assert (runs, len(runs)) == (json.loads(printed)["runs"], 2)


def test_a_config_is_obeyed(logs):
    (config := logs / "config.toml").write_text(f'[[run]]\nname = "mine"\nfiles = ["{logs}/good.log"]')
    assert [run["name"] for run in rollwatch.report(logs / "good.log", config=config)] == ["mine"]


def test_a_report_displays_itself_and_text_from_a_log_stays_text(logs):
    report, texts = rollwatch.report(logs), []
    report._repr_pretty_(SimpleNamespace(text=texts.append), False)
    assert "CRITICAL" in texts[0]
    assert "&lt;b&gt;bad" in report._repr_html_()
    assert set(re.findall(r"<(\w+)", report._repr_html_())) == {"pre", "span"}


def test_series_are_columns_that_keep_missing_and_nan_apart(tmp_path):
    rows = [{"step": 1, "loss": 0.5, "reward": 1.0}, {"step": 2, "loss": math.nan, "reward": 0.0, "kl": 0.1}]
    (log := tmp_path / "run.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    columns = rollwatch.series(log)
    assert math.isnan(columns["loss"].pop())
    assert columns == {
        "run": ["run"] * 2,
        "attempt": [1, 1],
        "step": [1, 2],
        "loss": [0.5],
        "reward": [1.0, 0.0],
        "kl": [None, 0.1],
    }


def test_series_takes_one_key_or_several(logs):
    assert list(rollwatch.series(logs, keys="length")) == ["run", "attempt", "step", "length"]
    assert len(rollwatch.series(logs, keys=["length", "rew*"])["reward"]) == 90


def test_what_cannot_be_read_raises_our_error(logs):
    with pytest.raises(rollwatch.Error, match=r"absent\.log"):
        rollwatch.report(logs / "absent.log")
    with pytest.raises(rollwatch.Error, match="no key matches nope"):
        rollwatch.series(logs, keys="nope")


def test_a_training_job_needs_only_the_standard_library(tmp_path):
    script = (
        "import sys; before = set(sys.modules); import rollwatch; print(*set(sys.modules) - before); "
        "rollwatch.Callback(); rollwatch.log({'loss': 1}); "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    done = subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["rollwatch", "rollwatch"]


def test_every_public_name_is_there_and_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    assert [
        name for name in rollwatch.__all__ if not (getattr(rollwatch, name) and f"rollwatch.{name}" in manual)
    ] == []
