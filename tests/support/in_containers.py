"""An environment whose episodes each work in a container. Run as a script, it plays many of them with its solver."""

import sys
from pathlib import Path

from msgspec import Struct

from tokengym import sdk
from tokengym.environments import Reply, ToolCall, ToolEnvironment, tool
from tokengym.environments.sandbox import Container, SetUp

SERVE = "cd /tmp; nc -ll -p 7000 -e cat /tmp/page & factor=$(cat /app/factor)"
FETCH = "for n in $(seq 500); do cat 2>/dev/null </dev/tcp/127.0.0.1/7000 && break; sleep 0.02; done 2>/dev/null"


class Options(Struct):
    image: str
    names: str = ""
    """A folder that gets an empty file for each container."""
    at_once: int | None = None


class Serving(ToolEnvironment):
    """Pays the number that the model's server gives out. That needs the set-up and a shell that lasts."""

    options: Options
    blocking = False

    async def prompt(self):
        set_up = SetUp("echo 3 > factor")
        self.sandbox = Container(self.options.image, workdir="/app", set_up=set_up, at_once=self.options.at_once)
        if self.options.names:
            Path(self.options.names, self.sandbox.name).touch()
        await self.sandbox.start()
        return "Serve a number."

    @tool
    async def shell(self, command: str) -> str:
        """Run bash."""
        return (await self.sandbox.shell(command)).text

    async def reward(self, transcript):
        return float((await self.sandbox.run(FETCH)).text or 0)

    def solve(self, rng):
        lines = [SERVE, f"sleep {self.task.get('seconds', 0)}; echo $((factor * {self.task['number']})) > page"]
        self.turn = getattr(self, "turn", -1) + 1
        return Reply(calls=[ToolCall("shell", {"command": lines[self.turn]})]) if self.turn < 2 else Reply("Done.")

    async def close(self):
        await self.sandbox.close()


def play(image, tasks, names="", at_once=None, **options):
    env_options = {"image": image, "names": str(names), "at_once": at_once}
    return sdk.rollout(f"{__spec__.name}:Serving", sdk.Policy.solver(), tasks, env_options=env_options, **options)


if __name__ == "__main__":
    image, names, out, group_size = sys.argv[1:]
    tasks = [{"number": number, "seconds": 0.3} for number in range(1, 51)]
    play(image, tasks, names, group_size=int(group_size), concurrency=16, workers=2, out=out, resume=True)
