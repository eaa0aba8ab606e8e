import random

import pytest

from rollwatch.daemon.formats.files.rollouts import RolloutLines
from rollwatch.daemon.sources import binary
from rollwatch.daemon.sources.framing import LineSplitter
from rollwatch.processors.assembly.items import Row
from tests.support.files import in_pieces, json_lines, parquet, read, records, rewrite, rows_of, samples
from tests.support.logs import Watch, items_of

STEP_50 = {
    "rollouts/samples": 8,
    "rollouts/reward_mean": 0.25,
    "rollouts/unpaid_ratio": 0,
    "rollouts/looping_ratio": 1 / 8,
    "rollouts/reward_zero_ratio": 0.75,
    "rollouts/components/acc/mean": 0.25,
    "rollouts/components/acc/zero_ratio": 0.75,
    "rollouts/tied_ratio": 0.5,
    "rollouts/length_words_mean": (1 + 0 + 3 + 30 + 4 * 3) / 8,
    "rollouts/one_word_ratio": 2 / 8,
}


def figures(rows):
    [(_, _, fields)] = records(read(json_lines(rows)))
    return {key.removeprefix("rollouts/"): value for key, value in fields.items()}


def test_a_steps_samples_become_one_record_whose_words_do_not_pass_for_tokens():
    watch = read(json_lines(samples(50)))
    run = watch.run
    assert records(watch) == [(1, 50, STEP_50)]
    assert "length" not in run.signals and run.signals["length_words"].last == 5.75
    assert run.answers.samples == len(samples(50))
    assert set() < {one.text for one in run.detail.samples} <= {one["output"] for one in samples(50)}


def test_the_daemon_exports_the_shares_of_zero_rewards_and_of_one_token_answers(tmp_path, start_daemon):
    (path := tmp_path / "dump.jsonl").write_text(json_lines(one for step in (1, 2, 3) for one in samples(step)))
    daemon = start_daemon(path)
    daemon.read("dump", 3)
    zero_ratios = [daemon.metric("rollwatch_reward_zero_ratio", component=name) for name in ("total", "acc")]
    assert (zero_ratios, daemon.metric("rollwatch_one_token_ratio")) == ([0.75, 0.75], 0.25)


def test_a_collapse_to_one_word_answers_is_caught():
    rows = (one | {"output": "."} if step > 9 else one for step in range(1, 13) for one in samples(step))
    first = read(json_lines(rows)).run.alerts[0]
    assert (first.rule, first.step) == ("eos_collapse", 11)


def test_a_file_for_each_step_makes_one_run():
    watch = Watch()
    for step in 1, 2, 3:
        rewrite(watch.restart(), json_lines(samples(step))).pause()
        assert (watch.run.train_records, watch.run.attempts) == (step, 1)


def test_a_lull_closes_a_step_only_once_it_is_as_large_as_the_one_before():
    dump, lines = RolloutLines(), json_lines(samples(1) + samples(2)).replace('"gts"', '"truth"').splitlines()
    given_after = []
    for number, line in enumerate(lines, start=1):
        items = [*(dump.read(line) if number > 1 else dump.open(line)), *dump.pause(may_go_on=True)]
        given_after += [(number, item.fields["rollouts/samples"]) for item in items if isinstance(item, Row)]
    assert given_after == [(9, 8), (16, 8)]


@pytest.mark.parametrize("lag", [1, 2])
@pytest.mark.parametrize("first_slow_step", [1, 2, 5])
def test_steps_that_interleave_give_the_records_of_steps_in_order(lag, first_slow_step):
    rows = [(step, place, one) for step in range(1, 10) for place, one in enumerate(samples(step))]
    late = sorted(rows, key=lambda row: row[0] + (lag + 0.5 if row[0] >= first_slow_step and row[1] > 4 else 0))
    watch = read(json_lines(one for *_, one in late))
    assert records(watch) == records(read(json_lines(one for *_, one in rows)))
    assert not watch.run.skipped


