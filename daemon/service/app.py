"""The daemon's life: it starts, keeps time, reloads and stops."""

import asyncio
import ctypes
import os
import secrets
import signal
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from rollwatch import __version__
from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.config.credentials import own_secret
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs.requests import CONTROL_FILE, Control
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.access import address_text
from rollwatch.daemon.service.api import Api
from rollwatch.daemon.service.guard import Guard
from rollwatch.daemon.service.http import make_app
from rollwatch.daemon.service.job_runs import subject_of
from rollwatch.daemon.service.parts import Parts, ResolvedConfig
from rollwatch.daemon.store.store import Store

_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class SystemdNotifier:
    """Speaks systemd's notify protocol, one datagram per message. Outside systemd it does nothing."""

    def __init__(self, environment: MutableMapping[str, str]) -> None:
        # Taken out of the environment, so that no child speaks in our name.
        address, microseconds, pid = (environment.pop(name, "") for name in _SYSTEMD_VARIABLES)
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.is_listening = bool(address)
        is_ours = microseconds.isdecimal() and int(microseconds) and pid in ("", str(os.getpid()))
        self.ping_seconds = int(microseconds) / 3e6 if is_ours else None

    def send(self, *assignments: str) -> None:
        if not self.is_listening:
            return
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            try:
                channel.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, self._address)
            except OSError:
                return  # systemd acts on our silence by itself


_HOUSEKEEPING_SECONDS = 60.0
_RUNS_A_SECOND = 500  # that are asked whether a routine look at their checkpoints is due
_FIRST_READ_SECONDS = 0.5  # so that a run with nothing new is not shown as behind


class _StopError(Exception):
    """Ends the task group."""


Until = Callable[[Parts], Awaitable[None]]


async def serve(
    settings: ResolvedConfig,
    listener: socket.socket | None,
    store: Store,
    state_dir: Path,
    *,
    reload: Callable[[], ResolvedConfig] | None = None,
    until: Until | None = None,
) -> None:
    """Run until a signal says stop. A command's own daemon runs `until` instead, and leaves it signals and systemd."""
    service = None
    try:
        async with asyncio.TaskGroup() as tasks:
            service = Service(settings, store, state_dir, tasks, SystemdNotifier({} if until else os.environ))
            await service.run(listener, until or service.until_signalled(reload or (lambda: settings)))
            raise _StopError
    except* _StopError:
        pass
    except* UserError as refusals:
        service = None  # the state file is damaged, and stays as it is
        raise refusals.exceptions[0] from None
    finally:
        if service is not None:
            await service.close()


