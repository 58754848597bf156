"""The coding episode's environment as a NeMo Gym server, run by Gym's own Python: `SOURCE_FILE RESULT_BYTES`."""

import os
import random
import sys

from resources_servers.gymnasium import GymnasiumServer

SOURCE, LENGTH = sys.argv[1], int(sys.argv[2])


def source_text():
    with open(SOURCE, "rb") as file:
        file.seek(random.randrange(os.path.getsize(SOURCE) - LENGTH))
        return file.read(LENGTH).decode(errors="ignore")


class Repository(GymnasiumServer):
    async def step(self, action, metadata, session_id=None):
        self.session_state[session_id] = turns = self.session_state.get(session_id, 0) + 1
        (call,) = [item for item in action.output if item.type == "function_call"]
        info = {"tool_outputs": [{"call_id": call.call_id, "output": source_text()}]}
        return None, 0.0, turns == metadata["turns"], False, info


if __name__ == "__main__":
    del sys.argv[1:]
    Repository.ray_enabled = False
    Repository.run_webserver()