def test_a_validation_in_mid_step_does_not_cut_the_step_short():
    checks = [one | {"split": "validation"} for one in samples(2)]
    watch = read(json_lines(samples(1) + samples(2)[:3] + checks + samples(2)[3:] + samples(3)))
    assert records(watch) == records(read(json_lines(samples(1) + samples(2) + samples(3))))


@pytest.mark.parametrize("lag", [1, 2, 3, 8])
@pytest.mark.parametrize("count", [1, 3])
def test_samples_of_a_step_that_has_been_judged_are_kept_and_are_no_restart(lag, count):
    rows = [one for step in range(1, 13) for one in samples(step)]
    stragglers = [one | {"output": "worth the wait"} for one in samples(12 - lag)[:count]]
    watch = read(json_lines(rows + stragglers + samples(13)))
    run = watch.run
    assert (run.train_records, run.attempts, run.skipped) == (13, 1, {"late": count})
    assert run.answers.samples == 13 * 8 + count
    assert [one.step for one in watch.history.rows("rollouts") if "the wait" in str(one.fields)] == [12 - lag] * count


@pytest.mark.parametrize("seed", range(8))
def test_slow_workers_and_unequal_steps_are_no_restart_though_the_file_pauses_after_every_sample(seed):
    rng, watch = random.Random(seed), Watch()
    rows = [one for step in range(1, 25) for one in samples(step)[: rng.choice((4, 6, 8))]]
    for one in sorted(rows, key=lambda one: one["step"] + rng.uniform(0, 2.5)):
        watch.write(json_lines([one]).replace('"gts"', '"truth"')).pause(may_go_on=True)
    assert (watch.end().run.attempts, watch.run.answers.samples) == (1, len(rows))


def with_a_slow_half(lag):
    rows = [(step, place, one) for step in range(1, 21) for place, one in enumerate(samples(step))]
    return [one for *_, one in sorted(rows, key=lambda row: row[0] + (lag + 0.5) * (row[1] > 3))]


@pytest.mark.parametrize("lag", [1, 2])
def test_a_step_that_a_pause_has_cut_short_does_not_cut_the_later_ones_short(lag):
    watch = Watch()
    for one in with_a_slow_half(lag):
        watch.write(json_lines([one]).replace('"gts"', '"truth"')).pause(may_go_on=True)
    assert [fields["rollouts/samples"] for *_, fields in records(watch.end())[lag + 1 :]] == [8] * (19 - lag)


@pytest.mark.parametrize("lag", [3, 4, 7])
def test_a_worker_that_is_always_far_behind_is_no_restart_at_every_step(lag):
    rows = with_a_slow_half(lag)[: -4 * lag]  # as it is while the others are still at work
    run = read(json_lines(rows)).run
    assert (run.attempts, run.train_records, run.answers.samples) == (1, 20, len(rows))


def test_stragglers_just_before_a_restart_are_no_part_of_the_new_attempt():
    before, after = ([one for step in range(1, last) for one in samples(step)] for last in (31, 11))
    assert records(read(json_lines(before + samples(28)[:2] + after))) == records(read(json_lines(before + after)))


@pytest.mark.parametrize(("first", "size"), [(3, 8), (1, 8), (1, 4)])
def test_a_dump_that_goes_back_further_than_slow_workers_lag_is_a_restart_and_loses_nothing(first, size):
    rows = [one for step in range(1, 7) for one in samples(step)]
    rows += [one for step in range(first, 10) for one in samples(step)[:size]]
    run = read(json_lines(rows)).run
    assert (run.train_records, run.attempts, run.skipped, run.answers.samples) == (16 - first, 2, {}, len(rows))


def test_a_dump_that_begins_again_in_mid_step_is_a_restart():
    rows = [one for step in range(1, 7) for one in samples(step)]
    run = read(json_lines(rows[:-3] + rows)).run
    assert (run.train_records, run.attempts, run.skipped) == (12, 2, {})


