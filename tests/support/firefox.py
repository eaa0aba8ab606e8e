"""Debian's Firefox, driven over WebDriver BiDi. Playwright needs a build of its own, or a newer one."""

import itertools
import json
import subprocess
from contextlib import asynccontextmanager

import aiohttp

from tests.support.processes import PATIENCE_SECONDS, eventually, program

ENTER = "\ue007"
_WAIT_FOR = """new Promise((resolve) => {{
  const [read, deadline] = [() => [...document.querySelectorAll({selector})].map((node) => node.textContent), Date.now() + {ms}];
  const timer = setInterval(() => {{
    if (read().includes({text}) || Date.now() > deadline) resolve(read().join("\\n"), clearInterval(timer));
  }}, 20);
}})"""


class Tab:
    def __init__(self, socket):
        self._socket, self._ids, self._context = socket, itertools.count(1), None

    async def _call(self, method, **params):
        await self._socket.send_json({"id": (id_ := next(self._ids)), "method": method, "params": params})
        while (answer := await self._socket.receive_json(timeout=2 * PATIENCE_SECONDS)).get("id") != id_:
            pass
        assert answer["type"] == "success", answer
        return answer["result"]

    async def begin(self):
        await self._call("session.new", capabilities={})
        self._context = (await self._call("browsingContext.create", type="tab"))["context"]

    async def open(self, url):
        await self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    async def evaluate(self, expression):
        target = {"context": self._context}
        answer = await self._call("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    async def expect(self, selector, text):
        """Waits until an element that the selector finds has this text."""
        waiting = _WAIT_FOR.format(selector=json.dumps(selector), text=json.dumps(text), ms=1000 * PATIENCE_SECONDS)
        assert text in (await self.evaluate(waiting)).split("\n")

    async def click(self, selector, text):
        await self.expect(selector, text)
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        await self.evaluate(f"{nodes}.find((node) => node.textContent === {json.dumps(text)}).click()")

    async def type(self, keys):
        """Presses these keys, wherever the focus is."""
        actions = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        keyboard = {"type": "key", "id": "keyboard", "actions": actions}
        await self._call("input.performActions", context=self._context, actions=[keyboard])

    async def drag(self, selector, *shares):
        """Presses the mouse at the first share of an element's width, and lets go at the last."""
        node = f"document.querySelector({json.dumps(selector)})"
        await self.evaluate(f"{node}.scrollIntoView({{block: 'center'}})")
        box = json.loads(await self.evaluate(f"JSON.stringify({node}.getBoundingClientRect())"))
        first, *rest = (
            {"type": "pointerMove", "x": round(box["x"] + share * box["width"]), "y": round(box["y"]) + 40}
            for share in shares
        )
        actions = [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}]
        await self._call(
            "input.performActions",
            context=self._context,
            actions=[{"type": "pointer", "id": "mouse", "actions": actions}],
        )


@asynccontextmanager
async def firefox(profile):
    path, address_file = program("firefox-esr", "firefox"), profile / "WebDriverBiDiServer.json"
    profile.mkdir()
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: address_file.exists() and address_file.read_text().rstrip().endswith("}"))
            url = "ws://{ws_host}:{ws_port}/session".format(**json.loads(address_file.read_text()))
            async with aiohttp.ClientSession() as session, session.ws_connect(url) as socket:
                tab = Tab(socket)
                await tab.begin()
                yield tab
        finally:
            process.terminate()
