"""The command as a process: its streams, its memory, and being killed."""

import itertools
import json
import multiprocessing
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest

from rollwatch.daemon.workers.bundle.swap import change_atomically
from tests.daemon.workers.bundle.workspace import GZIP_ALL, Workspace, snapshot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and Linux's exchange of folders")


def test_json_is_the_only_output_when_run_as_a_job(work: Workspace, tokenizer: Path) -> None:
    work.use(GZIP_ALL.replace("gzip", "decode"))
    work.write_rows("é.jsonl", {"token_ids": [4]})
    done = subprocess.run(
        work.command("--json", "--tokenizer", str(tokenizer)),
        env={"HF_HOME": str(work.folder / "hub"), "LC_ALL": "C"},
        preexec_fn=lambda: os.close(0),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr, done.stdout.count("\n")) == (0, "", 1)
    assert json.loads(done.stdout)["summary"].startswith("Bundled 1 file and 1 row")
    assert work.rows("é.jsonl")[0]["text"] == "答案"


def test_a_terminal_gets_a_progress_bar(work: Workspace) -> None:
    work.write_rows("a.jsonl", {})
    screen, terminal = pty.openpty()
    done = subprocess.run(work.command("--json"), stdout=subprocess.PIPE, stderr=terminal, env={"TERM": "xterm"})
    assert json.loads(done.stdout)["ok"]
    assert b"Bundling" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)


def test_memory_does_not_grow_with_the_files(work: Workspace) -> None:
    # Measured from a fresh process, since a child's peak starts at the size of whatever forked it.
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    row = json.dumps({"text": "x" * 10_000, "secret": 1})
    work.use("[[files]]\ninclude = ['*']\naction = 'copy'\ndrop = ['secret']")
    peaks_kib = []
    for rows in (500, 5_000):
        work.write("a.jsonl", f"{row}\n" * rows)
        work.write("b.json", f'{{"records": [{",".join([row] * rows)}]}}')
        output = subprocess.check_output([sys.executable, "-c", measure, *work.command()], text=True)
        assert f"{rows:,} rows" in output
        peaks_kib.append(int(output.split()[-1]))
    assert peaks_kib[1] - peaks_kib[0] < 15_000


def test_a_write_that_fails_leaves_the_bundle_as_it_was(work: Workspace) -> None:
    work.write_rows("a.jsonl", {})
    work.build()
    before = snapshot(work.out)
    work.write_rows("a.jsonl", {"noise": os.urandom(50_000).hex()})
    done = subprocess.run(
        work.command(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (2, f"rollwatch: {work.out}: File too large\n")
    assert snapshot(work.out) == before


class BusyBuild:
    """A rebuild whose two workers are hashing sparse files that would take minutes."""

    def __init__(self, work: Workspace) -> None:
        self.process = subprocess.Popen(
            work.command("--workers", "2"), stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        self.workers: list[int] = []

    def wait_for_workers(self) -> None:
        while len(self.workers) < 2 or not all(map(self._is_hashing, self.workers)):
            assert self.process.poll() is None
            time.sleep(0.01)
            children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
            self.workers = [int(pid) for pid in children.read_text().split()]

    def finish(self) -> tuple[int, str]:
        """The workers share the parent's stderr, so this returns only when they have all ended too."""
        _, stderr = self.process.communicate(timeout=30)
        return self.process.returncode, stderr

    @staticmethod
    def _is_hashing(pid: int) -> bool:
        return any(os.path.realpath(file).endswith(".bin") for file in Path(f"/proc/{pid}/fd").iterdir())


@pytest.fixture
def busy(work: Workspace) -> Iterator[BusyBuild]:
    work.use(GZIP_ALL + "[[absent]]\ninclude = ['*.bin']")
    work.write_rows("a.jsonl", {"n": 1})
    work.build()
    before = snapshot(work.out)
    work.write_rows("a.jsonl", {"n": 2})
    sparse = [work.write(name, "") for name in ("x.bin", "y.bin")]
    for file in sparse:
        os.truncate(file, 1 << 38)
    build = BusyBuild(work)
    try:
        build.wait_for_workers()
        yield build
    finally:
        with suppress(ProcessLookupError):
            os.killpg(build.process.pid, signal.SIGKILL)
        for file in sparse:
            file.unlink()
        build.finish()
    assert snapshot(work.out) == before


def test_workers_do_not_outlive_a_killed_parent(busy: BusyBuild) -> None:
    busy.process.kill()
    assert busy.finish() == (-signal.SIGKILL, "")


def test_ctrl_c_ends_the_build_quietly(busy: BusyBuild) -> None:
    os.killpg(busy.process.pid, signal.SIGINT)
    assert busy.finish() == (128 + signal.SIGINT, "")


def test_a_killed_worker_is_reported(busy: BusyBuild) -> None:
    os.kill(busy.workers[0], signal.SIGKILL)
    status, stderr = busy.finish()
    assert status == 3
    assert "a worker process was killed" in stderr


def test_a_second_build_is_turned_away(busy: BusyBuild, work: Workspace) -> None:
    assert "another build is writing" in work.refusal()


def build_until(work: Workspace, steps: int, *, can_link: bool) -> bool:
    """Build in a process that kills itself before its nth change to a folder. True if it got to the end."""

    def run() -> None:
        counter, builder = itertools.count(1), os.getpid()

        def count(event: str, _arguments: object) -> None:
            if event == "os.link" and not can_link:
                raise PermissionError
            is_step = event in ("os.rename", "os.remove", "os.rmdir", "ctypes.dlsym")
            if is_step and os.getpid() == builder and next(counter) == steps:
                os.kill(builder, signal.SIGKILL)

        sys.addaudithook(count)
        work.build()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == 0


@pytest.mark.parametrize("can_link", [True, False], ids=["with a stand-in", "in plain view"])
def test_a_kill_at_any_step_of_the_commit_loses_nothing(work: Workspace, can_link: bool) -> None:
    for name in ("same", "changed", "gone/stale"):
        work.write_rows(f"{name}.jsonl", {"n": 1})
    work.build()
    (work.out / "README.md").write_text("mine")
    old, saved = snapshot(work.out), shutil.copytree(work.out, work.folder / "saved")
    shutil.rmtree(work.source / "gone")
    for name in ("changed", "fresh/added"):
        work.write_rows(f"{name}.jsonl", {"n": 2})
    work.build()
    new = snapshot(work.out)

    seen = []
    for steps in itertools.count(1):
        shutil.rmtree(work.out)
        shutil.copytree(saved, work.out)
        if build_until(work, steps, can_link=can_link):
            break
        seen.append(snapshot(work.out))
        assert seen[-1] in (old, new) or (not can_link and "MANIFEST.csv" not in seen[-1])
        work.build()
        assert snapshot(work.out) == new
        assert not list(work.folder.glob(".*"))
    assert old in seen
    assert new in seen


def test_files_saved_during_a_commit_survive_it(tmp_path: Path) -> None:
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "README.md").write_text("first")

    def save(name: str) -> None:
        (tmp_path / "draft").write_text("saved meanwhile")
        (tmp_path / "draft").replace(folder / name)

    names = iter(["README.md", "notes.txt"])
    change_atomically(folder, lambda _: save(next(names)))
    assert snapshot(folder) == {"README.md": b"saved meanwhile", "notes.txt": b"saved meanwhile"}
