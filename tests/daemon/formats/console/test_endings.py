"""How launchers, schedulers and Python itself report a death, and what we say of it."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.logs import FINISHED, TRACEBACK, bar, judged, trl, verl

SLURM = "slurmstepd-n1: error: *** JOB 7 ON n1 {} ***\n"
CANCELLED = SLURM.format("CANCELLED AT 2026-01-01T00:00:00{}")
TORCHRUN = "E0611 11:27:37 api.py:869] failed (exitcode: {}) local_rank: 2 (pid: 3) of binary: python\n"
RAY_FAILED = (
    "Job 'nightly' failed\n---\nStatus message: Job entrypoint command failed with exit code {}, last available logs:\n"
)
RAY_WRAPPER = (
    'ray.exceptions.RayTaskError({}): ray::Runner.run() (pid=1)\n  File "/src/fit.py", line 9, in fit\n    go()\n'
)
ACCELERATE = """\
Traceback (most recent call last):
  File "/v/bin/accelerate", line 8, in <module>
    sys.exit(main())
  File "/v/lib/python3.11/site-packages/accelerate/commands/launch.py", line 823, in simple_launcher
    raise subprocess.CalledProcessError(returncode=process.returncode, cmd=cmd)
subprocess.CalledProcessError: Command '['python', 'train.py', '--hub_token', 'hunter2hunter2', {}'x']' {}.
""".format("'--flag', 'value', " * 200, "{}")
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"


def raised(error):
    return TRACEBACK.replace("KeyError: 'solution'", error.rstrip("\n"))


def in_worker(text):
    return textwrap.indent(text.replace("<module>", "step"), "(Worker pid=7) ")


def stderr_of(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))
    text = subprocess.run([sys.executable, "train.py"], cwd=folder, capture_output=True, text=True).stderr
    return text.replace(str(folder), "/work")


@pytest.mark.parametrize(
    ("ending", "cause", "advice"),
    [
        (raised(OOM), "cuda_oom", "batch size"),
        (raised("RuntimeError: NCCL Error 1: Cuda failure 2 'out of memory'"), "cuda_oom", "batch size"),
        (raised(RAY_WRAPPER.format("OutOfMemoryError") + OOM), "cuda_oom", "batch size"),
        (
            raised(RAY_WRAPPER.format("OutOfMemoryError") + "ray.exceptions.OutOfMemoryError: Task was killed"),
            "host_oom",
            "RAM",
        ),
        (raised("RuntimeError: DefaultCPUAllocator: can't allocate memory"), "host_oom", "RAM"),
        (raised("MemoryError"), "host_oom", "RAM"),
        (raised("OSError: [Errno 122] Disk quota exceeded"), "disk_full", "space"),
        (raised("RuntimeError: unable to write to file </torch_1_2>: No space left on device"), "shared_memory", "shm"),
        (raised("RuntimeError: CUDA error: uncorrectable ECC error encountered"), "gpu_fault", "another node"),
        (raised("ray.exceptions.ActorDiedError: The actor died unexpectedly"), "lost_worker", "worker's own log"),
        (raised("RuntimeError: DataLoader worker (pid 4) is killed by signal: Killed."), "killed", "host memory"),
        (raised("torch.distributed.api.SignalException: Process 9 got signal: 1"), "terminated", "terminal"),
        (CANCELLED.format(" DUE TO TIME LIMIT"), "time_limit", "longer"),
        (CANCELLED.format(" DUE TO PREEMPTION"), "preempted", "Resume"),
        (CANCELLED.format(" DUE TO JOB REQUEUE"), "requeued", "start it again"),
        (CANCELLED.format(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), "node_failure", "other nodes"),
        (CANCELLED.format(" DUE TO TASK FAILURE"), "unexplained", "other ranks"),
        (SLURM.format("FAILED (non-zero exit code or other failure mode)"), "unexplained", "other ranks"),
        ("srun: error: n2: task 1: Out Of Memory\n", "host_oom", "RAM"),
        ("srun: error: n2: tasks 0-3: Exited with exit code 139\n", "signal", "Native"),
        ("=>> PBS: job killed: walltime 3630 exceeded limit 3600\n", "time_limit", "longer"),
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.\n", "host_oom", "RAM"),
        ("mpirun noticed that process rank 3 with PID 5 on node n1 exited on signal 9 (Killed).\n", "killed", "host"),
        ("train.service: Main process exited, code=killed, status=9/KILL\n", "killed", "host memory"),
        ("terminate called after throwing an instance of 'x'\n  what():  std::bad_alloc\n", "host_oom", "RAM"),
        (ACCELERATE.format("died with <Signals.SIGKILL: 9>"), "killed", "host memory"),
        (ACCELERATE.format("returned non-zero exit status 1"), "unexplained", "other ranks"),
        (raised("subprocess.CalledProcessError: Command '['x']' died with <Signals.SIGSEGV: 11>."), "signal", "Native"),
        (raised("errors.ChildFailedError: \n  traceback : Signal 9 (SIGKILL) received by PID 3"), "killed", "host"),
        (RAY_FAILED.format(137), "killed", "host memory"),
        ("2026-01-01 00:00:00,1\tERR cli.py:74 -- Job 'nightly' failed\n", "unexplained", "other ranks"),
        # Several errors, of which one is the cause.
        (TORCHRUN.format(-9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n", "host_oom", "RAM"),
        (CANCELLED.format("") + CANCELLED.format(" DUE TO TIME LIMIT"), "time_limit", "longer"),
        (CANCELLED.format(" DUE TO TIME LIMIT") + raised(OOM) + TORCHRUN.format(-15), "time_limit", "longer"),
        (in_worker(TRACEBACK) + CANCELLED.format(" DUE TO PREEMPTION"), "preempted", "Resume"),
        (CANCELLED.format(" DUE TO TASK FAILURE") + "srun: error: n2: task 0: Terminated\n", "unexplained", "ranks"),
        (in_worker(raised(OOM)) + raised("vllm.EngineDeadError: see above") + RAY_FAILED.format(1), "cuda_oom", "GPU"),
        (raised("torch.distributed.DistBackendError: NCCL error") + raised(OOM), "cuda_oom", "batch size"),
        (TRACEBACK + ACCELERATE.format("returned non-zero exit status 1"), "exception", "traceback"),
        (TRACEBACK + CANCELLED.format(" DUE TO TIME LIMIT"), "exception", "traceback"),
        ("Killed\n" + TRACEBACK, "exception", "traceback"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_death_is_given_its_cause_and_advice_that_fits(ending, cause, advice):
    run = judged(trl(1, 5) + ending)
    (alert,) = run.alerts
    assert (run.state, run.crash.cause, alert.severity) == ("crashed", cause, "critical")
    assert advice in alert.advice
    assert "hunter2" not in repr(run)


@pytest.mark.parametrize(
    "ending",
    [
        CANCELLED.format("") + "srun: error: n1: task 0: Terminated\n",
        CANCELLED.format(" DUE to SIGNAL Terminated"),
        raised("torch.distributed.api.SignalException: Process 9 got signal: 15") + CANCELLED.format(""),
        raised("KeyboardInterrupt") + raised(OOM) + TORCHRUN.format(-9),
        "Job 'nightly' was stopped\n",
    ],
    ids=["scancel", "newer scancel", "torchrun first", "noise after Ctrl-C", "Ray"],
)
def test_a_run_that_its_owner_stopped_is_no_crash(ending):
    run = judged(trl(1, 5) + ending)
    assert (run.state, run.alerts) == ("stopped", [])


@pytest.mark.parametrize(
    "cleaning",
    [
        "Killed\n" + raised("areal.utils.launcher.JobException: Job a:trainer JobState.COMPLETED at node local"),
        "run.sh: line 9: 42 Killed      vllm serve model\n",
        "srun: error: n2: task 0: Terminated\n",
        TORCHRUN.format(-15),
    ],
    ids=["AReaL", "shell", "srun", "torchrun"],
)
def test_a_launchers_clean_up_after_a_normal_end_is_no_crash(cleaning):
    run = judged(trl(1, 5) + FINISHED + cleaning)
    assert (run.state, run.health, run.alerts) == ("finished", "ok", [])


@pytest.mark.parametrize(
    "log",
    [
        "".join(map(verl, range(1, 31))),
        trl(1, 30),
        "Total training steps: 9\n" + verl(1) + "local_global_step_folder: out/global_step_2\n" + verl(2),
        "***** Running training *****\n" + bar(0, 100) + "\n" + trl(1, 2),
    ],
    ids=["verl", "TRL", "a banner and a save", "a bar"],
)
def test_rays_reprint_of_the_last_lines_is_no_restart(log):
    before, failure = judged(log), RAY_FAILED.format(1) + "\n".join(log.split("\n")[-11:])
    run = judged(log + failure)
    assert (run.state, run.attempts, run.train_records) == ("crashed", 1, before.train_records)
    assert run.checkpoints == before.checkpoints
    again = judged(log + failure + "Job 'again' submitted successfully\n" + log)
    assert (again.state, again.attempts, again.train_records) == ("running", 2, 2 * before.train_records)


def test_a_rerun_straight_after_rays_reprint_loses_no_record():
    log = "".join(map(verl, range(1, 6)))
    assert judged(log + RAY_FAILED.format(1) + log + log).train_records == 10


@pytest.mark.parametrize("log", [verl(1) + verl(2), "{'loss': 0.5, 'epoch': 0.1}\n"], ids=["steps", "no steps"])
def test_ray_says_when_a_trainer_with_no_end_of_its_own_has_finished(log):
    assert judged(log + "Job 'nightly' succeeded\n").state == "finished"


def test_an_exception_group_is_blamed_on_what_it_holds(tmp_path):
    source = """
        import asyncio
        async def score(): raise OSError(28, "No space left on device")
        async def rollouts():
            async with asyncio.TaskGroup() as group: group.create_task(score())
        async def main():
            async with asyncio.TaskGroup() as group: group.create_task(rollouts())
        asyncio.run(main())
    """
    group = stderr_of(tmp_path, source)
    for prefix in "", "[rank1]: ", "2026-01-01T00:00:00.1Z ":
        crash = judged(trl(1, 5) + textwrap.indent(group, prefix)).crash
        assert (crash.cause, crash.where) == ("disk_full", "train.py:3")


def test_a_thread_that_dies_is_a_doubt_until_training_goes_on(tmp_path):
    source = """
        import threading
        def consume():
            try: {}["answer"]
            except KeyError: raise RuntimeError("no trajectory")
        threading.Thread(target=consume).start()
    """
    log = bar(5, 100) + "\n" + trl(1, 5) + stderr_of(tmp_path, source)
    run = judged(log)
    assert (run.state, run.health, run.alerts, run.eta_seconds) == ("running", "unknown", [], None)
    assert run.verdict.startswith("A thread or child process died")
    assert judged(log + trl(6, 6)).health == "ok"


def test_an_error_that_training_has_outlived_before_is_no_doubt():
    log = verl(1) + in_worker(TRACEBACK) + verl(2) + in_worker(TRACEBACK)
    assert judged(log).health == "ok"
    assert judged(log + in_worker(raised("ConnectionError: refused"))).health == "unknown"


@pytest.mark.parametrize("error", ["MemoryError", "ValueError: no action in 'CUDA out of memory'"])
def test_what_a_model_wrote_or_ran_is_no_grave_error(error):
    assert judged(verl(1) + in_worker(raised(error))).alerts == []


def test_a_traceback_that_powershell_has_wrapped_and_interrupted_is_read_whole():
    lines = [
        "python.exe : Traceback (most recent call last):",
        "At line:1 char:1",
        "+ python train.py 2>&1 | tee train.log",
        "    + CategoryInfo          : NotSpecified: (Traceback (most recent call last) ",
        "   ::String) [], RemoteException",
        "    + FullyQualifiedErrorId : NativeCommandError",
        " ",
        '  File "C:\\Users\\someone\\Documents\\experiments\\reasoning\\second-attempt\\scripts\\tr',
        'ain.py", line 86, in <module>',
        "    trainer.train()",
        trl(6, 6).strip(),
        '  File "C:\\Users\\someone\\Documents\\experiments\\reasoning\\rewards.py", line ',
        "12, in accuracy",
        "    return score(row)",
        "RuntimeError: the sampler could not begin, and reported this: CUDA error: out ",
        "of memory",
    ]
    run = judged((trl(1, 5) + "\r\n".join(lines) + "\r\n").encode("utf-16") + "\n".encode("utf-16-le"))
    assert (run.state, run.crash.cause, run.crash.where) == ("crashed", "cuda_oom", "rewards.py:12")
    assert run.crash.error.endswith("CUDA error: out of memory")
    assert 'scripts\\train.py", line 86' in run.crash.traceback


def test_a_crash_carries_both_ends_of_a_long_traceback():
    frames = "".join(f'  File "/work/deep.py", line {number}, in call\n    call()\n' for number in range(300))
    lines = judged(trl(1, 5) + raised(frames + "RecursionError: too deep")).crash.traceback.splitlines()
    assert lines[:3] == TRACEBACK.splitlines()[:3]
    assert (len(lines), lines[-1], lines[-3]) == (40, "RecursionError: too deep", frames.splitlines()[-2])


@pytest.mark.parametrize("loop", ["Ha", "a.", " ", "[", "0", "+ ", "| ", "x : ", "Error(", "E1 ", '  File "'])
@pytest.mark.parametrize("times", [40, 200_000])
def test_looping_output_after_a_cut_off_traceback_is_read_in_linear_time(loop, times):
    cut_off = 'Traceback (most recent call last):\n  File "<string>", line 3, in solve\n... (output truncated)\n'
    starts = ("", "ValueError: ", "Saving model checkpoint to ", "slurmstepd: error: *** JOB ")
    looping = "".join(f"{cut_off}{start}{loop * times}!\n" for start in starts)
    run = judged(trl(1, 10) + looping + trl(11, 20))
    assert (run.train_records, run.alerts) == (20, [])
