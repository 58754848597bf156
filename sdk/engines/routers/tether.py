"""Runs a command, and stops it when told to, or when the process that started this one goes away, even by SIGKILL.

That process holds the other end of stdin. It writes the command there as a line of JSON, since it may hold a key, and
any further byte means stop. This file runs as a script, and imports nothing of tokengym.
"""

import io
import json
import signal
import subprocess
import sys
import threading

_GRACE_SECONDS = 15
"""An idle SMG takes five to exit."""


def main() -> int:
    orders = io.FileIO(sys.stdin.fileno(), closefd=False)
    child = subprocess.Popen(json.loads(orders.readline()), stdin=subprocess.DEVNULL)

    def stop(*_: object) -> None:
        child.terminate()
        timer = threading.Timer(_GRACE_SECONDS, child.kill)
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=lambda: stop(orders.read(1)), daemon=True).start()
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
