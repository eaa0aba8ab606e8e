import pytest

from tests.support.files import notebook, progress, read, records, rewrite, training
from tests.support.logs import Watch, trl

PICTURE = {"output_type": "display_data", "data": {"image/png": "A" * 9999, "text/plain": ["<Figure>"]}}


def printed(text):
    return {"output_type": "stream", "name": "stdout", "text": text.splitlines(keepends=True)}


def error(name, value=""):
    return {"output_type": "error", "ename": name, "evalue": value, "traceback": []}


@pytest.mark.parametrize("indent", [None, 1, 2])
def test_the_progress_table_gives_the_trainers_own_keys(indent):
    rows = [(5, {"a": 0.25, "b": 0.5, "c": 212.5}), (10, {"a": "No log", "b": 0.75, "c": 200})]
    drawn = progress(rows, 10, ["Step", "Training Loss", "reward", "completions / mean_length"])
    watch = read(notebook([], [PICTURE], [drawn], indent=indent))
    assert [fields for _, _, fields in records(watch)] == [
        {"step": 5, "loss": 0.25, "reward": 0.5, "completions/mean_length": 212.5},
        {"step": 10, "reward": 0.75, "completions/mean_length": 200},
    ]
    assert (watch.run.state, watch.run.total_steps, watch.run.attempts) == ("finished", 10, 1)


def test_an_evaluations_columns_are_not_taken_for_training():
    headings = ["Step", "Training Loss", "Validation Loss", "Reward"]
    run = read(notebook([progress(training(3), headings=headings)])).run
    assert ("reward" in run.signals, run.signals["validation"].last, run.validation_records) == (False, 0.125, 3)


def test_a_table_of_very_many_columns_is_read():
    """A look through the headings for each of them would never end."""
    headings = ["Step", "Training Loss", *(f"h{number}" for number in range(150_000))]
    assert read(notebook([progress([(5, {"a": 0.25})], headings=headings)])).run.train_records == 1


def test_a_table_that_is_no_trainers_is_passed_over():
    frame = {"data": {"text/html": "<table><tr><th>Step</th><th>Training Loss</th></tr><tr><td>1</td><td>2</td></tr>"}}
    malformed = {"data": {"text/html": "<progress>Training Loss<![<!["}}
    assert read(notebook([frame, malformed], [printed("{'loss': 0.5, 'reward': 1.0}\n")])).run.train_records == 0


@pytest.mark.parametrize("indent", [None, 1])
def test_each_save_gives_only_what_is_new(indent):
    def save(*cells):
        run = rewrite(watch.restart(), notebook(*cells, indent=indent)).run
        return run.train_records, run.attempts, run.state

    watch, trial = Watch(), [progress(training(5), total=5)]
    assert save([progress(training(2), total=5)]) == (2, 1, "running")
    assert save([printed("a new cell\n")], trial) == (5, 1, "finished")
    assert save(trial, [progress(training(3))]) == (8, 2, "running")  # with the same seed
    assert save(trial, [progress(training(9))]) == (14, 2, "running")
    assert save([], [progress(training(10)), error("KeyboardInterrupt")]) == (15, 2, "stopped")
    assert save([], [progress(training(4))]) == (19, 3, "running")  # the cell is run again


def test_a_save_that_is_read_half_written_loses_nothing():
    whole = notebook([progress(training(5), total=5)], [progress(training(9))])
    watch = Watch(whole)
    rewrite(watch, whole[: whole.rindex("<progress")].rpartition("\n")[0] + "\n")
    assert (rewrite(watch, whole).run.train_records, watch.run.attempts) == (14, 2)


def test_printed_dicts_are_read_once_beside_a_table_that_says_less():
    def saved(steps):
        return notebook([progress([(step, {"loss": 0.5}) for step in range(1, steps + 1)]), printed(trl(1, steps))])

    run = rewrite(Watch(saved(4)), saved(7)).run
    assert (run.train_records, run.signals["reward"].count, run.attempts) == (7, 7, 1)


def test_a_loop_that_prints_its_steps_is_read():
    lines = "".join(f"step {step} | loss: 0.5 | mean_reward: 0.{step}\n" for step in range(1, 9))
    assert read(notebook([printed(lines)])).run.signals["reward"].count == 8


def test_the_history_printed_afterwards_is_no_second_run():
    again = "".join(f"{fields | {'epoch': 0.1, 'step': step}}\n" for step, fields in training(5))
    assert read(notebook([progress(training(5))], [printed(again)])).run.train_records == 5


def test_rewards_printed_afterwards_are_a_summary_unless_they_are_the_first():
    rewards = [printed("".join(f"step {step} | mean_reward: 0.{step}\n" for step in range(1, 9)))]
    tuning = [progress([(step, {"loss": 0.5}) for step in range(1, 6)])]
    assert [read(notebook(first, rewards)).run.train_records for first in ([progress(training(5))], tuning)] == [5, 13]


def test_an_error_ends_the_cell_that_trained_and_no_other():
    out_of_memory = error("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2 GiB")
    crashed = read(notebook([progress(training(5)), out_of_memory])).run
    assert crashed.state == "crashed" and "CUDA out of memory" in crashed.verdict
    assert read(notebook([progress(training(5), total=5)], [error("KeyError")])).run.alerts == []


def test_the_daemon_follows_a_notebook_that_is_saved_in_place_or_replaced(tmp_path, start_daemon):
    (path := tmp_path / "grpo.ipynb").write_text(notebook([progress(training(3))]))
    daemon = start_daemon(path)
    daemon.read("grpo", 3)
    path.write_text(notebook([progress(training(6))]))
    daemon.read("grpo", 6)
    (draft := tmp_path / "draft").write_text(notebook([progress(training(9), total=9)]))
    draft.replace(path)
    run = daemon.read("grpo", 9)
    assert (run["train_records"], run["attempts"]) == (9, 1)
