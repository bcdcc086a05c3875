"""A script that runs a server's command, and ends its whole process group once the server or rabbet has gone.

The package `mcp` starts this as a group's leader. By itself it would leave behind the children of a server that exits
or crashes, and a server that ignores the end of its input if rabbet is killed.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

_POLL = 0.2  # seconds
_GRACE = 2  # seconds, after the end of input, and again after SIGTERM


def supervise(parent: int, command: list[str]) -> None:
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    os.close(0)
    os.close(1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # only now, or the server would inherit that
    waiter = threading.Thread(target=server.wait, daemon=True)
    waiter.start()
    while waiter.is_alive() and os.getppid() == parent:
        waiter.join(_POLL)
    waiter.join(_GRACE)
    if server.returncode:
        with suppress(OSError):  # nobody reads it any more
            os.write(2, f"exit status {server.returncode}\n".encode())
    os.killpg(os.getpid(), signal.SIGTERM)
    waiter.join(_GRACE)
    time.sleep(_POLL)  # for its children to tidy up
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2:])