class Service:
    def __init__(
        self,
        settings: ResolvedConfig,
        store: Store,
        state_dir: Path,
        tasks: asyncio.TaskGroup,
        systemd: SystemdNotifier,
    ) -> None:
        self._parts = parts = Parts(settings, store, state_dir, tasks)
        self._api, self._tasks, self._systemd = Api(parts), tasks, systemd
        self._secret = own_secret(state_dir, if_missing=secrets.token_urlsafe(24))
        self._guard = Guard(lambda: parts.settings.access, self._secret, state_dir)
        app = make_app(self._api, self._guard, parts.faults)
        self._http = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self._status = self._address = ""
        self._reloading = asyncio.Lock()

    def until_signalled(self, reload: Callable[[], ResolvedConfig]) -> Until:
        """Take signals and reloads from now on. Return a wait that reloads at SIGHUP, and ends at any other signal."""
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        self._parts.reload = partial(self._reload, reload)

        async def until(parts: Parts) -> None:
            while await signals.get() == signal.SIGHUP:
                with suppress(UserError):  # it has been logged, and a signal has nobody to answer
                    await parts.reload()

        return until

    async def run(self, listener: socket.socket | None, until: Until) -> None:
        await self._http.setup()
        if listener is not None:
            await web.SockSite(self._http, listener).start()
            self._address = address_text(listener.getsockname())
            self._write_control_file()
            log.info("listening", url=f"http://{self._address}/", version=__version__)
        self._systemd.send("READY=1", "STATUS=Starting")
        if ping_seconds := self._systemd.ping_seconds:
            self._every(lambda: ping_seconds, self._ping)
        self._every(lambda: 0, self._sweep)  # a sweep makes its own pauses
        self._every(lambda: 1.0, self._tick)
        await self._parts.configure(self._parts.settings)
        self._every(lambda: 0, self._parts.registry.regroup_when_due)
        await self._parts.registry.until_settled(_FIRST_READ_SECONDS)
        self._parts.restored.set()
        self._every(lambda: 0.5, self._parts.wandb.poll)
        self._every(
            lambda: max(0.5, len(self._parts.registry.runs) / _RUNS_A_SECOND), self._parts.checkpoints.look_at_those_due
        )
        if self._systemd.is_listening:
            self._every(lambda: 1.0, self._tell_status)
        self._every(lambda: 1.0, self._write_dashboard)
        self._every(lambda: 1.0, self._mend_store)
        self._every(
            lambda: min(_HOUSEKEEPING_SECONDS, self._parts.registry.config.limits.retention_days * 86400),
            self._keep_house,
        )
        self._every(lambda: 0, self._parts.commit_changes)
        await until(self._parts)
        self._parts.is_stopping = True
        log.info("stopping")
        self._systemd.send("STOPPING=1")

    async def close(self) -> None:
        await self._http.cleanup()
        with suppress(OSError):
            (self._parts.state_dir / CONTROL_FILE).unlink()
        try:
            await asyncio.wait_for(self._write_dashboard(at_once=True), 2)
        except TimeoutError:
            log.warning("dashboard_not_written", error="the write has hung")
        await self._parts.close()

    def _every(self, seconds: Callable[[], float], work: Callable[[], Awaitable[None]]) -> None:
        async def repeat() -> None:
            while True:
                try:
                    await work()
                except Exception as error:
                    self._parts.faults.record("service", error)
                await asyncio.sleep(seconds())

        self._tasks.create_task(repeat())

    async def _reload(self, reload: Callable[[], ResolvedConfig]) -> None:
        """Put the config in force as it now is, or raise a UserError that says why not."""
        async with self._reloading:
            self._systemd.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                await self._parts.configure(await self._new_settings(reload))
                log.info("reloaded")
            finally:
                self._systemd.send("READY=1")

    async def _new_settings(self, reload: Callable[[], ResolvedConfig]) -> ResolvedConfig:
        try:
            settings, old = await asyncio.to_thread(reload), self._parts.settings  # it may ask Apprise about a URL
            if (settings.config.http.listen, settings.config.state_dir) != (
                old.config.http.listen,
                old.config.state_dir,
            ):
                raise UserError("`http.listen` and `state_dir` change only with a restart")
        except (UserError, OSError) as error:
            self._parts.reload_failures += 1
            log.error("reload_failed", error=str(error), note="the old config stays in force")
            raise UserError(f"{error}; the old config stays in force") from None
        return settings

    async def _ping(self) -> None:
        self._systemd.send("WATCHDOG=1")

    async def _sweep(self) -> None:
        await self._parts.registry.context.poller.sweep(lambda: self._parts.registry.config.poll_seconds)

    async def _tick(self) -> None:
        now, runs = time.time(), self._parts.registry.visible
        self._parts.clock.tick(now)
        if jump := self._parts.clock.jump():
            log.warning("clock_jumped", seconds=round(jump))
            self._parts.supervisor.shift_clock(jump)
            for run in runs():
                run.shift_clock(jump, now)
        self._parts.registry.tick(now)
        self._parts.wandb.tick(now)
        if self._parts.restored.is_set():
            self._parts.supervisor.tick(now, lambda: [subject_of(run) for run in runs() if run.life.state == "running"])

    async def _tell_status(self) -> None:
        runs = self._parts.registry.visible()
        incidents = Counter(one.severity for run in runs for one in run.alert_log.incidents if not one.ending)
        status = f"Runs: {len(runs)}; open incidents: {incidents['critical']} critical, {incidents['warning']} warning"
        if (status := self._api.why_not_ready() or status) != self._status:
            self._status = status
            self._systemd.send(f"STATUS={status}")

    def _write_control_file(self) -> None:
        control = msgspec.json.encode(Control(self._address, self._guard.control_key))
        try:
            write_atomically(self._parts.state_dir / CONTROL_FILE, control, 0o600)
        except OSError as error:
            log.warning("control_file_not_written", error=error.strerror, note="ack, mute and trigger cannot reach us")

    async def _mend_store(self) -> None:
        if await self._parts.store.restore_if_deleted():
            await asyncio.to_thread(own_secret, self._parts.state_dir, if_missing=self._secret)
            await asyncio.to_thread(self._write_control_file)
        if self._parts.store.failure:
            await self._parts.store.commit()

    async def _keep_house(self) -> None:
        self._parts.searches.save()
        await self._parts.registry.retire(time.time())
        await self._parts.wandb.remove_old_mirrors(time.time())
        await self._parts.store.commit()
        await self._parts.store.give_back_space()
        with suppress(AttributeError):  # only glibc has it, and only glibc keeps what a backlog has freed
            ctypes.CDLL(None).malloc_trim(0)

    async def _write_dashboard(self, *, at_once: bool = False) -> None:
        if path := self._parts.registry.config.dashboard_json:
            await self._parts.dashboard.write(Path(path), self._api.job_views(), at_once=at_once)
