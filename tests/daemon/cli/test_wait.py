import json
import subprocess

import pytest

from tests.support.logs import FINISHED, TRACEBACK, collapsed, trl
from tests.support.processes import ROLLWATCH, rollwatch


@pytest.fixture(params=["alone", "with a daemon"])
def wait(request, tmp_path, start_daemon):
    """Waits on `tmp_path / "run.log"` while some text is added to it."""
    log = tmp_path / "run.log"
    log.write_text(trl(1, 30))
    options = []
    if request.param == "with a daemon":
        daemon = start_daemon(log)
        options = ["--state-dir", daemon.state_dir]

    def wait(*arguments, adding=""):
        command = [*ROLLWATCH, "wait", log, "--json", *options, *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as waiting:
            with log.open("a") as file:
                file.write(adding)
            answer = json.loads(waiting.communicate(timeout=120)[0])
        return waiting.returncode, answer["outcome"], answer["runs"][0], answer["cursor"]

    return wait


def test_it_tells_each_thing_once_and_goes_on_from_its_cursor(wait):
    status, outcome, run, cursor = wait("--timeout", "0")
    assert (status, outcome, run["step"], run["action"]) == (3, "timeout", 30, None)

    status, outcome, run, cursor = wait("--after", cursor, adding=collapsed(31, 37))
    assert (status, outcome, run["health"], run["action"]) == (1, "incident", "critical", "look")
    assert wait("--after", cursor, "--timeout", "1s")[:2] == (3, "timeout")

    status, outcome, run, cursor = wait("--after", cursor, adding=collapsed(38, 70))
    assert (status, outcome, run["action"]) == (1, "incident", "stop")

    assert wait("--after", cursor, adding=FINISHED)[:2] == (1, "ended")


def test_a_run_that_finishes_well_gives_0_however_often_it_is_asked(wait):
    status, outcome, run, cursor = wait(adding=FINISHED)
    assert (status, outcome, run["state"]) == (0, "finished", "finished")
    assert wait("--after", cursor)[:2] == (0, "finished")


def test_after_a_crash_it_waits_for_the_relaunch(wait):
    status, outcome, run, cursor = wait(adding=TRACEBACK)
    assert (status, outcome, run["rule"]) == (1, "incident", "crash")
    assert wait("--after", cursor, "--timeout", "0")[:2] == (3, "timeout")
    assert wait("--after", cursor, adding=trl(1, 40) + FINISHED)[:2] == (0, "finished")


def test_a_log_that_is_not_there_yet_is_waited_for(tmp_path):
    done = rollwatch("wait", tmp_path / "later.log", "--timeout", "1s")
    assert done.returncode == 3
    assert "No run has been found yet." in done.stdout


@pytest.mark.parametrize("option", ["--after=c123", "--after=x", "--timeout=soon"])
def test_a_bad_option_is_refused(tmp_path, option):
    done = rollwatch("wait", tmp_path, option)
    assert done.returncode == 2
    assert option.partition("=")[0] in done.stderr
