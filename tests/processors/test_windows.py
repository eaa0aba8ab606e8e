import statistics

import msgspec
import pytest

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.exporters import dashboard
from rollwatch.processors import limits
from rollwatch.processors.rules.generation import Truncation
from rollwatch.processors.snapshot import WindowSizes
from tests.support.logs import Watch, collapsed, judged, trl, verl


def test_windows_have_the_configured_size():
    text = trl(1, 10, length=float, accuracy=lambda n: float(n < 10), kl=float)
    windows = judged(text, Config(windows=WindowSizes(generation=2, rewards=4, optimisation=10))).windows
    assert (windows.generation.length_tokens, windows.optimisation.kl) == (9.5, 5.5)
    assert (windows.rewards.means["accuracy"], windows.rewards.zero_record_ratios["accuracy"]) == (0.75, 0.25)


def test_a_missing_reward_has_a_rate_and_no_stale_mean():
    assert judged(trl(1, 30) + trl(31, 35, accuracy=None)).windows.rewards.missing_ratios["accuracy"] == 0.25
    assert "accuracy" not in judged(trl(1, 30) + trl(31, 55, accuracy=None)).windows.rewards.means


def test_what_a_log_cannot_give_is_absent():
    run = judged(verl(1, response_length__clip_ratio=0.0))
    assert (run.windows.generation.one_token_ratio, run.windows.generation.eos_ratio) == (None, None)
    assert (run.windows.rewards.zero_ratios, run.totals) == ({}, {})
    assert run.not_logged == ["tied", "loss", "entropy", "kl"]


def test_a_long_run_takes_no_more_memory_and_its_summary_stays_exact():
    watch = Watch(trl(1, 3000, loss=lambda n: 1 / n))
    state = watch.pipeline.state
    size = len(msgspec.msgpack.encode((state.run, state.assembly)))
    run = watch.write(trl(3001, 12_000, loss=lambda n: 1 / n)).run
    assert len(msgspec.msgpack.encode((state.run, state.assembly))) < 1.2 * size
    exact = statistics.mean(1 / n for n in range(1, 12_001))
    assert msgspec.structs.astuple(run.signals["loss"]) == (1, 1 / 12_000, 1 / 12_000, 1, pytest.approx(exact), 12_000)
    assert dashboard.summary_entry(state.run)["mean_loss"] == exact
    rows = dashboard.read_rows(watch.history, state.run.history.rows, 100)["steps"]
    assert len(rows) <= 101
    assert all(row["loss"] == 1 / row["step"] for row in rows)
    assert (rows[0]["step"], rows[-1]["step"]) == (1, 12_000)


def test_components_past_the_limit_are_counted_and_left_out():
    run = judged(str({"loss": 0.1} | {f"rewards/f{n}/mean": 1.0 for n in range(limits.LABELS + 5)}))
    assert (len(run.windows.rewards.means), run.skipped) == (limits.LABELS, {"too_many_labels": 5})


def test_alerts_past_the_limit_push_out_the_oldest(monkeypatch):
    monkeypatch.setattr(limits, "ALERTS", 10)
    run = judged((trl(1, 120) + collapsed(121, 130)) * 8)
    assert len(run.alerts) == 10
    assert run.incidents[-1].number == 8


def test_a_bug_in_one_rule_is_reported_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(Truncation, "check", lambda *_: 1 / 0)
    watch, parts = Watch(), []
    watch.pipeline.__init__(watch.pipeline.state, Config(), lambda part, _: parts.append(part))
    assert "eos_collapse" in watch.write(trl(1, 20, truncated=0.5) + collapsed(21, 25)).firing
    assert parts == ["rule"] * 20


@pytest.mark.parametrize(
    ("part", "target"),
    [
        ("decoder", "rollwatch.daemon.formats.console.verl.Verl._drop_cut_value"),
        ("processor", "rollwatch.processors.lifecycle.Life.add_checkpoint"),
    ],
)
def test_a_bug_elsewhere_costs_one_line(monkeypatch, part, target):
    monkeypatch.setattr(target, lambda *_: 1 / 0)
    watch, parts = Watch(), []
    watch.pipeline.__init__(watch.pipeline.state, Config(), lambda part, _: parts.append(part))
    watch.ingests = [Ingest(IngestState(), on_error=lambda _: parts.append("decoder"))]
    line = verl(1) if part == "decoder" else "Saving model checkpoint to out/checkpoint-2\n"
    assert (watch.write(trl(1, 2) + line + trl(3, 4)).run.train_records, parts) == (4, [part])
