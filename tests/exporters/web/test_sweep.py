"""The summary's table, and runs on shared axes."""

import json

import pytest

from tests.exporters.web.reading import chart, expect, is_painted, point_at, read_out, strokes
from tests.support.histories import named, verl_settings, verl_steps
from tests.support.logs import FINISHED, TRACEBACK, trl
from tests.support.processes import eventually, rollwatch


def test_the_summary_sorts_by_any_column_and_its_rows_can_be_compared(show):
    rewards = {"mid": 0.5, "high": 12.0, "low": 0.2}
    runs = [named(name, trl(1, 30, reward=reward)) for name, reward in rewards.items()]
    page = show(named("none", "hello\n"), *runs, at="#view=summary")
    for names in ["high", "mid", "low", "none"], ["low", "mid", "high", "none"]:
        page.get_by_role("button", name="final reward").click()
        expect(page.locator("td.name")).to_have_text(names)
    expect(page.locator("tbody tr").first).to_contain_text("0.200")
    page.get_by_label("Select high").check()
    page.get_by_label("Select low").check()
    page.reload()
    expect(page.locator("td.name")).to_have_text(names)
    page.locator(".selection").get_by_role("link", name="Compare").click()
    expect(page.locator(".finding").last).to_contain_text("Parts from high at step 1, in reward: 0.2 against 12.")
    page.get_by_role("button", name="Compare with this").click()
    expect(page.locator(".finding").last).to_contain_text("Parts from low at step 1, in reward: 12 against 0.2.")


def test_compare_writes_a_page_with_shared_axes_its_findings_and_the_settings(visit, tmp_path):
    (base := tmp_path / "base.log").write_text(verl_settings(1e-6) + verl_steps(1, 101))
    falls = verl_steps(1, 51, critic__score__mean=lambda step: 0.5 if step < 26 else 0.125)
    (new := tmp_path / "new.log").write_text(verl_settings(5e-5) + falls)
    printed = rollwatch("compare", base, new, "--json", "--html", tmp_path / "out.html").stdout
    page = visit((tmp_path / "out.html").as_uri(), offline=True)
    expect(page.locator(".finding")).to_contain_text([run["finding"] for run in json.loads(printed)["runs"]])
    expect(page.locator(".differing tbody tr > *")).to_have_text(["actor_rollout_ref.actor.optim.lr", "1e-06", "5e-05"])
    expect(chart(page, "Reward").locator(".parting line")).to_have_attribute("x1", "25.00%")
    for share, values in (0.4, ["0.5", "0.125"]), (0.8, ["0.5", "\N{EN DASH}"]):
        point_at(chart(page, "Reward"), share)
        expect(read_out(page, "Reward")).to_have_text(values)


@pytest.mark.firefox_too
def test_each_line_has_the_colour_of_its_run_and_says_at_which_step_it_rests(show):
    runs = named("long", trl(1, 60, reward=2.0)), named("short", trl(1, 30, reward=4.0))
    page = show(*runs, at="#view=compare&pick=long&pick=short")
    reward = chart(page, "Reward")
    expect(reward.locator(".entry")).to_have_text(["long2at step 60", "short4at step 30"])

    def colours():
        return {line["heights"][0]: line["colour"] for line in strokes(reward)}

    first, second = colours()[2], colours()[4]
    page.get_by_role("button", name="Compare with this").click()
    expect(reward.locator(".name")).to_have_text(["short", "long"])
    eventually(lambda: colours() == {4: first, 2: second})


@pytest.mark.firefox_too
def test_the_summary_spells_out_steps_and_paths_and_marks_its_order(show):
    saved = (
        trl(1, 25, reward=lambda step: step / 25)
        + "Saving model checkpoint to out/checkpoint-25\n"
        + trl(26, 30, reward=0.9)
    )
    page = show(named("a", saved), named("b", trl(1, 9)), at="#view=summary&sort=-final_reward")
    row = page.locator("tr", has=page.get_by_role("link", name="a", exact=True))
    expect(row.locator(".detail")).to_have_text(["step 27", "out/checkpoint-25"], use_inner_text=True)
    arrow = page.locator("[aria-sort] button").evaluate("(node) => getComputedStyle(node, '::after').content")
    assert arrow == '"\N{DOWNWARDS ARROW}"'


@pytest.mark.firefox_too
def test_the_lowest_validation_loss_sorts_first(show):
    runs = (named(name, trl(1, 9) + f"{{'eval_loss': {loss}}}\n") for name, loss in {"a": 0.9, "b": 0.2}.items())
    page = show(*runs, at="#view=summary")
    page.get_by_role("button", name="best validation").click()
    expect(page.locator("td.name")).to_have_text(["b", "a"])


def test_seeds_are_one_band_a_group_with_the_winner_or_the_lack_of_one(start_daemon, visit, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for group, level in {"low": 2.0, "high": 4.0, "same": 4.0}.items():
        for seed in 1, 2, 3:
            (logs / f"{group}-seed{seed}.log").write_text(trl(1, 40, reward=level + (seed - 2) / 8) + FINISHED)
    (logs / "low-seed4.log").write_text(trl(1, 9, reward=1.0) + TRACEBACK)
    two_groups = sorted([*logs.glob("high*"), *logs.glob("low*")])
    printed = json.loads(rollwatch("compare", *two_groups, "--json", "--html", tmp_path / "out.html").stdout)
    daemon = start_daemon(logs)
    eventually(lambda: sum(run["state"] in ("finished", "crashed") for run in daemon.runs().values()) == 10)

    def live(logs):
        return f"{daemon.url}/#view=compare&" + "&".join(f"pick={log.stem}" for log in logs)

    for page in map(visit, ((tmp_path / "out.html").as_uri(), live(two_groups))):
        expect(page.locator(".winner")).to_have_text(printed["finding"])
        expect(page.locator(".groups tbody th")).to_have_text(["highbest", "low"])
        expect(page.locator(".groups")).to_contain_text("low-seed4 is left out")
        reward = chart(page, "Reward")
        expect(reward.locator(".name")).to_have_text(["high", "low", "low-seed4"])
        point_at(reward, 0.5)
        expect(reward.locator(".entry").first).to_have_text("high43.875 to 4.125")
        high, low, _ = strokes(reward)
        assert [is_painted(reward, 20, height, high["colour"]) for height in (4.06, 3.6)] == [True, False]
        assert (high["heights"][0], low["heights"][0]) == (4, 2)
    page.get_by_role("button", name="Each run").click()
    expect(reward.locator(".name")).to_have_count(7)
    page.goto(live(sorted([*logs.glob("high*"), *logs.glob("same*")])))
    expect(page.locator(".winner")).to_contain_text("No winner")
    expect(page.locator(".groups .flag")).to_have_count(0)
