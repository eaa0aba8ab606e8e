"""A recorded run is finished only on evidence, however its processes end."""

import multiprocessing

import pytest

from tests.api.test_recording import only_run

TRAIN = """
import multiprocessing, os, signal, subprocess, sys, threading, rollwatch

def train(then="", key="loss", last=20):
    for step in range(1, last + 1):
        rollwatch.log({key: 1 / step}, step=step)
    exec(then)

def caught(then):
    try:
        train("raise ValueError('no reward server')")
    except ValueError:
        exec(then)

def interrupted():
    try:
        train()
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        pass

def in_a_process(method, target, *arguments):
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start(), process.join()
"""
START_METHODS = multiprocessing.get_all_start_methods()


def main(code):
    return f"if __name__ == '__main__':\n    {code}"


@pytest.mark.parametrize(
    ("code", "status", "state"),
    [
        ("train()", 0, "finished"),
        ("train('sys.exit()')", 0, "finished"),
        ("sys.exit(train())", 0, "finished"),
        ("raise SystemExit(train())", 0, "finished"),
        ("caught('pass')", 0, "finished"),
        ("train('try: sys.exit(2)\\nexcept SystemExit: pass')", 0, "finished"),
        ("caught('sys.exit(1)')", 1, "crashed"),
        ("caught('raise SystemExit(16)')", 16, "crashed"),
        ("caught('exit(1)')", 1, "crashed"),
        ("train('sys.exit(\"no data\")')", 1, "crashed"),
        ("sys.exit(train() or 3)", 3, "crashed"),
        ("train('try: sys.exit(0)\\nfinally: raise SystemExit(1)')", 1, "crashed"),
        ("signal.signal(15, lambda *_: sys.exit(0)); train('signal.raise_signal(15)')", 0, "crashed"),
        ("signal.signal(15, lambda *_: None); train('signal.raise_signal(15); train(last=1)')", 0, "crashed"),
        ("signal.signal(2, lambda *_: None); train('signal.raise_signal(2)')", 0, "stopped"),
        ("signal.signal(10, lambda *_: None); train('signal.raise_signal(10); train(last=200)')", 0, "finished"),
        ("rollwatch.log({'loss': 0.5}, step=30, total_steps=100)", 0, "stopped"),
        ("rollwatch.log({'loss': 0.5}, step=99, total_steps=100)", 0, "finished"),
        ("threading.Thread(target=train, args=['1 / 0']).start()", 0, "crashed"),
        ("threading.Thread(target=train).start()", 0, "finished"),
        ("interrupted()", 0, "stopped"),
        ("caught('os._exit(1)')", 1, "running"),
    ],
)
def test_a_script_has_finished_only_if_it_succeeds(run_script, tmp_path, code, status, state):
    done = run_script(TRAIN, main(code))
    assert (done.returncode, done.stdout, only_run(tmp_path)["state"]) == (status, "", state)


def test_an_error_that_is_caught_on_the_way_out_is_named(run_script, tmp_path):
    run_script(TRAIN, main("caught('sys.exit(1)')"))
    assert only_run(tmp_path)["crash"]["error"] == "ValueError: no reward server"


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize(
    ("target", "state", "error"),
    [
        ("train", "finished", None),
        ("train, 'raise ValueError(7)'", "crashed", "ValueError: 7"),
        ("caught, 'sys.exit(1)'", "crashed", "ValueError: no reward server"),
        ("interrupted", "stopped", None),
    ],
)
def test_training_in_a_child_process_ends_as_that_child_does(run_script, tmp_path, method, target, state, error):
    run_script(TRAIN, main(f"in_a_process({method!r}, {target})"))
    run = only_run(tmp_path)
    assert (run["state"], run.get("crash", {}).get("error")) == (state, error)


@pytest.mark.parametrize(("then", "state"), [("", "finished"), ("os.kill(os.getpid(), 9)", "crashed")])
def test_the_last_worker_to_leave_does_not_finish_a_run_whose_trainer_was_killed(run_script, tmp_path, then, state):
    code = f"""
joined, gone = multiprocessing.Event(), multiprocessing.Event()
evaluator = multiprocessing.Process(target=train, args=["joined.set(); gone.wait()", "eval_loss", 1])
evaluator.start(), joined.wait(), in_a_process("fork", train, {then!r}), gone.set()
"""
    run_script(TRAIN, "multiprocessing.set_start_method('fork')", code)
    assert only_run(tmp_path)["state"] == state


def test_a_pools_worker_outlives_its_task_and_so_proves_nothing(run_script, tmp_path):
    pool = "from concurrent.futures import ProcessPoolExecutor as Pool; "
    run_script(TRAIN, main(pool + "Pool(1, multiprocessing.get_context('spawn')).submit(train, '1 / 0').result()"))
    assert (only_run(tmp_path)["train_records"], only_run(tmp_path)["state"]) == (20, "running")


def test_what_is_logged_after_the_last_step_is_no_new_attempt(run_script, tmp_path):
    loop = "[rollwatch.log({'loss': 1 / n}, step=n, total_steps=100) for n in range(8, 110, 8)]"
    run_script(TRAIN, main(f"{loop}; rollwatch.log({{'eval_loss': 0.4}}); os._exit(0)"))
    assert (only_run(tmp_path)["state"], only_run(tmp_path)["attempts"]) == ("finished", 1)


def test_the_last_step_is_evidence_wherever_it_is_logged(run_script, tmp_path):
    loop = "[rollwatch.log({key: 0.5}, step=n, total_steps=9) for n in range(1, 10) for key in ('loss', 'reward')]"
    run_script(TRAIN, main(f"{loop}; os._exit(1)"))
    run = only_run(tmp_path)
    assert (run["state"], run["attempts"], run["train_records"], run["total_steps"]) == ("finished", 1, 9, 9)


@pytest.mark.parametrize(
    "worker",
    [
        *(f"in_a_process({method!r}, train, THEN, 'reward', 10)" for method in START_METHODS),
        "subprocess.run([sys.executable, '-c', f'import train; train.train({THEN!r}, \"reward\", 10)'])",
    ],
)
@pytest.mark.parametrize("then", ["", "1 / 0"])
def test_a_worker_that_also_logs_neither_restarts_nor_ends_the_run(run_script, tmp_path, worker, then):
    more = "[rollwatch.log({'loss': 0.01}, step=step) for step in range(21, 31)]"
    run_script(TRAIN, f"THEN = {then!r}", main(f"train(); {worker}; {more}"))
    run = only_run(tmp_path)
    assert (run["state"], run["attempts"], run["train_records"], run["alerts"]) == ("finished", 1, 30, [])
    assert (tmp_path / "rollwatch.jsonl").read_text().count('"event": "end"') == 1


@pytest.mark.parametrize(("then", "state"), [("", "finished"), ("1 / 0", "crashed")])
def test_workers_with_no_logging_parent_finish_only_if_all_of_them_do(run_script, tmp_path, then, state):
    sibling = f"in_a_process('spawn', train, {then!r}, 'reward')"
    run_script(TRAIN, main(f"in_a_process('spawn', train, {sibling!r})"))
    assert (only_run(tmp_path)["state"], only_run(tmp_path)["attempts"]) == (state, 1)
