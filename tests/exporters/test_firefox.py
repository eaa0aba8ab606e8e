"""The live page and a saved report in Firefox. It is apart from `web/`, where Playwright holds the event loop."""

import asyncio
import math

from tests.support.firefox import ENTER, firefox
from tests.support.histories import verl_steps
from tests.support.logs import TRACEBACK, append, collapsed, trl
from tests.support.processes import rollwatch

LENGTH = ".entry[title='run: length']"
GRADIENT = ".entry[title='run: grad_norm']"
SORT_MARK = "getComputedStyle(document.querySelector('[aria-sort] button'), '::after').content"
# Whether the gradient's line is there at a step that has a number, and at the one that has NaN.
PAINTED = f"""String([2495, 2500].map((step) => {{
  const {{ plot }} = document.querySelector("{GRADIENT}").closest(".chart").querySelector("step-plot");
  const [x, y] = [plot.valToPos(step, "x", true), plot.valToPos(4, "y", true)];
  return plot.ctx.getImageData(x - 1, y - 1, 3, 3).data.some((red, at) => at % 4 === 0 && red > 30 && red < 130);
}}))"""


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
                assert await tab.evaluate(PAINTED) == "true,false"

    asyncio.run(read())


def test_the_person_on_call_filters_acknowledges_mutes_and_compares(start_daemon, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    append(logs / "dead.log", trl(1, 30) + TRACEBACK)
    for seed in 1, 2:
        append(logs / f"sweep-seed{seed}.log", trl(1, 40) + collapsed(41, 59) + trl(60, 60, kl=seed / 8))
    (config := tmp_path / "rollwatch.toml").write_text('[[job]]\nname = "up"\non = "manual"\ncommand = ["false"]\n')
    daemon = start_daemon(logs, "--config", config)
    rollwatch("trigger", "up", "--state-dir", daemon.state_dir)
    link = rollwatch("status", "--link", "--state-dir", daemon.state_dir).stdout.strip()

    async def act():
        async with firefox(tmp_path / "profile") as tab:
            await tab.open(link)
            await tab.expect("h1", "3 of 3 runs need attention")
            await tab.expect(".failed-jobs h2", "1 failed job")
            await tab.click("button", "Acknowledge")
            await tab.expect(".jobs b", "up")
            await tab.type("/sweep-*")
            await tab.expect(".section-head .soft", "2")
            await tab.click("button", "Mute a glob")
            await tab.expect(".matches", "2 runs now")
            await tab.type(ENTER)
            await tab.expect("title", "1 critical · rollwatch")
            await tab.evaluate("location.hash = 'run=dead'")
            await tab.expect(".crash h3", "The log's last lines")
            await tab.click("button", "Acknowledge")
            await tab.expect("form button", "Acknowledge")
            await tab.type(f"just a key{ENTER}")
            await tab.expect(".advice dd", "just a key")
            await tab.click("button", "Undo")
            await tab.expect(".title .flag", "new")
            await tab.evaluate("location.hash = 'view=compare&pick=sweep-seed1&pick=sweep-seed2'")
            await tab.expect("h1", "2 runs in 1 group")
            await tab.expect(".entry .note", "0.125 to 0.25")
            await tab.click("nav a", "Summary")
            await tab.click("th button", "final reward")
            await tab.expect("[aria-sort] button", "final reward")
            assert await tab.evaluate(SORT_MARK) == '"\N{DOWNWARDS ARROW}"'
            daemon.kill()
            await tab.expect(".connection .badge", "Offline")

    asyncio.run(act())
