"""What `make run` does: SmolLM2-135M plays Wordle against a resource server, through the local engine."""

import socket
import subprocess
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENGYM = [sys.executable, "-m", "tokengym"]


def main() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*TOKENGYM, "serve", "wordle", "--port", str(port)]) as server:
        try:
            wait_for(server, port)
            command = f"rollout http://127.0.0.1:{port}/envs/wordle --engine local --model {MODEL}"
            command += (
                " --env-option examples=true --tasks 2 --group-size 2 --max-tokens 64 --max-steps 8 --seed 0 --show 1"
            )
            print(f"\n$ tokengym {command}\n", flush=True)
            status = subprocess.call([*TOKENGYM, *command.split()])
        finally:
            server.terminate()
    if status == 0:
        print("\nThis model is too small to win. The run shows real tool calls, recorded token for token.")
        print("Look at them with: .venv/bin/tokengym view runs")
    return status


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            time.sleep(0.1)
    sys.exit("The resource server did not start.")


if __name__ == "__main__":
    sys.exit(main())
