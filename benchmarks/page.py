"""The page in Chromium, with 1,000 runs and with a run of 100,000 steps.

python -m benchmarks.page
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

from benchmarks import inputs
from benchmarks.harness import ROLLWATCH, Daemon, Scoreboard, measure, wait_for

RUNS = 1000
STEPS = 100_000
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


class Stopwatch:
    def __init__(self, browser: Browser, board: Scoreboard) -> None:
        self.page, self._board, self._session = browser.new_page(), board, browser.new_browser_cdp_session()
        self.page.set_default_timeout(300_000)

    def time(self, work: str, most_seconds: float, *actions: Callable[[], object]) -> None:
        """Print the median time from an action to the frame after it, and the browser's mean CPU time for one."""
        seconds, before = [], self._cpu_seconds()
        for action in actions:
            began = time.perf_counter()
            action()
            self.page.evaluate(_PAINTED)
            seconds.append(time.perf_counter() - began)
        cpu_seconds = sum(spent - before.get(process, 0) for process, spent in self._cpu_seconds().items())
        figures = f"{median(seconds):.2f} s ({cpu_seconds / len(actions):.3f} s CPU)"
        self._board.row(work, figures, f"{most_seconds:g} s", median(seconds) < most_seconds)

    def _cpu_seconds(self) -> dict[int, float]:
        return {one["id"]: one["cpuTime"] for one in self._session.send("SystemInfo.getProcessInfo")["processInfo"]}

    def opening(self, url: str, selector: str) -> Callable[[], object]:
        return lambda: (self.page.goto(url), self.page.wait_for_selector(selector, state="attached"))

    def pressing(self, *keys: str) -> list[Callable[[], object]]:
        return [lambda key=key: self.page.keyboard.press(key) for key in keys]  # type: ignore[misc]


def many_runs(folder: Path, watch: Stopwatch) -> None:
    (logs := folder / "logs").mkdir()
    for number in range(RUNS):
        (logs / f"seed-{number}.log").write_text("".join(inputs.trl_lines()[:100]))
    with Daemon(folder / "many", logs) as daemon:
        wait_for(lambda: daemon.records() == 100 * RUNS, pause=2)
        watch.time("1,000 runs: the overview opens", 3, watch.opening(daemon.url, ".row"))
        watch.page.get_by_label("Filter runs").focus()
        watch.time("1,000 runs: a key typed in the filter", 0.2, *watch.pressing(*"seed-99", *["Backspace"] * 7))
        watch.time("1,000 runs: a run opens", 3, watch.opening(f"{daemon.url}#run=seed-500", "step-plot canvas"))
        watch.time("1,000 runs: the summary opens", 15, watch.opening(f"{daemon.url}#view=summary", "td.name"))
        sort = watch.page.get_by_role("button", name="final reward")
        watch.time("1,000 runs: the summary is sorted", 0.5, *[lambda: sort.dispatch_event("click")] * 5)
        watch.page.goto("about:blank")


def long_run(where: str, url: str, watch: Stopwatch) -> None:
    def open_whole() -> None:
        watch.opening(url, ".chart")()
        watch.page.wait_for_selector(".empty-plot", state="detached")

    watch.time(f"100,000 steps, {where}: every chart is drawn", 10, open_whole)
    watch.page.locator(".plot").first.focus()
    watch.time(f"100,000 steps, {where}: the cursor moves", 0.1, *watch.pressing(*["ArrowRight"] * 21))
    watch.time(f"100,000 steps, {where}: zoom to half, and back", 0.5, *watch.pressing(*"+0" * 5))
    watch.page.goto("about:blank")


def main() -> int:
    board = Scoreboard()
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        folder = Path(temporary)
        program = shutil.which("chromium") or shutil.which("chromium-headless-shell")
        watch = Stopwatch(playwright.chromium.launch(executable_path=program), board)
        many_runs(folder, watch)
        log, report = inputs.one_long_run(STEPS, folder / "long.log"), folder / "long.html"
        with Daemon(folder / "long", log) as daemon:
            wait_for(lambda: daemon.records() == STEPS, pause=1)
            long_run("live", f"{daemon.url}#run=long", watch)
            board.row("100,000 steps, live: the daemon's peak memory", f"{daemon.cost().megabytes:.0f} MB")
        cost = measure([*ROLLWATCH, "report", log, "--json", "--html", report], folder / "stdout")
        board.row("100,000 steps: report --html", f"{cost}; a file of {report.stat().st_size / 1e6:.0f} MB")
        long_run("saved", report.as_uri(), watch)
    return int(board.misses > 0)


if __name__ == "__main__":
    sys.exit(main())
