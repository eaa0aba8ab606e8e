import gzip
import json
import os

import pytest

import rollwatch
from rollwatch.daemon.cli import main
from rollwatch.daemon.formats.console import dicts
from rollwatch.daemon.runs import halves
from tests.support.logs import TRACEBACK, bar, collapsed, trl

ODD_ROW = "{{'step': {}, 'loss': 0.5, 'advantage': 0.0, 'payoff': {}, 'mine': {}}}\n"
LOGS = {
    "a restart and a collapse": {"a.log": trl(1, 300) + TRACEBACK + trl(1, 200) + collapsed(201, 210)},
    "a crash in another stream": {"a.out": trl(1, 40), "a.err": bar(40, 100) + "\nlast words\n" + TRACEBACK},
    "a reward under a strange key": {"a.log": "".join(ODD_ROW.format(n, n / 99, n % 7) for n in range(1, 99))},
    "a loop that is held until the end": {"a.log": "".join(f"step {n} reward=0.{n} loss=0.2\n" for n in range(1, 9))},
}


@pytest.fixture
def forks(monkeypatch):
    """Makes every log count as long, and lists the processes that are started."""
    started, fork = [], os.fork
    monkeypatch.setattr(halves, "_WORTH_A_PROCESS_BYTES", 0)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(os, "fork", lambda: started.append(1) or fork())
    return started


@pytest.mark.parametrize("files", LOGS.values(), ids=LOGS)
def test_two_processes_give_what_one_does(files, tmp_path, request, capsys):
    def results():
        main(["report", "--json", str(tmp_path)])  # it alone keeps no history
        return json.loads(capsys.readouterr().out), rollwatch.report(tmp_path, detail=True), rollwatch.series(tmp_path)

    for name, text in files.items():
        (tmp_path / name).write_text(text)
    in_one = results()
    forks = request.getfixturevalue("forks")
    assert results() == in_one
    assert len(forks) == 3


def test_bad_input_in_the_second_process_gets_its_own_message(tmp_path, forks):
    (log := tmp_path / "a.log.gz").write_bytes(gzip.compress(trl(1, 50).encode())[:-200])
    with pytest.raises(rollwatch.Error, match="damaged or cut short"):
        rollwatch.report(log)
    assert forks


def test_a_second_process_that_dies_costs_no_record_and_doubles_none(tmp_path, forks, monkeypatch):
    ours, read_fields = os.getpid(), dicts.Dicts.read_fields

    def dying(self, fields, *rest):
        if os.getpid() != ours and fields["epoch"] > 2900 / 1e6:
            os._exit(9)
        return read_fields(self, fields, *rest)

    monkeypatch.setattr(dicts.Dicts, "read_fields", dying)
    (log := tmp_path / "a.log").write_text(trl(1, 3000))
    assert (rollwatch.series(log)["step"], forks) == (list(range(1, 3001)), [1])
