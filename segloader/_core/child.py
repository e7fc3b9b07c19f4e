"""The first thing that a worker process runs. It imports nothing slow, so it takes hold at once."""

import gc
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

_LOOK = 0.5  # seconds between two looks at the parent


def run_child(connection: Connection, parent: int) -> None:
    """Receive a function, call it with the connection, and end with it or with the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process; the parent decides
    if os.name == "posix":
        os.set_inheritable(connection.fileno(), False)
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        connection.recv()(connection)
    gc.collect()  # which ends the leases on the cache, even if the exit is then cut short


def _end_with(parent: int) -> None:
    """An idle worker sees its pipe close, but one that is stuck in a step does not."""
    while os.getppid() == parent:
        time.sleep(_LOOK)
    time.sleep(2 * _LOOK)
    os.kill(os.getpid(), signal.SIGKILL)
