import json
import os
import signal
import socket
import subprocess
import time

import pytest

from rollwatch.daemon.cli.demo import toy_steps
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl, verl
from tests.support.processes import ROLLWATCH, eventually, http_get, refused, rollwatch


@pytest.fixture
def log(tmp_path):
    return tmp_path / "train.log"


def test_a_growing_log_raises_an_alert_when_it_collapses_and_not_before(start_daemon, log):
    daemon = start_daemon(log)
    append(log, trl(1, 30))
    daemon.read("train", 30)
    assert daemon.metric("rollwatch_alert_firing") is None
    append(log, collapsed(31, 35))
    eventually(
        lambda: daemon.metric("rollwatch_alert_firing", run="train", rule="eos_collapse", severity="critical") == 1
    )
    append(log, trl(36, 60))
    daemon.read("train", 60)
    assert daemon.metric("rollwatch_alert_firing", rule="eos_collapse") == 0
    assert daemon.metric("rollwatch_train_records_total", run="train") == 60


def test_the_metrics_are_the_windows_and_absent_where_the_log_is_silent(start_daemon, tmp_path):
    append(tmp_path / "tri.log", "".join(toy_steps(50, collapse_step=20)))
    append(tmp_path / "verl.log", verl(1))
    daemon = start_daemon(tmp_path)
    windows = daemon.read("tri", 50)["windows"]
    daemon.read("verl", 1)
    assert daemon.metric("rollwatch_routing_ratio", run="tri") == pytest.approx(1)
    assert daemon.metric("rollwatch_routing_ratio", mode="SFT") == windows["routing"]["shares"]["SFT"]
    assert daemon.metric("rollwatch_reward_zero_ratio", component="acc") == windows["rewards"]["zero_ratios"]["acc"]
    assert 0.7 < daemon.metric("rollwatch_one_token_ratio", run="tri") < 0.95
    assert daemon.metric("rollwatch_eos_ratio", run="tri") == 1
    for name in "eos_ratio", "one_token_ratio", "routing_ratio", "reward_zero_ratio", "kl":
        assert daemon.metric(f"rollwatch_{name}", run="verl") is None
    assert "melons" not in daemon.get("/metrics")[1]


def test_live_watching_and_replay_agree(start_daemon, log):
    daemon, text = start_daemon(log), "".join(toy_steps(60, collapse_step=30)).encode()
    for start in range(0, len(text), 9973):
        append(log, text[start : start + 9973])
        daemon.get("/healthz")
    eventually(lambda: daemon.runs().get("train", {}).get("state") == "finished")
    live, (replayed,) = daemon.runs()["train"], json.loads(rollwatch("report", "--json", log).stdout)["runs"]
    for run in live, replayed:
        del run["last_event_at"]
        run["incidents"] = [one | {"opened_at": None, "ended_at": None} for one in run["incidents"]]
    assert live == replayed


def test_a_glob_finds_later_files_and_tells_their_runs_apart(start_daemon, tmp_path):
    daemon = start_daemon(f"{tmp_path}/*/train.log")
    for folder, name in ("a", "a/train"), ("b", "b/train"):
        (tmp_path / folder).mkdir()
        append(tmp_path / folder / "train.log", trl(1, 3))
        daemon.read(name, 3)
    assert daemon.runs().keys() == {"a/train", "b/train"}


def test_a_link_or_a_rotated_name_is_not_a_second_run(start_daemon, log):
    append(log, trl(1, 3))
    log.with_name("latest.log").symlink_to(log)
    daemon = start_daemon(log.parent)
    daemon.read("train", 3)
    log.with_name("latest.log").unlink()
    log.rename(log.with_name("train-monday.log"))
    append(log, trl(4, 6))
    append(log.with_name("marker.log"), trl(1, 1))
    daemon.read("train", 6), daemon.read("marker", 1)
    assert daemon.runs().keys() == {"train", "marker"}


