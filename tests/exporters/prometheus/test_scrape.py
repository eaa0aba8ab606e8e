import re

from rollwatch.daemon.cli.demo import toy_steps
from tests.support.comparing import golden
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, multi_task, trl, verl
from tests.support.processes import eventually


def steady(line):
    """Without the times, the version and the last digits."""
    name, _, value = line.rpartition(" ")
    if line.startswith("#"):
        return line
    return (
        f"{name} TIME"
        if "timestamp" in name
        else re.sub(r'version="[^"]*"', 'version="V"', f"{name} {float(value):.9g}")
    )


def test_a_whole_scrape_is_as_it_was(start_daemon, tmp_path):
    logs = {
        "collapsed": trl(1, 30) + collapsed(31, 40),
        "crashed": "".join(verl(step, **{"val-core/a/acc/mean@1": 0.3}) for step in range(1, 9)) + TRACEBACK,
        "finished": trl(1, 30) + "{'eval_loss': 0.3, 'epoch': 0.1}\n{'loss': oops\n" + FINISHED,
        "trimode": "".join(toy_steps(40, collapse_step=30)),
    }
    for name, text in logs.items():
        append(tmp_path / f"{name}.log", text)
    daemon = start_daemon(tmp_path)
    eventually(lambda: daemon.metric("rollwatch_train_records_total") == 118)
    eventually(lambda: daemon.metric("rollwatch_alert_firing", rule="crash"))
    scrape = "".join(steady(line) + "\n" for line in daemon.get("/metrics")[1].splitlines() if "rollwatch_" in line)
    assert scrape == golden("scrape.txt", scrape)


def test_a_run_has_series_for_twenty_sources_and_counts_the_rest(start_daemon, tmp_path):
    append(tmp_path / "tasks.log", multi_task([f"set{number}" for number in range(25)]))
    daemon = start_daemon(tmp_path)
    daemon.read("tasks", 3)
    assert (daemon.metric("rollwatch_source_reward_mean"), daemon.metric("rollwatch_sources_left_out")) == (
        20 * 0.25,
        5,
    )
    assert daemon.metric("rollwatch_phase_ratio", phase="gen") == 0.7
