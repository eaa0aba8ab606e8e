"""The page at `/`, against a real daemon."""

import json
import re
import signal
import sys

import pytest

from tests.exporters.web.reading import (
    MARKUP,
    MARKUP_NAME,
    chart,
    expect,
    markup_took_effect,
    point_at,
    read_out,
    sample,
    select,
    selected,
)
from tests.support.answers import constant, dump, lenient
from tests.support.histories import verl_steps
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl
from tests.support.processes import free_port, rollwatch
from tests.support.users import STRANGER, needs_root, tunnel_of

HOLD_OVERVIEWS = """() => {
  const [real, released] = [fetch, new Promise((release) => Object.assign(window, { release }))];
  window.fetch = async (url, options) => {
    if (url.pathname.endsWith("overview")) await released;
    return real(url, options);
  };
}"""
FORBID_STORAGE = """() => void Object.defineProperty(window, "sessionStorage", {
  get() { throw new DOMException("Access is denied.", "SecurityError"); },
})"""
# Notes the health of the first run whenever the page changes and calls itself live.
NOTE_HEALTH = """() => {
  const shown = (window.shown = new Set());
  new MutationObserver(() => {
    if (document.querySelector(".connection .badge").textContent === "Live")
      shown.add(document.querySelector(".row .badge")?.textContent ?? "no run");
  }).observe(document.body, { subtree: true, childList: true, characterData: true });
}"""


def test_the_empty_page_says_how_to_begin_then_follows_a_run_into_its_collapse(start_daemon, visit, tmp_path):
    page = visit(start_daemon(tmp_path).url + "/")
    expect(page.locator("h1")).to_have_text("No runs yet")
    expect(page.locator("main")).to_contain_text("rollwatch demo")
    append(tmp_path / "qwen.log", trl(1, 40))
    expect(page.locator("h1")).to_have_text("The run looks fine")
    append(tmp_path / "qwen.log", collapsed(41, 60))
    expect(page.locator(".row.critical .verdict")).to_contain_text("1 token")
    expect(page).to_have_title("1 critical · rollwatch")


def test_markup_in_a_name_a_completion_and_a_job_is_shown_as_text(start_daemon, visit, tmp_path):
    log, config = tmp_path / "logs" / f"{MARKUP_NAME}.log", tmp_path / "rollwatch.toml"
    log.parent.mkdir()
    log.write_text(trl(1, 30) + sample(30, MARKUP))
    command = json.dumps([sys.executable, "-c", f"print({MARKUP!r})"])
    config.write_text(f'[[job]]\nname = "echo"\non = "run_finished"\ncommand = {command}\n')
    daemon = start_daemon(log.parent, "--config", config)
    daemon.read(MARKUP_NAME, 30)
    append(log, FINISHED)
    page = visit(daemon.url + "/")
    expect(page.locator(".job .summary")).to_have_text(f"exit status 0: {MARKUP}")
    assert not markup_took_effect(page)
    page.locator(".row").click()
    expect(page.locator("h1")).to_have_text(MARKUP_NAME)
    expect(page.locator(".completion")).to_have_text(MARKUP)
    page.locator(".job .summary").click()
    expect(page.locator(".job pre")).to_have_text(MARKUP, use_inner_text=True)
    assert not markup_took_effect(page)


def test_a_reordered_overview_keeps_filter_focus_selection_and_scroll(start_daemon, visit, tmp_path):
    for name in "other", *(f"seed-{number:02}" for number in range(50)):
        append(tmp_path / f"{name}.log", trl(1, 40))
    page = visit(start_daemon(tmp_path).url + "/")
    names, search = page.locator(".row .name"), page.get_by_label("Filter runs")
    expect(page.locator("h1")).to_have_text("All 51 runs look fine")
    search.fill("seed")
    expect(names).to_have_count(50)
    moving = page.locator(".row", has_text="seed-30")
    moving.focus()
    select(moving.locator(".name"))
    page.evaluate("scrollTo(0, 300)")
    in_sight = page.locator(".row", has_text="seed-10")
    top = in_sight.bounding_box()["y"]

    append(tmp_path / "seed-30.log", collapsed(41, 60))
    expect(names.first).to_have_text("seed-30")
    expect(names).to_have_text(["seed-30", *(f"seed-{number:02}" for number in range(50) if number != 30)])
    expect(search).to_have_value("seed")
    expect(moving).to_be_focused()
    assert selected(page) == "seed-30"
    assert abs(in_sight.bounding_box()["y"] - top) < 160  # at most the one group that came in above it

    scroll = page.evaluate("scrollY")
    in_sight.click()
    expect(page.locator("h1")).to_have_text("seed-10")
    page.go_back()
    expect(names).to_have_count(50)
    expect(in_sight).to_be_focused()
    assert page.evaluate("scrollY") == scroll


