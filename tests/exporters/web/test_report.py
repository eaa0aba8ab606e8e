"""`report --html`, and through it the overview and a run's view."""

import re

import pytest

from tests.exporters.web.reading import (
    MARKUP,
    MARKUP_NAME,
    chart,
    evaluation,
    expect,
    markup_took_effect,
    sample,
    trimode,
)
from tests.support.files import json_lines, samples
from tests.support.histories import named
from tests.support.logs import FINISHED, TRACEBACK, collapsed, multi_task, trl
from tests.support.processes import rollwatch


@pytest.fixture(scope="module")
def fleet():
    return [
        named("learning", trl(1, 60) + FINISHED),
        named("silent", "loading weights\n"),
        named("shrunk", trl(1, 40) + collapsed(41, 60)),
    ]


def test_the_command_writes_one_file_that_shows_log_text_as_text(visit, tmp_path):
    log, report = tmp_path / f"{MARKUP_NAME}.log", tmp_path / "out.html"
    log.write_text(
        trl(1, 30) + sample(30, MARKUP) + evaluation(MARKUP, score=1) + TRACEBACK.replace("'solution'", MARKUP)
    )
    assert rollwatch("report", log, "--html", report).returncode == 0
    page = visit(report.as_uri(), offline=True)
    expect(page.locator("h1")).to_have_text(MARKUP_NAME)
    expect(page.locator(".samples .completion")).to_have_text(MARKUP)
    expect(page.locator(".comparisons")).to_contain_text(MARKUP)
    expect(page.locator(".incident .headline")).to_contain_text(MARKUP)
    expect(page.locator(".crash pre").first).to_contain_text("line 12, in accuracy")
    expect(page.locator(".crash pre").first).to_contain_text(MARKUP)
    assert not markup_took_effect(page)


def test_the_overview_gives_the_answer_then_the_worst_run_first(show, fleet):
    page = show(*fleet)
    expect(page.locator("h1")).to_have_text("1 of 3 runs needs attention")
    expect(page.locator(".row .name")).to_have_text(["shrunk", "silent", "learning"])
    expect(page.locator(".row .verdict").first).to_have_text(fleet[2].run.verdict)
    expect(page.locator(".row .state")).to_have_text(["unfinished", "waiting", "finished"])
    expect(page).to_have_title("1 critical · rollwatch")
    expect(page.locator(".connection")).to_contain_text("Saved Sep 21, 2026")


def test_a_run_that_cannot_be_judged_is_not_called_fine(show, fleet):
    expect(show(*fleet[:2]).locator("h1")).to_have_text("1 of 2 runs cannot be judged")


def test_runs_are_filtered_by_rule_or_health_and_walked_by_key(show, fleet):
    page = show(*fleet)
    names = page.locator(".row .name")
    expect(names).to_have_count(3)
    page.keyboard.press("/")
    page.keyboard.type("EOS_coll")
    expect(names).to_have_text(["shrunk"])
    page.get_by_role("button", name="OK").click()
    page.get_by_role("button", name="Show all runs").click()
    expect(names).to_have_count(3)
    expect(page.get_by_label("Filter runs")).to_have_value("")
    for key, title in ("j", "shrunk"), ("j", "silent"), ("k", "shrunk"), ("Escape", "1 of 3 runs needs attention"):
        page.keyboard.press(key)
        expect(page.locator("h1")).to_have_text(title)


def test_a_typed_health_or_state_means_just_that_and_survives_a_reload(show, fleet):
    page = show(*fleet, named("token-ok-critical", trl(1, 30) + TRACEBACK))
    for typed, names in {
        "ok": ["learning"],
        "critical": ["shrunk", "token-ok-critical"],
        "stopped": [],
        "finished crashed": ["token-ok-critical", "learning"],
        "critical token-": ["token-ok-critical"],
    }.items():
        page.get_by_label("Filter runs").fill(typed)
        expect(page.locator(".row .name")).to_have_text(names)
    page.reload()
    expect(page.locator(".row .name")).to_have_text(names)


