"""Runs a command, and stops it when the process that started this one goes away, even by SIGKILL.

That process holds the other end of stdin, and writes the command to it as a line of JSON, since it may hold a key.
This file runs as a script, and imports nothing of tokengym.
"""

import json
import os
import signal
import subprocess
import sys
import threading

GRACE_SECONDS = 15
"""An idle SMG takes five to exit."""


def main(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop(*_: object) -> None:
        child.terminate()
        timer = threading.Timer(GRACE_SECONDS, child.kill)
        timer.daemon = True
        timer.start()

    def stop_when_orphaned() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop()

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.stdin.buffer.readline())))