def test_an_updating_run_keeps_hover_scroll_and_a_selected_completion(start_daemon, visit, tmp_path):
    log = tmp_path / "qwen.log"
    append(log, trl(1, 41, length=lambda step: 300 + step) + sample(40, "first") + sample(41, "being copied"))
    page = visit(start_daemon(tmp_path).url + "/#run=qwen")
    newest = page.locator(".completion").first
    expect(newest).to_have_text("being copied")
    select(newest)
    point_at(chart(page, "Loss"), 0.5)
    length = read_out(page, "Completion length")
    expect(length).to_have_text("321")
    scroll = page.evaluate("scrollY")

    append(log, trl(42, 44) + sample(44, "newer"))
    expect(page.locator(".facts")).to_contain_text("44")
    expect(length).to_have_text("321")
    assert (selected(page), page.evaluate("scrollY")) == ("being copied", scroll)
    page.evaluate("getSelection().empty()")
    expect(newest).to_have_text("newer")


@pytest.mark.firefox_too
def test_a_lost_daemon_is_announced_and_nothing_looks_healthy_until_it_is_back(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    daemon = start_daemon(tmp_path, listen=f"127.0.0.1:{free_port()}")
    page = visit(daemon.url + "/")
    expect(page.locator("h1")).to_have_text("The run looks fine")
    page.evaluate(HOLD_OVERVIEWS)  # as after a slow one, when the next is long in coming
    daemon.kill()
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the daemon")
    expect(page.locator("h1")).to_contain_text("Last known")
    expect(page.locator(".content")).to_have_css("filter", "grayscale(1)")
    expect(page).to_have_title("Offline · rollwatch")
    daemon.start()
    expect(page.locator("h1")).to_contain_text("Last known")
    page.evaluate("release()")
    expect(page.locator(".connection .badge")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.firefox_too
def test_a_relaunch_that_crashed_while_the_daemon_was_down_is_never_shown_as_ok(start_daemon, visit, tmp_path):
    append(log := tmp_path / "qwen.log", trl(1, 30) + FINISHED)
    daemon = start_daemon(tmp_path, listen=f"127.0.0.1:{free_port()}")
    page = visit(daemon.url + "/")
    expect(page.locator(".ended .row .badge")).to_have_text("OK")
    daemon.stop()
    expect(page.locator(".connection .badge")).to_have_text("Offline")
    page.evaluate(NOTE_HEALTH)
    append(log, trl(1, 9) + TRACEBACK)
    daemon.start()
    expect(page.locator(".row .badge")).to_have_text("Critical")
    assert set(page.evaluate("[...shown]")) - {"Unknown"} == {"Critical"}


@pytest.mark.firefox_too
def test_the_token_works_as_a_password_and_a_bad_link_or_answer_is_explained(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    token = "a-token-for-this-test-only"
    daemon = start_daemon(tmp_path, env={"ROLLWATCH_TOKEN": token})
    page = visit(daemon.url + "/#run=gone", http_credentials={"username": "", "password": token})
    expect(page.locator("h1")).to_have_text("No run is named gone")
    full = {"not_ready": "cannot save state: disk full"}
    page.route("**/page/overview", lambda route: route.fulfill(json=route.fetch().json() | full))
    page.get_by_role("link", name="See all runs").click()
    expect(page.get_by_role("status")).to_contain_text("disk full")
    page.route("**/page/overview", lambda route: route.fulfill(status=502))
    expect(page.get_by_role("alert")).to_contain_text("HTTP 502")
    restoring = {"status": 503, "content_type": "text/plain", "body": "The daemon is still restoring its state."}
    page.route("**/page/overview", lambda route: route.fulfill(**restoring))
    expect(page.get_by_role("alert")).to_contain_text(restoring["body"])


def test_a_daemon_that_hangs_is_not_called_live(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    daemon = start_daemon(tmp_path)
    page = visit(daemon.url + "/")
    expect(page.locator(".connection")).to_contain_text("Live")
    daemon.process.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    expect(page.locator(".connection")).to_have_text(re.compile(r"Offline\d+ s ago"))


def test_a_long_live_run_is_fetched_once_and_then_by_its_tail(start_daemon, visit, tmp_path):
    def steps(first, last):
        return verl_steps(first, last, response_length__mean=lambda step: 300 + step / 1000)

    append(log := tmp_path / "qwen.log", steps(1, 3000))
    daemon = start_daemon(tmp_path)
    daemon.read("qwen", 3000)
    page, asked = visit(daemon.url + "/#run=qwen&zoom=2490-2510"), []
    expect(read_out(page, "Completion length")).to_have_text("303")
    page.on("request", lambda request: "api/series" in request.url and asked.append(request.url))
    append(log, steps(3001, 3010))
    expect(read_out(page, "Completion length")).to_have_text("303.01")
    assert asked and all("from=" in url for url in asked)
    for step in 2499, 2500, 2501:
        point_at(chart(page, "Reward"), (step - 2490) / 20)
        expect(chart(page, "Completion length").locator(".entry")).to_have_text(f"mean{300 + step / 1000:g}")


def test_without_the_link_the_page_asks_for_the_secret_until_it_is_right(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    daemon = start_daemon(tmp_path)
    page = visit(daemon.url + "/#run=qwen")
    page.get_by_role("button", name="Mute").click()
    page.get_by_label("Secret").fill("a guess")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("does not accept")
    page.get_by_label("Secret").fill((daemon.state_dir / "secret").read_text())
    page.keyboard.press("Enter")
    expect(page.locator(".mutes")).to_contain_text("Every rule is muted for another 60 min")


@needs_root
def test_another_users_browser_is_locked_out_until_it_opens_the_link(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    daemon = start_daemon(tmp_path)
    link = rollwatch("status", "--link", "--url", daemon.url, "--state-dir", daemon.state_dir).stdout.strip()
    with tunnel_of(STRANGER, daemon.url) as url:
        page = visit(url + "/#key=stale", http_credentials={"username": "", "password": "a guess"})
        expect(page.get_by_role("alert")).to_contain_text("rollwatch status --link")
        expect(page.locator("body")).not_to_contain_text("qwen")
        page.goto(link.replace(daemon.url, url))
        expect(page.locator(".row .name")).to_have_text(["qwen"])
        assert "key=" not in page.url
        page.reload()
        page.locator(".row").click()
        expect(page.locator(".title")).to_contain_text("qwen")


@needs_root
def test_another_users_browser_takes_the_secret_as_a_password(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    daemon = start_daemon(tmp_path)
    with tunnel_of(STRANGER, daemon.url) as url:
        password = (daemon.state_dir / "secret").read_text()
        page = visit(url + "/", http_credentials={"username": "", "password": password})
        page.locator(".row").click()
        page.get_by_role("button", name="Mute").click()
        page.locator("form").get_by_role("button").click()
        expect(page.locator(".title .flag")).to_have_text(["muted"])


def test_a_change_leads_to_its_samples_live_and_in_a_saved_report(start_daemon, visit, tmp_path):
    log, report = tmp_path / "logs" / "rollouts.jsonl", tmp_path / "out.html"
    log.parent.mkdir()
    log.write_text(dump(constant, pay=lenient))
    assert rollwatch("report", log, "--html", report).returncode == 0
    for url in start_daemon(log).url + "/#run=rollouts", report.as_uri():
        page = visit(url)
        expect(page.locator(".samples .section-head")).to_contain_text("1,280 of 1,280 kept")
        page.locator(".answers button", has_text="Answer: 0").first.click()
        group = page.locator(".samples li").first
        expect(group.locator(".when")).to_contain_text("step 20")
        expect(group.locator(".completion")).to_have_count(5)
        page.get_by_label("Steps of the samples").fill("1-19")
        page.keyboard.press("Enter")
        expect(page.locator(".samples")).to_contain_text("No kept sample matches.")


def test_a_saved_report_searches_the_samples_as_the_daemon_does(start_daemon, visit, tmp_path):
    log, report = tmp_path / "logs" / "qwen.log", tmp_path / "out.html"
    texts = ["Let me, check", "check the outlet for me", r"so \boxed{1}", "\u7b54\uff0c\u6848"]
    log.parent.mkdir()
    log.write_text(trl(1, 5) + "".join(sample(step, text) for step, text in enumerate(texts, 1)), encoding="utf-8")
    assert rollwatch("report", log, "--html", report).returncode == 0
    for url in start_daemon(log).url + "/#run=qwen", report.as_uri():
        page = visit(url)
        for typed, found in {"let me check": texts[0], r"\boxed{": texts[2], "\u7b54\u6848": texts[3]}.items():
            page.get_by_label("Search the samples").fill(typed)
            page.keyboard.press("Enter")
            expect(page.locator(".samples .completion")).to_have_text([found])


def test_the_link_works_where_the_browser_lets_no_site_store_anything(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    daemon = start_daemon(tmp_path)
    page = visit(daemon.url + "/#run=qwen", locale="en-US")  # with an option, the window is not used again
    page.evaluate(FORBID_STORAGE)
    page.goto(f"{daemon.url}/#run=qwen&key={(daemon.state_dir / 'secret').read_text().strip()}")
    expect(page).to_have_url(daemon.url + "/#run=qwen")
    page.get_by_role("button", name="Mute").click()
    expect(page.get_by_label("Secret")).to_have_count(0)
    page.locator("form").get_by_role("button").click()
    expect(page.locator(".title .flag")).to_have_text(["muted"])