def test_the_terminal_and_the_page_use_the_same_words(visit, tmp_path):
    (tmp_path / "unpaid.log").write_text(trl(1, 40) + trl(41, 70, reward=None, accuracy=None, format=None))
    (tmp_path / "fine.log").write_text(trl(1, 70, reward=lambda step: 100.25 + step / 350) + FINISHED)
    text = " ".join(rollwatch("report", tmp_path, "--html", tmp_path / "out.html").stdout.split())
    page = visit((tmp_path / "out.html").as_uri())
    expect(page.locator(".trend.reward")).to_have_text(["rewardmissing", "reward100.45"])
    expect(page.locator(".row .state")).to_have_text(["unfinished", "finished"])
    assert all(words in text for words in ("reward missing", "reward 100.45", "unfinished, at step"))


def test_lengths_in_words_are_called_so(visit, tmp_path):
    (dump := tmp_path / "rollouts.jsonl").write_text(json_lines(samples(1) + samples(2)))
    assert "lengths are in words" in rollwatch("report", dump, "--html", tmp_path / "out.html").stdout
    page = visit((tmp_path / "out.html").as_uri())
    expect(chart(page, "Completion length").locator(".unit")).to_have_text("words")
    expect(page.locator(".signals")).to_contain_text("lengths are in words")


def test_an_incident_gives_its_advice_checkpoint_and_the_completions_since(show):
    run = named("toy", trimode())
    page = show(run)
    incident = page.locator(".incident.standing")
    expect(incident.locator(".headline")).to_have_text(run.run.verdict)
    expect(incident).to_contain_text("Check the length penalty")
    expect(incident.locator(".path")).to_have_text("outputs/checkpoint-25")
    first = page.locator(".samples li").first
    expect(first.locator(".when")).to_have_text("step 59#1")
    page.get_by_role("button", name="Oldest").click()
    expect(first.locator(".when")).to_have_text("step 0")
    expect(first).to_contain_text("melons")


def test_what_would_be_invisible_in_a_completion_is_spelled_out(show):
    page = show(named("odd", trl(1, 5) + sample(1, "") + sample(2, " \n") + sample(3, "a\x1b[0m\u202eb")))
    expect(page.locator(".completion")).to_have_text([r"a\u001b[0m\u202eb", "only whitespace", "empty"])


def test_evaluations_are_compared_with_the_first(show):
    page = show(named("evals", evaluation("base", score=0.25, errors=4) + evaluation("grpo", score=0.75)))
    expect(page.locator("th")).to_have_text(["role", "label", "score", "errors"])
    expect(page.locator("tbody tr").last.locator("td")).to_have_text(["center", "grpo", "0.75+0.5", "\N{EN DASH}"])


def test_nothing_overflows_a_phone(show, fleet):
    long = named("x" * 150, trimode() + sample(61, "y" * 900) + evaluation("z" * 200, score=1))
    page = show(long, *fleet, viewport={"width": 320, "height": 700})
    expect(page.locator(".row")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    for row in page.locator(".row").all():
        assert row.evaluate("(row) => [row, ...row.children].every((part) => part.scrollWidth <= part.clientWidth + 1)")
    page.get_by_text(long.run.name).click()
    expect(page.locator(".comparisons")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_colours_follow_the_system(show, fleet):
    page = show(*fleet)
    red_of = "(name) => Number(getComputedStyle(document.body)[name].match(/\\d+/))"
    assert page.evaluate(red_of, "color") < 60 < 200 < page.evaluate(red_of, "backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(red_of, "backgroundColor") < 60 < 200 < page.evaluate(red_of, "color")


def test_without_scripts_a_report_still_gives_the_verdicts(show):
    run = named(MARKUP, trl(1, 30))
    assert show(run, java_script_enabled=False).locator("li").inner_text() == f"{MARKUP} (ok): {run.run.verdict}"


def test_sources_and_phases_are_on_the_page_and_in_the_terminal(visit, tmp_path):
    (log := tmp_path / "tasks.log").write_text(multi_task(["math", "<b>code"], steps=20))
    printed = rollwatch("report", log, "--html", report := tmp_path / "out.html").stdout
    assert "gen 70%" in printed and re.search(r"<b>code +0.25 +75% +12% +0.5", printed)
    page = visit(report.as_uri(), offline=True)
    expect(page.locator(".phases")).to_have_text("gen 70%")
    for title in "Reward by source", "Validation by source", "Lost rollouts by source":
        expect(chart(page, title)).to_contain_text("<b>code")
