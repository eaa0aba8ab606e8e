"""A limit on file size makes the daemon's writes fail as on a full disk, and leaves the test's own alone."""

import resource
import sys

import pytest

from tests.support.logs import append, collapsed, trl
from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")


def fill_disk(daemon):
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))


def free_disk(daemon):
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


@pytest.fixture(params=[0, 30], ids=["never saved", "saved before"])
def daemon(request, start_daemon, tmp_path, receiver):
    """A daemon whose run collapses while its disk is full."""
    daemon, records_saved = start_daemon(log := tmp_path / "train.log", "--webhook", receiver.url), request.param
    if records_saved:
        append(log, trl(1, records_saved))
        daemon.read("train", records_saved)
        daemon.stop(), daemon.start()
    fill_disk(daemon)
    append(log, trl(records_saved + 1, 30) + collapsed(31, 40))
    return daemon


def test_it_shows_still_notifies_and_is_made_up_for(daemon, tmp_path, receiver):
    daemon.read("train", 40)
    eventually(lambda: daemon.get("/readyz")[0] == 503 and receiver.received and daemon.events("commit_failed"))
    eventually(lambda: daemon.metric("rollwatch_outbox_depth") == 0)
    assert daemon.metric("rollwatch_commit_failures_total") >= 1
    free_disk(daemon)
    eventually(lambda: daemon.get("/readyz")[0] == 200)
    daemon.kill(), (tmp_path / "train.log").unlink(), daemon.start()
    assert daemon.runs()["train"]["train_records"] == 40
    assert len({note["id"] for note in receiver.received}) == 1


def test_after_a_kill_what_was_not_saved_is_repeated_under_its_id(daemon, receiver):
    receiver.firing(1)
    daemon.kill(), daemon.start()
    first, repeat = receiver.firing(2)
    assert (first["id"], first["incident"]) == (repeat["id"], repeat["incident"])
    assert daemon.read("train", 40)["train_records"] == 40


def test_an_incident_that_was_sent_and_lost_does_not_pass_its_id_to_another(start_daemon, tmp_path, receiver):
    """A receiver that drops repeats would drop the second."""
    (config := tmp_path / "rollwatch.toml").write_text("rules.stall.seconds = 0.1")
    daemon = start_daemon(log := tmp_path / "train.log", "--webhook", receiver.url, "--config", config)
    fill_disk(daemon)
    append(log, trl(1, 30))
    receiver.firing(1)
    daemon.kill(), config.write_text(""), append(log, collapsed(31, 40)), daemon.start()
    lost, other = receiver.firing(2)
    assert (lost["rule"], other["rule"]) == ("stall", "eos_collapse")
    assert lost["id"] != other["id"]
