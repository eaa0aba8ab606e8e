"""Debian's Chromium and Firefox, both under Playwright."""

import asyncio
import itertools
import json
import re
import shlex
import threading
from contextlib import contextmanager

import aiohttp
from aiohttp import web

from tests.support.processes import PATIENCE_SECONDS, eventually, program

_QUIET_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
_TOO_NEW = "emulation.setMediaFeaturesOverride"
_LISTENING = "WebDriver BiDi listening on "
_PREFERENCES = {
    "network.dns.disabled": True,  # so that it reaches nothing but loopback
    "dom.w3c_touch_events.enabled": 1,
}


class Browser:
    def __init__(self):
        self.spare_pages = []

    def new_context(self, **options):
        return self._browser.new_context(**options)

    def touch(self, page, points):
        """Puts a finger down at the first point, moves it through the others, and lifts it."""
        raise NotImplementedError


class Chromium(Browser):
    @contextmanager
    def launched(self, playwright):
        path = program("chromium-headless-shell", "chromium", "chromium-browser")  # the first needs a third less CPU
        with playwright.chromium.launch(executable_path=path, args=_QUIET_FLAGS) as self._browser:
            yield self

    def touch(self, page, points):
        session = page.context.new_cdp_session(page)
        first, *rest = ([{"x": x, "y": y}] for x, y in points)
        for kind, touches in ("touchStart", first), *(("touchMove", one) for one in rest), ("touchEnd", []):
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})


class Firefox(Browser):
    """Playwright speaks WebDriver BiDi to it, through a relay of ours.

    Playwright follows the nightly Firefox, and sets every context's colour scheme with a command that the ESR lacks.
    The relay answers that one itself, so pages are always light. It also carries touches, which Playwright drops.
    """

    def __init__(self, folder):
        super().__init__()
        self._log, self._script = folder / "stderr", folder / "firefox"
        self._ids, self._answers = itertools.count(10**9), {}  # far above Playwright's
        self._loop = asyncio.new_event_loop()

    @contextmanager
    def launched(self, playwright):
        path = program("firefox-esr", "firefox")
        (app := web.Application()).router.add_get("/session", self._relay)
        runner = web.AppRunner(app)
        (thread := threading.Thread(target=self._loop.run_forever, daemon=True)).start()
        self._run(runner.setup())
        self._run(web.TCPSite(runner, "127.0.0.1", 0).start())
        self._log.touch()
        self._script.write_text(
            f"#!/bin/sh\necho {_LISTENING}ws://127.0.0.1:{runner.addresses[0][1]}\n"
            f'exec {shlex.quote(path)} "$@" 2>{shlex.quote(str(self._log))}\n'
        )
        self._script.chmod(0o700)
        try:
            with playwright.firefox.launch(
                channel="moz-firefox", executable_path=self._script, firefox_user_prefs=_PREFERENCES
            ) as self._browser:
                yield self
        finally:
            self._run(runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    def touch(self, page, points):
        first, *rest = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in points)
        actions = [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}]
        finger = {"type": "pointer", "id": "finger", "parameters": {"pointerType": "touch"}, "actions": actions}
        tabs = self._run(self._ask("browsingContext.getTree"))["contexts"]
        [context] = (tab["context"] for tab in tabs if tab["url"] == page.url)
        self._run(self._ask("input.performActions", context=context, actions=[finger]))

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_SECONDS)

    async def _ask(self, method, **params):
        self._answers[id_ := next(self._ids)] = self._loop.create_future()
        await self._socket.send_json({"id": id_, "method": method, "params": params})
        answer = await self._answers[id_]
        assert answer["type"] == "success", answer
        return answer["result"]

    async def _relay(self, request):
        found = await asyncio.to_thread(eventually, lambda: re.search(f"{_LISTENING}(.*)\n", self._log.read_text()))
        await (playwright := web.WebSocketResponse(max_msg_size=0, compress=False)).prepare(request)
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{found[1]}/session", max_msg_size=0) as self._socket,
        ):
            answering = asyncio.create_task(self._answer(playwright))
            async for message in playwright:
                if (command := json.loads(message.data))["method"] == _TOO_NEW:
                    await playwright.send_json({"type": "success", "id": command["id"], "result": {}})
                else:
                    await self._socket.send_str(message.data)
        await answering
        return playwright

    async def _answer(self, playwright):
        async for message in self._socket:
            if ours := self._answers.get((answer := json.loads(message.data)).get("id")):
                ours.set_result(answer)
            elif not playwright.closed:
                await playwright.send_str(message.data)
        await playwright.close()
