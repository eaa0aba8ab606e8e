"""What an incident asks for. A wrong `stop` costs a night's training, so most of these must only say `look`."""

import json
import math

import pytest

from rollwatch.daemon.config.settings import Config
from tests.support.logs import FINISHED, TRACEBACK, Watch, collapsed, trl

DEAD = {"accuracy": 0.0, "format": 0.0}
SLURM = "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2027-01-01T10:00:00{} ***\n"


def actions(log, config=None):
    return [one.action for one in Watch(log, config).end().run.incidents]


def died_of(error):
    return trl(1, 30) + TRACEBACK.replace("KeyError: 'solution'", error)


@pytest.mark.parametrize(
    "fault", [DEAD, {"accuracy": 0.0}, {"length": 1.0, **DEAD}, {"grad_norm": math.nan}, {"reward": None}]
)
def test_a_fault_that_leaves_nothing_to_learn_asks_for_a_stop_once_it_has_lasted(fault):
    watch = Watch(trl(1, 60) + trl(61, 65, **fault))
    assert [(one.severity, one.action) for one in watch.run.incidents] == [("critical", "look")]
    revision = watch.write(trl(66, 69, **fault)).run.incidents[0].revision
    (incident,) = watch.write(trl(70, 80, **fault)).restart().run.incidents
    assert (incident.action, incident.revision) == ("stop", revision)  # which pages nobody again


def test_a_grader_that_comes_back_is_never_a_stop():
    outages = "".join(trl(start, start + 39) + trl(start + 40, start + 49, **DEAD) for start in (1, 51, 101))
    assert set(actions(outages + trl(151, 200))) == {"look"}


def test_a_stop_stays_on_record_after_a_recovery():
    assert actions(trl(1, 60) + collapsed(61, 90) + trl(91, 200)) == ["stop"]


def test_a_reward_that_was_never_paid_is_given_longer():
    cold = {"tied": 1.0, "reward_std": 0.0, "grad_norm": 0.0, "loss": 0.0, **DEAD}
    assert actions(trl(1, 40, **cold)) == ["look"]
    assert actions(trl(1, 90, **cold)) == ["stop"]


@pytest.mark.parametrize(
    "fault", [{"format": None, "reward": lambda step: 1 + step % 3 / 100}, {"length": 512.0, "truncated": 1.0}]
)
def test_a_run_that_may_still_learn_is_not_stopped(fault):
    (incident,) = Watch(trl(1, 60) + trl(61, 200, **fault)).run.incidents
    assert (incident.severity, incident.action) == ("critical", "look")


def test_one_dead_source_is_not_a_stop():
    def row(step):
        maths, code = 0.5 + step % 5 / 50, (0.4 + step % 4 / 50) * (step <= 60)
        return {"step": step, "reward": 0.6 + step % 3 / 50, "env/math/reward": maths, "env/code/reward": code}

    (incident,) = Watch("".join(json.dumps(row(step)) + "\n" for step in range(1, 160))).run.incidents
    assert (incident.rule, incident.severity, incident.action) == ("reward_zero", "critical", "look")


def test_a_rule_that_its_owner_has_made_a_warning_never_stops_a_run():
    config = Config(rules={"non_finite": {"severity": "warning"}})
    assert actions(trl(1, 60) + trl(61, 99, grad_norm=math.nan), config) == ["look"]


@pytest.mark.parametrize(
    ("log", "action"),
    [
        (died_of("torch.distributed.DistBackendError: NCCL error: remote process exited"), "restart"),
        (died_of("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue"), "restart"),
        (trl(1, 30) + SLURM.format(" DUE TO PREEMPTION"), "restart"),
        (trl(1, 30) + SLURM.format(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), "restart"),
        (trl(1, 30) + SLURM.format(" DUE TO JOB REQUEUE"), "look"),
        (died_of("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"), "look"),
        (trl(1, 30) + TRACEBACK, "look"),
        (trl(1, 30) + FINISHED + died_of("RuntimeError: NCCL error: unhandled").split("}\n")[-1], "look"),
    ],
    ids=["nccl", "engine", "preempted", "node", "requeued", "memory", "bug", "after the end"],
)
def test_only_a_death_that_a_relaunch_can_cure_asks_for_a_restart(log, action):
    assert actions(log) == [action]


def test_a_hang_asks_for_a_restart():
    watch = Watch()
    for step in range(1, 20):
        watch.write(trl(step, step), after_seconds=5)
    assert [(one.rule, one.action) for one in watch.wait(700).run.incidents] == [("stall", "restart")]
