"""The summary's table, and runs on shared axes."""

import json

from tests.exporters.web.reading import chart, expect, point_at, read_out
from tests.support.histories import named, verl_settings, verl_steps
from tests.support.logs import trl
from tests.support.processes import rollwatch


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
