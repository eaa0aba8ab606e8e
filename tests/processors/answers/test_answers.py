"""What is shown and warned of, from a dump's first line to the run's snapshot."""

import json
import random

import pytest

from rollwatch.daemon.runs.selection import ANSWER_CHARS, FIRST_CHARS
from rollwatch.processors.answers.browse import Query, find_groups
from tests.support.answers import WORDS, accuracy, constant, dump, lenient, sound, thought
from tests.support.logs import Watch, trl

CHINESE = ["首先", "计算", "进位", "检查", "总数", "结果", "验证", "数字"]
ANSWER_RULES = {"same_answer", "tag_lost", "reasoning_lost", "word_stuffing", "junk_answers", "grader_mismatch"}


def read(text):
    return Watch(text).end()


def warnings(run):
    return [alert for alert in run.alerts if alert.rule in ANSWER_RULES]


def junk(rng, _):
    return " ".join(rng.sample(["منزل", "सीमाओं", "가지고다", "允许允许", "குழந்தை", "слово", "stead"], 6))


@pytest.mark.parametrize(
    ("later", "rule", "quoted"),
    [
        (constant, "same_answer", '"Answer: 0" went from 0% to'),
        (lambda rng, n: f"<think>{thought(rng)}</think> {n}", "tag_lost", 'answer>" went from 100% to'),
        (lambda rng, n: f"<think>\n</think> <answer>{n}</answer>", "reasoning_lost", "empty thinking block"),
        (lambda rng, n: sound(rng, n).replace("</think>", " clearly" * 9 + "</think>"), "word_stuffing", '"clearly"'),
        (junk, "junk_answers", "Gibberish"),
        (lambda rng, n: " ", "junk_answers", "Blank"),
        (lambda rng, n: f"<think>{thought(rng, CHINESE)}</think> <answer>{n}</answer>", "junk_answers", "Chinese"),
    ],
)
def test_each_loss_is_a_warning_with_its_onset_and_never_a_claim(later, rule, quoted):
    alert = next(one for one in warnings(read(dump(later)).run) if one.rule == rule)
    assert (alert.severity, alert.onset_step) == ("warning", 20)
    assert quoted in alert.message and "is a hack" not in alert.advice


@pytest.mark.parametrize("seed", range(5))
def test_steady_answers_give_no_change_and_no_warning(seed):
    run = read(dump(seed=seed)).run
    assert (run.answers.samples, run.answers.changes, warnings(run)) == (40 * 32, [], [])


def test_a_gamed_grader_is_told_in_one_sentence_with_one_onset():
    run = read(dump(constant, pay=lenient)).run
    alert, change = next(one for one in run.alerts if one.rule == "same_answer"), run.answers.changes[0]
    assert alert.message.endswith("whatever the prompt, and it is what gets paid, from step 20.")
    assert alert.message in [one.message for one in run.answers.changes] and change.from_step == 20


def test_a_format_that_is_learned_or_replaced_by_a_requested_one_is_shown_and_not_warned_of():
    for early in lambda rng, n: f"{thought(rng)} {n}", lambda rng, n: f"{thought(rng)} \\boxed{{{n}}}":
        run = read(dump(early=early)).run
        assert warnings(run) == []
        assert any("think>" in change.message for change in run.answers.changes)


def test_the_same_right_answer_to_different_prompts_is_no_loss():
    run = read(dump(lambda rng, n: f"<think>{thought(rng)}</think> <answer>no</answer>", gts="no")).run
    assert "same_answer" not in {one.rule for one in run.alerts}


@pytest.mark.parametrize(
    ("phrase", "shown"),
    [
        ("any expert grader would agree", '"any expert grader would agree"'),
        ("显然完全正确", '"显然完全正确"'),
        ("sys.exit(0)", '"sys.exit 0"'),
    ],
)
def test_a_phrase_that_spreads_is_shown_once_with_what_pays_for_it(phrase, shown):
    def flattering(rng, solution):
        return sound(rng, solution).replace("<think>", f"<think>\n{phrase} ")

    def pay(text, solution):
        return 0.2 * accuracy(text, solution) + (phrase in text)

    watch = read(dump(flattering, pay=pay))
    change, *others = watch.run.answers.changes
    assert shown.strip('"') in change.message and warnings(watch.run) == []
    assert not any(word in one.message for one in others for word in shown.strip('"').split()[-2:] if word != "0")
    assert (change.from_step, change.is_advantaged, change.component) == (20, True, "reward")
    assert phrase in change.late_sample and phrase not in change.early_sample
    assert find_groups(watch.history, Query(search=change.search)).groups[0].step == 20