def test_a_rotated_file_that_is_still_written_to_is_judged_and_is_no_restart(start_daemon, log):
    append(log, trl(1, 5))
    daemon = start_daemon(log)
    daemon.read("train", 5)
    old = log.rename(f"{log}.1")
    append(log, trl(6, 12))
    daemon.read("train", 12)
    append(old, trl(6, 14))
    daemon.read("train", 14)
    append(log, trl(13, 16))
    run = daemon.read("train", 16)
    assert (run["attempts"], run["health"], run["skipped"]) == (1, "ok", {"repeated": 9})
    append(old, trl(15, 16) + collapsed(17, 22))
    eventually(lambda: daemon.metric("rollwatch_alert_firing", run="train", rule="eos_collapse", severity="critical"))


def test_a_rotated_copy_that_keeps_its_ending_is_no_run_but_another_seed_is(start_daemon, log):
    append(log, trl(1, 3))
    daemon = start_daemon(log.parent)
    daemon.read("train", 3)
    append(copy := log.with_name("train.1.log"), log.read_text())
    append(log.with_name("train.7.log"), trl(1, 2) + collapsed(3, 4))
    daemon.read("train.7", 4)
    daemon.process.send_signal(signal.SIGSTOP)
    append(copy, trl(4, 6))  # as if the log had grown, unread, before it was copied
    log.write_text(trl(7, 8))
    daemon.process.send_signal(signal.SIGCONT)
    append(log.with_name("marker.log"), trl(1, 1))
    daemon.read("marker", 1)
    assert (daemon.read("train", 8)["attempts"], daemon.runs().keys()) == (1, {"train", "train.7", "marker"})


def test_the_owner_is_not_believed_through_a_proxy(start_daemon, log):
    daemon = start_daemon(log)
    proxied = {"X-Forwarded-For": "127.0.0.9"}
    secret = {"Authorization": f"Bearer {(daemon.state_dir / 'secret').read_text()}"}
    assert [daemon.get("/api/runs", headers)[0] for headers in ({}, proxied, proxied | secret)] == [200, 401, 200]


def test_the_daemons_own_wandb_key_is_masked_though_it_looks_like_a_commit(start_daemon, log):
    key = "0123456789abcdef" * 2 + "01234567"
    append(log, trl(1, 3) + TRACEBACK.rstrip() + f" {key}\n")
    daemon = start_daemon(log, env={"WANDB_API_KEY": key})
    eventually(lambda: daemon.runs().get("train", {}).get("incidents"))
    assert key not in daemon.get("/api/runs")[1]


def test_stdin_is_read_to_its_end_and_the_daemon_stays_up(start_daemon):
    daemon = start_daemon("-", stdin=subprocess.PIPE)
    daemon.process.stdin.write(trl(1, 3).encode())
    daemon.process.stdin.flush()
    daemon.read("stdin", 3)
    daemon.process.stdin.write(TRACEBACK.strip().encode())
    daemon.process.stdin.close()
    eventually(lambda: daemon.runs()["stdin"]["state"] == "crashed")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly_even_while_a_read_is_blocked(start_daemon, how):
    daemon = start_daemon("-", stdin=subprocess.PIPE)
    assert daemon.stop(how) == 0
    daemon.process.stdin.close()
    assert all(json.loads(line) for line in daemon.log_text().splitlines())


def test_a_file_name_that_is_not_utf8_breaks_nothing(start_daemon, tmp_path):
    append(tmp_path / os.fsdecode(b'caf\xe9 "x".log'), trl(1, 2))
    daemon = start_daemon(tmp_path)
    daemon.read('caf? "x"', 2)
    daemon.stop(), daemon.start()
    assert daemon.metric("rollwatch_train_records_total", run='caf? "x"') == 2
    assert daemon.json("/dashboard.json")["training_summary"]['caf? "x"']["steps"] == 2


def test_a_bad_line_is_counted_and_logged_once(start_daemon, log):
    append(log, trl(1, 1) + "{'loss': oops\n" * 3 + trl(2, 2))
    daemon = start_daemon(log)
    daemon.read("train", 2)
    assert daemon.metric("rollwatch_lines_skipped_total", reason="unparsable") == 3
    assert len(daemon.events("line_skipped")) == 1


