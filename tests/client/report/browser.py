"""Headless Chromium, driven over the DevTools protocol's pipe."""

import base64
import contextlib
import itertools
import json
import os
import select
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PATIENCE_SECONDS = 120
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
)
_KEY_CODES = {"Enter": 13, "Escape": 27, "/": 191}


@contextlib.contextmanager
def chromium_command() -> Iterator[list[str]]:
    """The command of a browser with an empty profile."""
    program = shutil.which("chromium")
    if program is None:
        raise FileNotFoundError("no chromium on PATH")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        yield [program, *_FLAGS, *as_root, f"--user-data-dir={profile}"]


@contextlib.contextmanager
def running_browser() -> Iterator["Browser"]:
    # Chromium talks on descriptors 3 and 4, and exits when they close.
    redirect = ["sh", "-c", 'exec "$@" --remote-debugging-pipe 3<&0 4>&1 >/dev/null 2>&1', "sh"]
    pipe = subprocess.PIPE
    with (
        chromium_command() as command,
        subprocess.Popen([*redirect, *command], stdin=pipe, stdout=pipe, bufsize=0) as process,
    ):
        try:
            yield Browser(process)
        finally:
            process.terminate()


class Browser:
    """One tab."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin is not None and process.stdout is not None
        self._requests, self._replies = process.stdin, process.stdout
        self._unread = b""
        self._ids = itertools.count()
        self._events: list[Any] = []
        self._session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in "Page", "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method: str, **params: object) -> Any:
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._requests.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            self._events.append(message)
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return message["result"]

    def open(
        self,
        page: Path,
        *,
        fragment: str = "",
        width: int = 1280,
        height: int = 900,
        dark: bool = False,
    ) -> None:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        if fragment:  # Otherwise a page that is open would only follow it.
            self._load("about:blank")
        self._load(page.as_uri() + fragment)

    def back(self) -> None:
        self.evaluate("new Promise((done) => { onpopstate = () => done(); history.back(); })")

    def _load(self, url: str) -> None:
        self._events.clear()
        loader = self.call("Page.navigate", url=url)["loaderId"]
        self.call("Page.setLifecycleEventsEnabled", enabled=True)
        while not any(
            event["name"] == "load" and event["loaderId"] == loader
            for event in self.events("Page.lifecycleEvent")
        ):
            self._events.append(self._receive())

    def evaluate(self, expression: str) -> Any:
        """The value of a JavaScript expression, or of its promise."""
        reply = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        if "exceptionDetails" in reply:
            raise RuntimeError(reply["result"].get("description"))
        return reply["result"].get("value")

    def each(self, selector: str, expression: str = "e.textContent") -> Any:
        """The value of `expression` for each element `e` that the selector finds."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(e => {expression})")

    def click(self, selector: str) -> None:
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def type(self, selector: str, text: str) -> None:
        """Replaces what an input holds."""
        self.each(selector, "(e.focus(), e.select())")
        self.call("Input.insertText", text=text)

    def press(self, key: str) -> None:
        text = {"Enter": "\r", "Escape": ""}.get(key, key)
        code = _KEY_CODES[key]
        for kind in "keyDown", "keyUp":
            self.call(
                "Input.dispatchKeyEvent", type=kind, key=key, text=text, windowsVirtualKeyCode=code
            )

    def screenshot(self) -> bytes:
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def events(self, method: str) -> list[Any]:
        """Since the page was opened."""
        return [event["params"] for event in self._events if event.get("method") == method]

    def complaints(self) -> list[Any]:
        """Uncaught errors, and whatever the browser refused or warned of."""
        return self.events("Runtime.exceptionThrown") + self.events("Log.entryAdded")

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            readable, _, _ = select.select([self._replies], [], [], _PATIENCE_SECONDS)
            chunk = self._replies.read(1 << 16) if readable else b""
            if not chunk:
                raise RuntimeError("chromium did not answer")
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