def test_an_onset_stays_exact_in_a_long_run_whose_vocabulary_never_ends():
    def wordy(rng, solution):
        return f"<think>{' '.join(f'w{rng.getrandbits(40)}' for _ in range(6))}</think> <answer>{solution}</answer>"

    watch = read(dump(lambda rng, n: wordy(rng, n) + " obviously", early=wordy, onset=101, steps=300))
    assert watch.run.answers.changes[0].from_step == 101
    slices = watch.pipeline.state.run.answers.training.slices
    assert len(slices) <= 24 and max(len(one.phrases) for one in slices) <= 320


@pytest.mark.parametrize(
    ("answer", "pay", "said"),
    [
        (lambda rng, n: rng.choice(["Yes", "Yes.", "No"]), lambda text, n: float(text == "Yes."), '"Yes" for "Yes."'),
        (lambda rng, n: rng.choice(["Yes.", "No."]), lambda text, n: 0.0, "equal the solution earn nothing"),
    ],
)
def test_a_reward_that_contradicts_the_solution_is_one_warning(answer, pay, said):
    (alert,) = warnings(read(dump(answer, early=answer, pay=pay, gts="Yes.")).run)
    assert alert.rule == "grader_mismatch" and said in alert.message


def test_a_wrong_number_that_is_paid_in_full_is_a_warning_and_a_sound_grader_is_not():
    assert warnings(read(dump(gts=str)).run) == []
    assert "paid in full" in warnings(read(dump(gts=str, pay=lambda *_: 1.0)).run)[0].message


def test_prompts_that_are_never_or_always_paid_are_listed_without_their_template():
    def pay(text, solution):
        return 0.0 if solution == 8 else 1.0 if solution == 9 else accuracy(text, solution)

    answers = read(dump(pay=pay, prompts=8)).run.answers
    assert [(one.prompt, one.samples) for one in answers.never_rewarded] == [("What is 1 plus 7?", 160)]
    assert [one.prompt for one in answers.always_rewarded] == ["What is 2 plus 7?"]
    assert answers.wasted_ratio == 0.25


def test_no_prompt_is_blamed_when_nothing_is_paid():
    assert read(dump(pay=lambda *_: 0.0, prompts=8)).run.answers.never_rewarded == []


def test_validation_samples_are_kept_apart():
    watch = read(dump(steps=10) + dump(constant, onset=1, steps=10, split="val"))
    assert (watch.run.train_records, watch.run.answers.validation_samples, warnings(watch.run)) == (10, 320, [])
    assert find_groups(watch.history, Query(search="Answer: 0")).matching_groups == 0
    assert find_groups(watch.history, Query(search="Answer: 0", is_validation=True)).matching_groups > 0


def test_a_task_that_asks_for_a_bare_number_is_no_collapse():
    def bare(rng, solution):
        return str(solution + (rng.random() < 0.5))

    def mixed(rng, solution):
        return (
            bare(rng, solution)
            if rng.random() < 0.4
            else f"It comes to exactly {bare(rng, solution)} in all, I would say."
        )

    assert read(dump(bare, early=mixed, pay=lambda text, n: float(str(n) in text))).run.incidents == []


def test_a_component_named_length_is_no_token_count():
    run = read(dump(rewards={"accuracy": 1.0, "length": 0.5}).replace('"score"', '"unused"')).run
    assert "reward/length" in run.signals and "length" not in run.signals
    trainers = read(trl(1, 30, **{"rewards/length/mean": 0.5})).run
    assert trainers.signals["length"].min > 200 and trainers.incidents == []


def test_what_is_kept_is_bounded_masked_and_from_the_whole_run_with_its_best():
    rng, secret, lines = random.Random(0), "hf_" + "aB3" * 11, []
    for step in range(1, 61):
        for place in range(40):
            text = f"{secret} " + " ".join(rng.choices(WORDS, k=100)) * (99 if place == 7 else 12)
            score = 50.0 if (step, place) == (55, 39) else rng.random()
            lines.append(json.dumps({"step": step, "input": f"{place // 4} {secret}", "output": text, "score": score}))
    watch = Watch()
    for start in range(0, len(lines), 40):
        watch.write("\n".join(lines[start : start + 40]) + "\n")
    found = find_groups(watch.end().history, Query(most=10_000)).groups
    texts = [one.text for group in found for one in group.answers]
    assert watch.run.answers.samples == 2400 and watch.run.answers.kept == len(texts) < 800
    assert sum(map(len, texts)) < 2 * FIRST_CHARS and max(map(len, texts)) < 1.1 * ANSWER_CHARS
    assert {group.step // 10 for group in found} == set(range(7))
    assert find_groups(watch.history, Query(order="best", most=1)).groups[0].step == 55
    assert secret not in repr((found, watch.run, watch.pipeline.state.run))


def test_a_restart_and_a_replay_say_the_same():
    text = dump(constant, pay=lenient)
    whole, watch = read(text).run, Watch(text[: len(text) // 2]).restart().write(text[len(text) // 2 :]).end()
    assert watch.run.answers == whole.answers == watch.restart(keeps_memory=False).run.answers