def test_a_source_that_cannot_be_read_is_never_healthy(start_daemon, log):
    os.mkfifo(pipe := log.with_name("pipe.log"))
    daemon = start_daemon(log, pipe)
    eventually(lambda: daemon.metric("rollwatch_alert_firing", run="pipe", rule="unreadable"))
    assert daemon.runs()["pipe"]["health"] == "unknown"


def test_a_log_that_hung_before_we_started_is_a_stall(start_daemon, log):
    append(log, trl(1, 5))
    os.utime(log, (time.time() - 1800,) * 2)
    daemon = start_daemon(log)
    eventually(lambda: daemon.metric("rollwatch_alert_firing", rule="stall"))


def test_runs_past_the_limit_are_counted(start_daemon, tmp_path):
    for name in "abc":
        append(tmp_path / f"{name}.log", trl(1, 1))
    (config := tmp_path / "rollwatch.toml").write_text("limits.runs = 2")
    daemon = start_daemon(tmp_path, "--config", config)
    assert (len(daemon.runs()), daemon.metric("rollwatch_runs_refused")) == (2, 1)


def test_the_dashboard_file_keeps_foreign_keys_and_follows_the_run(start_daemon, tmp_path):
    log, output = tmp_path / "any-name.log", tmp_path / "dashboard.json"
    output.write_text('{"notes": ["mine"], "training_series": {"old": {"steps": []}}}')
    append(log, '{"message": "training_start", "role": "center", "phase": "grpo"}\n' + trl(1, 4))
    daemon = start_daemon(log, "--dashboard-json", output)
    eventually(lambda: "center_grpo" in output.read_text())
    append(log, trl(5, 6) + FINISHED)
    eventually(lambda: json.loads(output.read_text())["training_summary"]["center"]["steps"] == 6)
    for document in json.loads(output.read_text()), daemon.json("/dashboard.json"):
        assert document["notes"] == ["mine"]
        assert document["training_series"].keys() == {"old", "any-name", "center_grpo", "center"}
        assert [row["step"] for row in document["training_series"]["any-name"]["steps"]] == [1, 2, 3, 4, 5, 6]


def test_a_damaged_dashboard_file_is_reported_and_left_alone(start_daemon, log):
    (output := log.with_name("dashboard.json")).write_text('{"half": ')
    daemon = start_daemon(log, "--dashboard-json", output)
    eventually(lambda: daemon.events("dashboard_not_written"))
    assert (daemon.stop(), output.read_text()) == (0, '{"half": ')


def test_sighup_takes_a_new_config_and_refuses_a_bad_one(start_daemon, log):
    (config := log.with_name("rollwatch.toml")).write_text("")
    append(log, trl(1, 30) + collapsed(31, 35))
    append(other := log.with_name("other.log"), trl(1, 2))
    daemon = start_daemon(log, "--config", config)
    eventually(lambda: daemon.metric("rollwatch_alert_firing", rule="eos_collapse"))
    config.write_text("[rules.eos_colapse]")
    daemon.process.send_signal(signal.SIGHUP)
    assert "did you mean `eos_collapse`" in eventually(lambda: daemon.events("reload_failed"))[0]["error"]
    assert daemon.metric("rollwatch_alert_firing", rule="eos_collapse") == 1
    config.write_text(f"sources = ['{other}']\nrules.eos_collapse.enabled = false")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.read("other", 2)
    assert daemon.metric("rollwatch_alert_firing", rule="eos_collapse") == 0
    assert daemon.metric("rollwatch_train_records_total", run="train") == 35


def test_mistakes_at_start_get_one_clear_line(tmp_path, log):
    state = ["--state-dir", tmp_path / "state"]
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "Address already in use" in refused(log, *state, "--listen", f"127.0.0.1:{busy.getsockname()[1]}")
    log.touch()
    assert "Not a directory" in refused(log / "x.log", *state)
    assert "HOST:PORT" in refused(log, *state, "--listen", "9000")
    assert "needs a token" in refused(log, *state, "--listen", "0.0.0.0:0")
    assert "nothing to watch" in refused(*state)
    assert "s3cret" not in refused(log, *state, "--webhook", "hooks/s3cret")


