import pytest

from rollwatch.processors.events import StopRequested, Unreadable
from tests.support.files import event_file, training
from tests.support.logs import FINISHED, TRACEBACK, Watch, bar, collapsed, judged, trl, verl

WIPE = "\r" + " " * 50 + "\r"
WORKER_TRACEBACK = """\
(Worker pid=7) Traceback (most recent call last):
(Worker pid=7)   File "/work/env.py", line 450, in step
(Worker pid=7) ValueError: no action found
"""


def steps_of(text):
    return [step for step, _ in judged(text).detail.series["reward"]]


def test_steps_come_from_the_bar_when_stdout_is_not_buffered():
    text = "".join(bar(5 * n, 100) + WIPE + trl(n, n) + bar(5 * n, 100) for n in (1, 2, 3))
    assert steps_of(text) == [5, 10, 15]
    assert judged(text).step_estimated


def test_steps_are_right_when_the_dicts_arrive_long_after_their_bars():
    bars = "".join(bar(n, 100) + (WIPE + bar(n, 100)) * (n % 20 == 0) for n in range(70))
    assert steps_of(bars + "\n" + trl(1, 3)) == [20, 40, 60]


def test_steps_catch_up_with_a_resumed_bar_that_is_never_wiped():
    assert steps_of(bar(0, 100) + "".join(bar(n, 100) + "\n" + trl(n, n) for n in range(51, 55)))[1:] == [52, 53, 54]


def test_an_evaluation_bar_is_not_the_training_bar():
    run = judged(bar(0, 100) + bar(10, 100, seconds=2) + trl(1, 1) + bar(0, 3) + bar(3, 3))
    assert (run.total_steps, run.attempts, run.eta_seconds) == (100, 1, 180)


@pytest.mark.parametrize(
    ("banner", "steps"),
    [
        ("", [50, 100]),
        ("max_steps is given, it will override\n", [1, 2]),
        ("max_steps is given, it will override\n  Num update steps per epoch = 600\n", [60, 120]),
    ],
)
def test_steps_follow_the_epoch_where_the_banner_gives_the_plan(banner, steps):
    plan = "  Num Epochs = 2\n  Total optimization steps = 1,000\n"
    assert steps_of(banner + plan + trl(1, 2, epoch=lambda n: n / 10)) == steps


@pytest.mark.parametrize(
    "text",
    [
        trl(1, 9) + trl(5, 12),
        verl(8) + verl(9) + verl(5),
        trl(1, 3) + FINISHED + trl(1, 3),
        trl(1, 3) + "***** Running training *****\n" + trl(4, 5),
    ],
    ids=["epoch rewinds", "step rewinds", "rerun", "banner"],
)
def test_a_restart_is_a_new_attempt(text):
    run = judged(text)
    assert (run.attempts, run.state, run.alerts) == (2, "running", [])


def test_verl_ends_at_its_last_step():
    assert judged("Total training steps: 2\n" + verl(1) + verl(2)).state == "finished"


def test_a_fatal_error_names_the_kind_the_rank_and_the_line():
    oom = TRACEBACK.replace(
        "KeyError: 'solution'", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"
    )
    run = judged(trl(1, 5) + "".join(f"[rank3]: {line}\n" for line in oom.splitlines()))
    assert (run.state, run.health) == ("crashed", "critical")
    assert run.verdict.startswith("The run ran out of GPU memory on rank 3 at rewards.py:12: torch.OutOfMemoryError")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("[rank1]:[E611 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: x", "NCCL"),
        ("E0611 11:27:37 api.py:869] failed (exitcode: -9) local_rank: 2 (pid: 3)", "on rank 2: SIGKILL"),
        ("ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -9) local_rank: 0", "SIGKILL"),
        (
            "[2026-01-01 00:00:00,1] [ERROR] [launch.py:321:sigkill_handler] ['python', 'hunter2'] exits with return code = -9",
            "SIGKILL",
        ),
        (
            "[2026-01-01T00:00:00.1] error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***",
            "PREEMPTION",
        ),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "TIME LIMIT"),
        (
            "run.sh: line 9: 4242 Segmentation fault      (core dumped) python train.py --token hunter2",
            "Segmentation fault.",
        ),
    ],
)
def test_launchers_and_shells_report_a_death(line, says):
    verdict = judged(trl(1, 5) + line + "\n").verdict
    assert says in verdict
    assert "hunter2" not in verdict


