"""A command names its address only once that takes connections, so that a script may wait for the line."""

import socket
import time

import pytest

from tests.support.processes import TOKENGYM, free_port, running
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving
from tests.support.tokenizers import hazard_tokenizer


@pytest.mark.parametrize("command", ["serve wordle", "gateway --url {url} --tokenizer . --workers 2", "view ."])
def test_the_port_is_open_when_the_address_is_named(command, tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path)
    port = free_port()
    with serving(VllmWire(ScriptedEngine(hazard_tokenizer(), ["Yes."])).app) as url:
        arguments = [*TOKENGYM, *command.format(url=url).split(), "--port", port]
        with running(arguments, lambda: True, cwd=tmp_path) as process:
            while f":{port}" not in process.log():
                assert process.poll() is None, process.log()
                time.sleep(0.005)
            socket.create_connection(("127.0.0.1", port)).close()
