"""Deciding what needs attention on the live page, and acting on it."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.exporters.web.reading import MARKUP, expect
from tests.support.histories import named
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl
from tests.support.processes import ROLLWATCH, eventually, rollwatch

OUT_OF_MEMORY = TRACEBACK.replace("KeyError: 'solution'", "torch.OutOfMemoryError: CUDA out of memory.")
TOKEN = "a-token-for-this-test-only"
pytestmark = pytest.mark.firefox_too


def link_of(daemon, **options):
    return rollwatch("status", "--link", "--state-dir", daemon.state_dir, **options).stdout.strip()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def test_a_fresh_crash_leads_logs_that_went_silent_hours_ago_and_what_is_not_read_is_named(
    start_daemon, visit, tmp_path
):
    for hours in 2, 7, 19, 9 * 24:
        append(log := tmp_path / f"silent-{hours}.log", trl(1, 40) + collapsed(41, 44) * (hours == 2))
        os.utime(log, (time.time() - 3600 * hours,) * 2)
    append(tmp_path / "x-crashed.log", trl(1, 40) + OUT_OF_MEMORY)
    append(tmp_path / "notes.txt", "buy milk\n")
    daemon = start_daemon(tmp_path, tmp_path / "elsewhere")
    page = visit(daemon.url + "/")
    expect(page.locator(".attention .who")).to_have_text(["x-crashednew", "silent-2", "silent-7", "silent-19"])
    expect(page.locator(".attention .state .soft").last).to_have_text(re.compile("1[89] h ago"))
    expect(page.locator(".attention .to-do")).to_have_text(["Restart the run"] * 3)
    expect(page.locator(".problems")).to_contain_text("elsewhere has no logs yet")
    page.get_by_text("1 file passed over").click()
    expect(page.locator(".passed-over dl > *")).to_contain_text(["notes.txt", "it shows no training"])
    assert "it shows no training" in rollwatch("status", "--state-dir", daemon.state_dir).stdout
    for typed, names in {
        "new": ["x-crashed"],
        "memory": ["x-crashed"],
        "SILENT-?": ["silent-2", "silent-7"],
        "*-[!2-6]* progress": ["silent-7", "silent-19"],
        "*" * 40 + "!": [],
    }.items():
        page.get_by_label("Filter runs").fill(typed)
        expect(page.locator(".row .name")).to_have_text(names)
    page.evaluate("location.hash = 'run=silent-2'")
    expect(page.locator(".advice dd")).to_have_text(
        re.compile("Restart the runCheck that the job is alive.*EOS handling")
    )


def test_an_old_warning_that_turns_critical_is_new_again_and_is_back_when_its_mute_ends(start_daemon, visit, tmp_path):
    append(log := tmp_path / "qwen.log", trl(1, 60) + trl(61, 80, importance_ratio=5.0))
    os.utime(log, (time.time() - 7200,) * 2)
    (config := tmp_path / "rollwatch.toml").write_text("rules.stall.seconds = 86400")
    daemon = start_daemon(log, "--config", config)
    page = visit(daemon.url + "/")
    expect(page.locator(".attention .row.warning .who")).to_have_text("qwen")
    append(log, collapsed(81, 90))
    expect(page.locator(".attention .row.critical .who")).to_have_text("qwennew")
    for length, title, listed in ("2h", "rollwatch", 0), ("1s", "1 critical · rollwatch", 1):
        rollwatch("mute", "qwen", "--for", length, "--state-dir", daemon.state_dir)
        expect(page).to_have_title(title)
        expect(page.locator(".attention .row")).to_have_count(listed)


def test_each_incident_has_its_own_acknowledgement_which_can_be_changed_and_undone(start_daemon, visit, tmp_path):
    append(log := tmp_path / "qwen.log", trl(1, 60) + trl(61, 120, kl=20.0))
    append(tmp_path / "other.log", trl(1, 9))
    page = visit(link_of(start_daemon(tmp_path)))
    page.locator(".attention .row").click()
    assert "key=" not in page.url
    warning, critical = page.locator(".incident.warning"), page.locator(".incident.critical")
    button(warning, "Acknowledge").click()
    expect(page.get_by_label("Note")).to_be_focused()
    page.keyboard.type(note := f"just kl / {MARKUP}")
    page.get_by_label("False alarm").check()
    page.keyboard.press("j")
    append(log, trl(121, 130, kl=20.0, loss=math.nan, grad_norm=math.nan))
    expect(critical).to_be_visible()
    page.get_by_label("Note").press("Enter")
    expect(warning.get_by_role("status")).to_contain_text('rules.kl_blowup.severity = "info"')
    expect(warning.locator("summary")).to_contain_text("marked a false alarm")
    expect(critical.locator("summary .soft")).to_contain_text("firing")
    expect(page).to_have_title("1 critical · qwen · rollwatch")

    button(critical, "Acknowledge").click()
    page.get_by_label("Note").press("Enter")
    expect(page.locator(".title .flag")).to_have_text(["acknowledged"])
    button(warning, "Change").click()
    expect(page.get_by_label("Note")).to_have_value(note)
    page.get_by_label("False alarm").uncheck()
    button(warning, "Save").click()
    expect(warning.locator("summary")).to_contain_text("acknowledged")
    button(warning, "Undo").click()
    expect(page.locator(".title .flag")).to_have_text(["new"])
    expect(warning.locator(".advice")).to_contain_text(note)
    expect(critical.locator("summary")).to_contain_text("acknowledged")


def test_a_glob_and_a_selection_are_muted_listed_and_unmuted(start_daemon, visit, tmp_path):
    for name in "base[1]", "sweep-1", "sweep-2":
        append(tmp_path / f"{name}.log", trl(1, 40) + collapsed(41, 60))
    page = visit(link_of(start_daemon(tmp_path)))
    loud, mutes = page.locator(".attention .name"), page.locator(".mute-list li > :first-child")
    expect(page).to_have_title("3 critical · rollwatch")
    page.get_by_label("Filter runs").fill("sweep-*")
    button(page, "Mute a glob").click()
    expect(page.get_by_label("Runs to mute")).to_be_focused()
    expect(page.locator(".matches")).to_have_text("2 runs now")
    page.keyboard.press("Enter")
    page.get_by_label("Filter runs").fill("")
    expect(loud).to_have_text(["base[1]"])
    expect(page).to_have_title("1 critical · rollwatch")

    for name in "base[1]", "sweep-2":
        page.get_by_label(f"Select {name}").check()
    button(page.locator(".selection"), "Unmute").click()
    expect(mutes).to_have_text(["sweep-*, but not sweep-2"])
    expect(loud).to_have_count(2)
    button(page.locator(".selection"), "Mute").click()
    button(page.locator("form"), "Mute").click()
    expect(page.locator("h1")).to_have_text("Nothing new needs attention")
    expect(page).to_have_title("rollwatch")
    button(page.locator(".mute-list li", has_text="sweep-*"), "Unmute").click()
    expect(mutes).to_have_text(["base[[]1]"])
    page.locator(".row .name", has_text="base").click()
    button(page.locator(".title"), "Unmute").click()
    expect(page).to_have_title("3 critical · base[1] · rollwatch")


def test_whoever_has_given_the_token_is_not_asked_again(start_daemon, visit, tmp_path):
    append(tmp_path / "qwen.log", trl(1, 40))
    daemon = start_daemon(tmp_path, env={"ROLLWATCH_TOKEN": TOKEN})
    by_link = visit(link_of(daemon, env=os.environ | {"ROLLWATCH_TOKEN": TOKEN}) + "&run=qwen")
    by_password = visit(daemon.url + "/#run=qwen", http_credentials={"username": "", "password": TOKEN})
    button(by_password, "Mute").click()
    button(by_password.locator("form"), "Mute").click()
    button(by_link, "Unmute").click()
    eventually(lambda: daemon.events("muted") and daemon.events("unmuted"))


def test_the_demo_is_acknowledged_by_following_its_hint(visit):
    command = [*ROLLWATCH, "demo", "--listen", "127.0.0.1:0", "--step-seconds", "0.05"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as demo:
        try:
            link = next(line.split()[-1] for line in demo.stdout if "Page" in line)
            page = visit(link.partition("#")[0] + "#run=gamed")
            button(page, "Acknowledge").click()
            _, *hint = page.locator(".secret code").inner_text().split()
            assert rollwatch(*hint).stdout.strip() == link
            page.keyboard.type(link.partition("key=")[2])
            page.keyboard.press("Enter")
            expect(page.locator(".title")).to_contain_text("acknowledged")
        finally:
            demo.send_signal(signal.SIGINT)


def test_failed_jobs_show_their_output_newest_first_until_they_are_acknowledged(start_daemon, visit, tmp_path):
    def job(name, on, script):
        return f'[[job]]\nname = "{name}"\n{on}\ncommand = {json.dumps([sys.executable, "-c", script])}\n'

    (log := tmp_path / "qwen.log").write_text(trl(1, 30))
    gate = tmp_path / "go"
    slow = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.02)\nexit('no space left')"
    long = "print('\\x1b[31mline\\x1b[0m\\n' * 2000 + '10%\\r100%\\n\\x1b[1mthe end\\x1b[0m'); raise SystemExit(1)"
    (config := tmp_path / "rollwatch.toml").write_text(
        job("sweep", 'on = "manual"', slow) + job("upload", 'on = "run_finished"', long)
    )
    daemon = start_daemon(log, "--config", config)
    daemon.read("qwen", 30)
    with subprocess.Popen([*ROLLWATCH, "trigger", "sweep", "--state-dir", daemon.state_dir], stdout=subprocess.DEVNULL):
        try:
            eventually(lambda: daemon.jobs("running"))
            append(log, FINISHED)
            eventually(lambda: daemon.jobs("failed"))
        finally:
            gate.touch()
    page = visit(link_of(daemon))
    on_top = page.locator(".failed-jobs .job")
    expect(on_top.locator("b")).to_have_text(["sweep", "upload"])
    expect(on_top.first.locator("pre")).to_have_text("no space left", use_inner_text=True)
    button(on_top.first, "Acknowledge").click()
    expect(on_top.locator("b")).to_have_text(["upload"])

    page.locator(".row").click()
    upload = page.locator(".incident .job")
    expect(upload).to_contain_text("only the end of its output was kept")
    assert upload.locator("pre").inner_text().endswith("line\nline\n100%\nthe end\n")
    text, frame = upload.locator("pre").bounding_box(), upload.locator(".log-text").bounding_box()
    assert text["y"] < frame["y"] < text["y"] + text["height"] <= frame["y"] + frame["height"]
    page.go_back()
    button(on_top, "Acknowledge").click()
    expect(page.locator("h1")).to_have_text("Nothing new needs attention")
    expect(page.locator(".failed-jobs")).to_have_count(0)
    expect(page.locator(".jobs .job b")).to_have_text(["sweep", "upload"])


def test_a_traceback_stays_with_its_incident_after_a_relaunch_has_erased_it(start_daemon, visit, tmp_path):
    (log := tmp_path / "qwen.log").write_text(trl(1, 30) + TRACEBACK)
    page = visit(start_daemon(log).url + "/#run=qwen")
    expect(page.locator(".standing .crash")).to_contain_text("line 12, in accuracy")
    log.write_text("relaunched\n" + trl(1, 9, entropy=0.7))
    page.locator(".incident.past summary").click()
    expect(page.locator(".past .crash pre").first).to_contain_text("line 12, in accuracy", use_inner_text=True)


def test_a_phone_shows_what_to_do_first_and_scrolls_to_the_onset(show):
    page = show(named("run", trl(1, 100) + collapsed(101, 160)), viewport={"width": 360, "height": 480})
    expect(page.locator(".incident .to-do")).to_have_text("Stop the run")
    expect(page.locator(".incident .to-do")).to_be_in_viewport()
    expect(page.locator(".chart").first).not_to_be_in_viewport()
    button(page, "Zoom to the onset").click()
    expect(page.locator(".chart").first).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".controls")).to_contain_text("Steps 81")