@pytest.mark.parametrize(
    "error", ["StopIteration", "_queue.Empty", "socket.timeout: timed out", "torch._dynamo.exc.Unsupported: x"]
)
def test_an_exception_of_any_name_is_a_crash(error):
    assert error in judged(trl(1, 5) + TRACEBACK.replace("KeyError: 'solution'", error)).verdict


def test_an_optional_import_that_fails_pages_nobody():
    watch = Watch(TRACEBACK.replace("KeyError: 'solution'", "ModuleNotFoundError: No module named 'flash_attn'"))
    assert watch.wait(60).write(trl(1, 3)).end().run.alerts == []


def test_a_crash_is_called_once_the_log_falls_silent():
    watch = Watch(trl(1, 5) + TRACEBACK)
    assert watch.wait(1).firing == {}
    assert watch.wait(3).firing == {"crash": "critical"}
    assert watch.wait(5000).firing == {"crash": "critical"}


def test_dicts_flushed_after_the_traceback_do_not_undo_a_crash():
    assert judged(trl(1, 5) + TRACEBACK + trl(6, 12)).state == "crashed"


@pytest.mark.parametrize(
    "text",
    [
        trl(1, 5) + TRACEBACK + trl(6, 60),
        verl(1) + WORKER_TRACEBACK + verl(2),
        verl(1) + WORKER_TRACEBACK,
        verl(1) + TRACEBACK + verl(2),
        trl(1, 5) + "torch.OutOfMemoryError: CUDA out of memory.\n" + trl(6, 7),
        trl(1, 5) + TRACEBACK.replace("/work/train.py", "<string>") + trl(6, 6),
        trl(1, 5)
        + FINISHED
        + "Exception ignored in: <function X.__del__>\n"
        + TRACEBACK.replace("<module>", "__del__"),
    ],
    ids=["outlived", "worker", "worker at the end", "own steps", "handled OOM", "sandbox", "shutdown"],
)
def test_a_handled_error_is_no_crash(text):
    assert judged(text).alerts == []


def test_shutdown_noise_does_not_replace_the_cause():
    noise = "Exception ignored in: x\n" + TRACEBACK.replace("<module>", "__del__").replace("KeyError", "AttributeError")
    assert "KeyError" in judged(trl(1, 5) + TRACEBACK + noise).verdict


def test_ctrl_c_is_no_failure():
    run = judged(trl(1, 5) + TRACEBACK.replace("KeyError: 'solution'", "KeyboardInterrupt"))
    assert (run.state, run.alerts) == ("stopped", [])


def test_a_script_that_dies_after_training_is_a_warning():
    run = judged(trl(1, 5) + FINISHED + TRACEBACK)
    assert (run.state, [(one.rule, one.severity) for one in run.alerts]) == ("finished", [("crash", "warning")])


def test_a_restart_closes_a_crash():
    run = judged(trl(1, 5) + TRACEBACK + "***** Running training *****\n" + trl(1, 3))
    assert ([one.ending for one in run.incidents], run.health) == (["run_restarted"], "ok")


def paced(seconds, steps=6):
    watch = Watch()
    for step in range(1, steps + 1):
        watch.write(trl(step, step), after_seconds=seconds)
    return watch


def test_a_stall_fires_after_ten_minutes_and_resolves_on_progress():
    watch = paced(10)
    assert watch.wait(590).firing == {}
    assert watch.wait(20).firing == {"stall": "critical"}
    assert watch.write(trl(7, 7)).firing == {}


def test_a_stall_in_a_file_that_shows_no_end_says_that_the_job_may_have_finished():
    watches = Watch(event_file(training(6))), paced(10)
    assert ["may have finished" in one.wait(700).run.alerts[0].advice for one in watches] == [True, False]