def test_a_token_guards_everything_but_the_probes(start_daemon, log):
    daemon = start_daemon(log, env={"ROLLWATCH_TOKEN": "sesame"})
    for path in "/", "/metrics", "/api/runs", "/api/jobs", "/dashboard.json":
        assert daemon.get(path)[0] == daemon.get(path, {"Authorization": "Bearer wrong"})[0] == 401
        assert daemon.get(path, {"Authorization": "Bearer sesame"})[0] == 200
    assert daemon.get("/api/runs", {"Authorization": "Basic OnNlc2FtZQ=="})[0] == daemon.get("/healthz")[0] == 200
    assert rollwatch("status", "--url", daemon.url).returncode == 3
    assert rollwatch("status", "--url", daemon.url, env=os.environ | {"ROLLWATCH_TOKEN": "sesame"}).returncode == 0


def test_a_foreign_host_name_cannot_read_completions(start_daemon, log):
    assert start_daemon(log).get("/api/runs", {"Host": "rebound.example"})[0] == 403


def test_status_lists_the_worst_run_first(start_daemon, tmp_path):
    append(tmp_path / "a-fine.log", trl(1, 30))
    append(tmp_path / "z-broken.log", trl(1, 30) + collapsed(31, 35))
    daemon = start_daemon(tmp_path)
    daemon.read("a-fine", 30), daemon.read("z-broken", 35)
    shown = rollwatch("status", "--url", daemon.url).stdout
    assert shown.index("CRITICAL  z-broken") < shown.index("Answers collapsed") < shown.index("a-fine")


def test_the_demo_alerts_on_two_runs_and_cleans_up(tmp_path):
    command = [*ROLLWATCH, "demo", "--listen", "127.0.0.1:0", "--step-seconds", "0.02"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as demo:
        try:
            url = next(line.split()[-1] for line in demo.stdout if "/api/runs" in line)
            eventually(lambda: '"critical"' in (runs := http_get(url)[1]) and "whatever the prompt" in runs)
            assert {run["name"]: run["health"] for run in json.loads(http_get(url)[1])["runs"]} == {
                "collapsing": "critical",
                "gamed": "warning",
                "healthy": "ok",
            }
        finally:
            demo.send_signal(signal.SIGINT)
    assert (demo.returncode, list(tmp_path.iterdir())) == (0, [])


def test_a_link_made_while_its_log_is_empty_is_not_a_second_run(start_daemon, log):
    log.touch()
    daemon = start_daemon(log.parent)
    log.with_name("latest.log").symlink_to(log.name)
    log.with_name("loop.log").symlink_to("loop.log")
    append(log.with_name("marker.log"), trl(1, 1))
    daemon.read("marker", 1)
    assert daemon.runs().keys() == {"train", "marker"}


def test_a_run_whose_folder_was_renamed_is_followed_after_a_restart(start_daemon, tmp_path):
    (tmp_path / "x").mkdir()
    append(tmp_path / "x/train.log", trl(1, 5))
    daemon = start_daemon(tmp_path)
    daemon.read("x/train", 5), daemon.stop()
    (tmp_path / "x").rename(tmp_path / "y")
    append(tmp_path / "y/train.log", trl(6, 9))
    daemon.start()
    assert (daemon.read("x/train", 9)["train_records"], daemon.runs().keys()) == (9, {"x/train"})


def test_a_reload_that_drops_a_folder_keeps_a_file_named_in_it(start_daemon, log):
    append(log, trl(1, 5))
    (config := log.with_name("rollwatch.toml")).write_text(f"sources = ['{log.parent}', '{log}']")
    daemon = start_daemon("--config", config)
    daemon.read("train", 5)
    config.write_text(f"sources = ['{log}']")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.events("reloaded"))
    assert daemon.runs()["train"]["train_records"] == 5
