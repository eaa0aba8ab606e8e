"""The live page and a saved report in Firefox. It is apart from `web/`, where Playwright holds the event loop."""

import asyncio
import math

from tests.support.firefox import firefox
from tests.support.histories import verl_steps
from tests.support.processes import rollwatch

LENGTH = ".entry[title='run: length']"
GRADIENT = ".entry[title='run: grad_norm']"


def test_a_long_restarted_run_with_a_nan_reads_as_its_log_does(start_daemon, tmp_path):
    def attempt(first, last, base):
        gradient = lambda step: math.nan if step == 2500 else 0.4  # noqa: E731
        return verl_steps(first, last, response_length__mean=lambda step: base + step / 1000, actor__grad_norm=gradient)

    (log := tmp_path / "run.log").write_text(attempt(1, 2100, 300) + attempt(2001, 3000, 310))
    assert rollwatch("report", log, "--html", tmp_path / "report.html").returncode == 0
    daemon = start_daemon(log)
    daemon.read("run", 3100)

    async def read():
        async with firefox(tmp_path / "profile") as tab:
            for url in (tmp_path / "report.html").as_uri(), daemon.url + "/":
                await tab.open(f"{url}#run=run&zoom=2040-2060")
                await tab.expect(f"{LENGTH} b", "313")
                await tab.drag(".plot > svg", 0.5)
                await tab.expect(f"{LENGTH} b", "312.05")
                await tab.expect(f"{LENGTH} .note", "attempt 2 · 302.05 in attempt 1")
                await tab.drag(".plot > svg", 0.25, 0.75)
                await tab.expect(".controls button", "Steps 2,045\N{EN DASH}2,055 \N{MULTIPLICATION SIGN}")
                await tab.evaluate("location.hash = 'run=run&zoom=2490-2510'")
                await tab.expect(".gap-key span", "NaN or infinite")
                await tab.drag(".plot > svg", 0.5)
                await tab.expect(f"{GRADIENT} b", "NaN")

    asyncio.run(read())