def test_a_slow_run_gets_five_of_its_own_gaps():
    watch = paced(400)
    assert watch.wait(1900).firing == {}
    assert watch.wait(200).firing == {"stall": "critical"}


def test_a_run_gets_twice_its_longest_pause():
    watch = paced(10).write(trl(7, 7), after_seconds=500).write(trl(8, 8), after_seconds=10)
    assert watch.wait(900).firing == {}
    assert watch.wait(200).firing == {"stall": "critical"}


def test_a_moving_bar_is_progress():
    watch = paced(10)
    for done in range(1, 9):
        assert watch.write(bar(done, 50).replace("\r", "\rEval: ") + "\n").wait(500).firing == {}


def test_buffered_stdout_is_allowed_for_before_its_pace_is_known():
    assert Watch(trl(1, 15, step_time=100.0)).wait(1600).firing == {}


def test_there_is_no_stall_after_a_normal_end_or_before_training():
    assert Watch(trl(1, 5) + FINISHED).wait(1e5).firing == Watch("loading\n").wait(1e5).firing == {}


def test_a_log_that_grows_with_no_records_is_unreadable_until_it_has_one():
    watch = Watch("hello\n")
    assert (watch.run.health, watch.firing) == ("unknown", {})
    assert watch.write("still here\n", after_seconds=1300).wait(1).firing == {"unreadable": "warning"}
    assert watch.write(trl(1, 1)).firing == {}


def test_the_last_checkpoint_is_the_one_before_the_onset():
    saves = [f"Saving model checkpoint to out/checkpoint-{step}\n" for step in (20, 31)]
    (incident,) = judged(
        trl(1, 20) + saves[0] + trl(21, 30) + trl(31, 31, length=30.0) + saves[1] + collapsed(32, 40)
    ).incidents
    assert (incident.onset_step, incident.checkpoint.path) == (31, "out/checkpoint-20")


def asked_to_stop(watch, **request):
    for ended_at in None, watch.now:
        watch.pipeline.state.run.life.note_stop_request(StopRequested(watch.now, "stop", ended_at=ended_at, **request))
    return watch


@pytest.mark.parametrize("is_certain", [True, False])
@pytest.mark.parametrize("last_words", ["", "srun: error: n1: task 0: Terminated\n"])
def test_a_run_that_our_own_job_stopped_pages_nobody(is_certain, last_words):
    watch = asked_to_stop(paced(10), is_certain=is_certain).write(last_words, after_seconds=1)
    run = watch.wait(300).wait(305).wait(5000).run
    assert (run.state, run.alerts) == ("stopped", [])


def test_a_stop_that_failed_or_was_outlived_excuses_nothing():
    failed = asked_to_stop(asked_to_stop(paced(10), is_certain=True), is_certain=True, has_failed=True)
    outlived = asked_to_stop(paced(10), is_certain=True).write(trl(7, 7), after_seconds=40)
    assert failed.wait(700).firing == outlived.wait(700).firing == {"stall": "critical"}


def test_a_job_that_may_be_no_stop_excuses_neither_an_exception_nor_the_stall_that_started_it():
    assert asked_to_stop(paced(10), is_certain=False).write(TRACEBACK, 1).wait(5).firing == {"crash": "critical"}
    assert asked_to_stop(paced(10).wait(700), is_certain=False).wait(5000).firing == {"stall": "critical"}


def test_a_bar_within_each_step_is_not_the_runs_total():
    assert judged("".join(verl(step) + bar(1, 8) + bar(8, 8) + "\n" for step in range(1, 13))).total_steps is None


def test_a_file_that_we_give_up_on_midway_is_not_ok_unless_records_follow():
    assert "never closes" in judged('step,reward\n1,1\n2,1\n3,"1\n4,1\n').verdict
    watch = Watch(trl(1, 5))
    watch.pipeline.apply(Unreadable("A row is torn. Mend it."))
    assert watch.write(trl(6, 6)).end().run.alerts == []


def test_a_death_before_the_first_record_ends_an_attempt():
    run = judged(bar(0, 99) + bar(1, 99) + "\n" + TRACEBACK + bar(0, 99) + bar(1, 99) + "\n")
    assert (run.attempts, run.crash) == (2, None)
