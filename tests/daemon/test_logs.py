import json
import os
import subprocess
import sys

import pytest

from rollwatch.daemon.logs import MAX_WAITING_BYTES, LineQueue
from tests.support.logs import TRACEBACK, append, trl
from tests.support.processes import PATIENCE_SECONDS, ROLLWATCH, eventually, free_port, http_get

SAYS_SECRETS = """
import logging
from rollwatch.daemon.config.settings import Config, Webhook
from rollwatch.daemon import own_secrets
from rollwatch.daemon.logs import Faults, configure_logs, log
from rollwatch.daemon.service.webhooks import receivers_of

receivers_of(Config(webhooks=(Webhook("http://localhost/topic/plain-hidden-1"),)))
own_secrets.keep(['a "hidden" word'])
configure_logs()
log.info("said", url="http://localhost/topic/plain-hidden-1", paths=["/topic/plain-hidden-1"], count=3)
Faults().record("job", ValueError('a "hidden" word, and --token hidden12345'))
logging.getLogger("library").error("hf_hidden%s", "A1" * 14)
raise RuntimeError('a "hidden" word')
"""


def test_no_secret_reaches_stderr_whoever_writes_it():
    said = subprocess.run([sys.executable, "-Pc", SAYS_SECRETS], capture_output=True, text=True).stderr
    first, fault, library, *_, last = said.splitlines()
    assert json.loads(first).items() >= {"url": "[masked]", "paths": ["[masked]"], "count": 3}.items()
    assert json.loads(fault)["exception"] == "ValueError: [masked], and --token [masked]"
    assert (library, last) == ("[masked]", "RuntimeError: [masked]")


@pytest.mark.parametrize("is_blocking", [True, False])
def test_what_a_paused_reader_missed_is_counted_once_it_reads_again(is_blocking):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, is_blocking)
    queue, total = LineQueue(write_end, str), 3 * MAX_WAITING_BYTES // 1000
    for _ in range(total):
        queue.put("x" * 999)
    read = dropped = 0
    with open(read_end) as pipe, open(write_end):  # noqa: PTH123
        while read + dropped < total:
            line = pipe.readline()
            read, dropped = (read + 1, dropped) if line[0] == "x" else (read, dropped + int(line))
    assert read + dropped == total
    assert dropped > total / 2


def test_the_daemon_notifies_and_stops_while_nobody_reads_its_log(tmp_path, receiver):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    os.write(write_end, bytes(2**22))  # as much as fits
    os.set_blocking(write_end, True)
    (log := tmp_path / "a.log").write_text(trl(1, 3))
    address = f"127.0.0.1:{free_port()}"
    options = ["--listen", address, "--state-dir", tmp_path / "state", "--webhook", receiver.url]
    daemon = subprocess.Popen([*ROLLWATCH, "run", log, *options], stderr=write_end)
    try:
        eventually(lambda: '"a"' in http_get(f"http://{address}/api/runs")[1])
        append(log, TRACEBACK)
        assert receiver.firing(1)[0]["rule"] == "crash"
        daemon.terminate()
        assert daemon.wait(PATIENCE_SECONDS) == 0
    finally:
        daemon.kill()
        os.close(read_end)
        os.close(write_end)
