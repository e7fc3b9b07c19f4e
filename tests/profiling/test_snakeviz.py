import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from urllib.parse import quote

import pytest

from segloader import augment, profiling
from tests.profiling.helpers import nap, train_loader

# `snakeviz --server` runs this application too, but cannot be asked for a free port.
SERVER = """
import tornado.httpserver, tornado.ioloop, tornado.netutil
from snakeviz.main import app
sockets = tornado.netutil.bind_sockets(0, "127.0.0.1")
tornado.httpserver.HTTPServer(app).add_sockets(sockets)
print(sockets[0].getsockname()[1], flush=True)
tornado.ioloop.IOLoop.current().start()
"""
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    # snakeviz tries a CDN before its own copies of two scripts.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]


@contextlib.contextmanager
def started(command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def ask(browser, method, session=None, **params):
    """One DevTools call. Messages are JSON, each ended by a zero byte."""
    message = {"id": 1, "method": method, "params": params}
    message |= {"sessionId": session} if session else {}
    browser.stdin.write(json.dumps(message).encode() + b"\0")
    browser.stdin.flush()
    while True:
        text = bytearray()
        while (byte := browser.stdout.read(1)) != b"\0":
            assert byte, "the browser has stopped"
            text += byte
        if (reply := json.loads(text)).get("id") == 1:
            return reply.get("result", {})


def test_snakeviz_shows_our_functions_in_a_browser(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium or os.name != "posix":
        pytest.skip("needs a POSIX system with chromium on PATH")
    pytest.importorskip("snakeviz")
    loader = train_loader(nap, image=[augment.Rotate(30)])
    path = profiling.profile(loader, tmp_path / "train-3D.prof", batch_size=2)

    flags = [*FLAGS, f"--user-data-dir={tmp_path / 'browser'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", chromium, *flags]
    with (
        started([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server,
        started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as browser,
    ):
        url = f"http://127.0.0.1:{int(server.stdout.readline())}/snakeviz/{quote(str(path), '')}"
        target = ask(browser, "Target.createTarget", url=url)["targetId"]
        session = ask(browser, "Target.attachToTarget", targetId=target, flatten=True)["sessionId"]

        def text_of(selector):
            script = f"[...document.querySelectorAll('{selector}')].map(e => e.textContent).join()"
            reply = ask(browser, "Runtime.evaluate", session, expression=script)
            return reply.get("result", {}).get("value", "")

        deadline = time.monotonic() + 60
        while not (chart := text_of("#chart svg text")) and time.monotonic() < deadline:
            time.sleep(0.1)
        table = text_of("#pstats-table td")
    assert re.search(r"helpers\.py:\d+\(nap\)", chart)
    assert re.search(r"block_reader\.py:\d+\(_read\)", chart)
    assert re.search(r"warp\.py:\d+\(warp\)", table)
