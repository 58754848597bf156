"""Takes a router's place and its flags, to show faults. STAND_IN names a folder for its notes; FAULT, what it does."""

import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

arguments, notes, fault = sys.argv[1:], Path(os.environ["STAND_IN"]), os.environ.get("FAULT")
(notes / "started").write_text(json.dumps({"pid": os.getpid(), "arguments": arguments}))
print("The stand-in was given", *arguments, flush=True)
if fault == "dies":
    sys.exit(3)


class Readiness(BaseHTTPRequestHandler):
    def do_GET(self):
        count = len(arguments) - arguments.index("--worker-urls") - 1 - (fault == "short")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"healthy_workers": count}).encode())

    def log_message(self, *_):
        pass


def stop(*_):
    (notes / "stopped").touch()
    os._exit(0)


signal.signal(signal.SIGTERM, stop)
HTTPServer(("127.0.0.1", int(arguments[arguments.index("--port") + 1])), Readiness).serve_forever()