def test_token_counts_are_used_where_there_are_any():
    got = figures({"step": 1, "response": "a b c", "reward": 1, "completion_tokens": count} for count in (1, 9))
    assert (got["length_tokens_mean"], got["one_token_ratio"], "length_words_mean" in got) == (5, 0.5, False)


def test_text_without_spaces_is_not_one_word():
    got = figures({"step": 1, "response": text, "reward": 1} for text in ("答案是四", "x" * 50))
    assert (got["length_words_mean"], got["one_word_ratio"]) == (2.5, 0)


def test_a_line_may_hold_a_group():
    got = figures(
        {"step": 1, "prompt": str(paid), "completions": ["a b", "c d"], "rewards": [1, paid]} for paid in (0, 1)
    )
    assert (got["samples"], got["reward_mean"], got["tied_ratio"]) == (4, 0.75, 0.5)


def test_a_reward_may_be_an_object_and_a_completion_a_conversation():
    turns = [{"role": "assistant", "content": "it is four"}]
    got = figures({"step": 1, "completion": turns, "reward": {"format": 0.5, "exact": paid}} for paid in (0, 1))
    assert (got["reward_mean"], got["components/exact/zero_ratio"], got["length_words_mean"]) == (1, 0.5, 3)


def test_a_missing_reward_is_not_zero():
    got = figures({"step": 1, "response": "a b", "reward": paid} for paid in (1, None, float("nan"), 0))
    assert (got["reward_mean"], got["unpaid_ratio"], got["reward_zero_ratio"]) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "a", "response": "b", "score": 1}] * 9,
        [{"step": turn % 3, "response": "go left", "reward": 0} for turn in range(9)],
    ],
    ids=["dataset", "turns"],
)
def test_what_is_no_dump_gives_no_record(rows):
    assert read(json_lines(rows)).run.train_records == 0


TRL = [
    {"step": 7, "prompt": prompt, "completion": "it is four", "accuracy": paid, "style": style, "advantage": 0.3}
    for prompt, paid, style in [("a", 1.0, 0.5), ("a", 0.0, None), ("b", 0.0, 0.5), ("b", 0.0, 0.5)]
]


@pytest.mark.parametrize("size", [1, 10**6])
def test_trls_parquet_is_read_once_its_footer_is_there(size):
    *chunks, last = in_pieces(parquet(TRL)[:-1], size)
    splitter = LineSplitter()
    assert not any(map(splitter.feed, [*chunks, last]))
    run = read(*chunks, last, b"1").run
    last_values = {name: run.signals[name].last for name in ("reward", "reward/style", "reward_zero/accuracy", "tied")}
    assert (run.step, last_values) == (
        7,
        {"reward": 0.625, "reward/style": 0.5, "reward_zero/accuracy": 0.75, "tied": 0.5},
    )


def test_the_trainers_own_reward_wins_over_our_sum():
    watch = Watch(streams=2).write(parquet(TRL), stream=0).write('{"step": 7, "reward": 0.1, "loss": 1}\n', stream=1)
    assert (watch.run.train_records, watch.run.signals["reward"].last) == (1, 0.1)


def why_not(data):
    [item] = items_of(data)
    return item.reason


def test_a_parquet_file_that_cannot_be_read_says_why(monkeypatch):
    whole = parquet(TRL)
    assert "holds no rollouts" in why_not(parquet([{"prompt": "a", "answer": "b"}]))
    assert "no footer" in why_not(whole[:-20])
    assert "damaged" in why_not(whole[:-200] + bytes(192) + whole[-8:])
    assert "100,000 rows" in why_not(parquet(TRL * 25_001))
    monkeypatch.setattr(binary, "MAX_PARQUET_BYTES", len(whole) - 1)
    assert "larger than" in why_not(whole) and rows_of(whole) == []
