import pytest

from rollwatch.daemon.cli.demo import toy_steps
from tests.support.logs import Watch, judged, trl
from tests.support.trainers import debug, detail, probe


def test_probe_fields_are_read_in_any_order_and_pooled():
    run = judged(
        probe("batch_size=10 | one_token_count=5 | paren_then_eos_count=1 | eos_terminated_rate=1.0")
        + probe("eos_terminated_rate=0.0 | paren_then_eos_count=0 | batch_size=30 | one_token_count=3", step="?")
    )
    assert run.totals == {"probes": 2, "one_token": 8, "paren_then_eos": 1}
    generation = run.windows.generation
    assert (generation.one_token_ratio, generation.eos_ratio) == (pytest.approx(8 / 40), pytest.approx(10 / 40))


@pytest.mark.parametrize(
    "quoted",
    [
        "'a | one_token_count=32'",
        '"it\'s | one_token_count=32"',
        r"'\' | one_token_count=32'",
        "['x | one_token_count=32']",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_quoted_text_cannot_pose_as_a_field(quoted, order):
    fields = ["batch_size=32 | one_token_count=1", f"note={quoted}"][::order]
    assert judged(probe(" | ".join(fields))).totals["one_token"] == 1


def test_ground_truth_and_evaluation_batches_are_not_the_policy_training():
    fields = "batch_size=4 | one_token_count=4"
    run = judged(probe(fields, message="sft cold-start GT batch") + probe(fields, label="eval") * 3)
    assert (run.windows.generation.one_token_ratio, run.alerts) == (None, [])


def test_routing_is_kept_for_rank_zero_and_for_all_ranks():
    summary = 'mode routing summary | completion_mode_counts={{"GRPO": {}, "SFT": {}}}'
    text = detail("mode routing summary", 'opsd_mask_ratio=0.75 | completion_mode_counts={"OPSD": 3, "SFT": 1}')
    run = judged(text + debug(0, summary.format(1, 3)) + debug(1, summary.format(3, 1)) + trl(1, 1))
    assert run.totals["routing"] == {"OPSD": 3, "GRPO": 0, "SFT": 1}
    assert run.windows.routing.shares == {"OPSD": 0.75, "GRPO": 0, "SFT": 0.25}
    assert run.windows.routing.all_ranks_shares == {"OPSD": 0, "GRPO": 0.5, "SFT": 0.5}
    assert run.windows.routing.mask_ratio == 0.75


def test_zero_rates_are_per_component():
    run = judged(detail("aggregate reward stats", "acc_zero_rate=0.5 | format_zero_rate=0.0 | advantage_zero_rate=1.0"))
    assert run.windows.rewards.zero_ratios == {"acc": 0.5, "format": 0}


def test_completions_keep_their_apostrophes_and_newlines():
    run = judged(detail("sample[0]", 'effective_tokens=9 | text="it\'s 42 | ok\\\\nAnswer: 42"'))
    assert [(one.text, one.tokens) for one in run.detail.samples] == [("it's 42 | ok\nAnswer: 42", 9)]


def test_the_last_micro_batch_stands_for_its_step():
    losses = "".join(
        detail("GRPO / OPSD loss breakdown", f"grpo_loss_scalar={loss}", step)
        for step, loss in [(0, 1), (0, 2), (3, 5)]
    )
    assert [(row.step, row.grpo) for row in judged(probe("batch_size=1") + losses).detail.trimode.losses] == [
        (0, 2),
        (3, 5),
    ]


def test_a_malformed_line_is_counted():
    assert judged(probe("batch_size=many")).skipped == {"unparsable": 1}


@pytest.mark.parametrize(
    ("message", "loop"),
    [("mode routing summary ", "| completion_mode_counts={"), ("[SYNC_POINT] ", "[rank=0/3][step=")],
)
def test_an_opening_that_repeats_and_never_closes_is_read_in_linear_time(message, loop):
    line = debug(0, message + loop * (900_000 // len(loop))).replace("[rank=0/3]", "[rank=?/3]", 1)
    assert judged(trl(1, 3) + line * 20 + trl(4, 6)).train_records == 6


def test_a_stall_names_the_rank_that_is_behind():
    earlier = "".join(debug(rank, "[SYNC_POINT] before gather(loss)") for rank in (0, 1, 2))
    latest = "".join(debug(rank, "[SYNC_POINT] before gather(rewards) | shape=[3]") for rank in (2, 0))
    (stall,) = Watch(earlier + trl(1, 3)).write(latest).wait(700).run.alerts
    assert "Rank 1 is behind: the others wait at gather(rewards)" in stall.message


def test_the_toy_trainer_is_healthy_until_told_to_collapse():
    assert judged("".join(toy_steps(300))).alerts == []
    (incident,) = judged("".join(toy_steps(80, collapse_step=40))).incidents
    assert (incident.rule, incident.checkpoint.step) == ("eos_collapse", 25)
    assert 40 <= incident.record <= 45
