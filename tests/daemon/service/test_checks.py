"""A check from the config to its webhook, its job and a gate."""

import json

from tests.support.logs import FINISHED, append, trl
from tests.support.processes import eventually, rollwatch

CHECK = "[[check]]\nname = 'tools'\nkey = 'tool_success'\nbelow = 0.5\nrecords = 10\n"


def test_a_check_is_announced_and_starts_its_job(tmp_path, start_daemon, receiver):
    config, log = tmp_path / "rollwatch.toml", tmp_path / "agent.log"
    job = "[[job]]\nname = 'say'\non = 'alert'\nrules = ['tools']\ncommand = ['echo', '{rule}']\n"
    config.write_text(f"metrics.keys = ['tool_*']\n{CHECK}{job}")
    log.write_text(trl(1, 30, tool_success=0.9) + trl(31, 35, tool_success=0.2))
    daemon = start_daemon(log, "--config", config, "--webhook", receiver.url)
    daemon.read("agent", 35)
    daemon.stop()
    daemon.start()
    assert eventually(lambda: daemon.metric("rollwatch_value", run="agent", key="tool_success")) == 0.2

    append(log, trl(36, 40, tool_success=0.2))
    [note] = receiver.firing(1)
    assert (note["run"], note["rule"], note["severity"]) == ("agent", "tools", "warning")
    assert "tool_success is below 0.5, at 0.2 where it had been 0.9, from about step 31." in note["message"]
    assert eventually(lambda: daemon.jobs("ok"))[0]["output"].strip() == "tools"

    append(log, trl(41, 50, tool_success=0.9))
    eventually(lambda: receiver.received[-1]["status"] == "resolved")


def test_a_gate_demands_a_final_reward_and_fails_on_a_typo(tmp_path):
    (log := tmp_path / "train.log").write_text(trl(1, 30) + FINISHED)

    def gate(key, least):
        (config := tmp_path / "gate.toml").write_text(
            f"check = [{{name='end', key='{key}', below={least}, final=true}}]"
        )
        done = rollwatch("report", log, "--config", config, "--json", "--fail-on", "warning")
        return done.returncode, json.loads(done.stdout)["runs"][0]["verdict"]

    assert gate("reward", 0.5)[0] == 0
    assert gate("reward", 1.5)[0] == 1
    status, verdict = gate("rewrad", 0.5)
    assert status == 1
    assert "rewrad was never logged. The nearest name" in verdict


def test_the_list_of_rules_has_each_check_once(tmp_path):
    (config := tmp_path / "rollwatch.toml").write_text(f"{CHECK}[[override]]\nruns = 'a'\nrules.tools.below = 0.25")
    listed = json.loads(rollwatch("rules", "--config", config, "--run", "a", "--json").stdout)["rules"]
    assert [(rule["fires_when"], rule["needs"]) for rule in listed if rule["name"] == "tools"] == [
        ("tool_success is below 0.25 for 10 values in a row.", ["tool_success"])
    ]
    assert "below = 0.5" in rollwatch("rules", "--config", config).stdout
