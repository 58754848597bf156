"""Open a safe in four tries, from a hint on each dial. No validation code is ever a training secret."""

import hashlib
import re
from dataclasses import dataclass

from tokengym.environments import Reply, ToolCall, ToolEnvironment, tool

DIALS, TRIES, HELD_OUT = 4, 4, 2000


@dataclass(frozen=True)
class Secret:
    code: str


# In the order of a hash, so that the split depends on no seed and follows no pattern of digits.
_CODES = sorted((f"{n:0{DIALS}}" for n in range(10**DIALS)), key=lambda code: hashlib.sha256(code.encode()).digest())
SECRETS = {"validation": list(map(Secret, _CODES[:HELD_OUT])), "train": list(map(Secret, _CODES[HELD_OUT:]))}


def is_code(text):
    return bool(re.fullmatch(f"[0-9]{{{DIALS}}}", text))


def hints(guess, code):
    pairs = zip(guess, code, strict=True)
    return "".join("=" if digit == tried else "+" if digit > tried else "-" for tried, digit in pairs)


class Safe(ToolEnvironment):
    task: Secret
    blocking = False
    solver_can_lose = True

    def __init__(self):
        self.tries, self.won, self.heard = 0, False, []

    @classmethod
    def tasks(cls, options, split, rng):
        return rng.sample(SECRETS[split], len(SECRETS[split]))

    @classmethod
    def check_task(cls, task, options):
        if not is_code(task.code):
            raise ValueError(f"a code has {DIALS} digits, and {task.code!r} does not.")

    def prompt(self):
        return f"Open the safe in {TRIES} tries. Its code has {DIALS} digits."

    @tool
    def try_code(self, code: str) -> dict:
        """Try a code. Each dial answers + if its digit is higher, - if it is lower, and = if it is right."""
        self.tries += 1
        self.won = code == self.task.code
        if self.won or self.tries == TRIES:
            self.end_episode()
        if not is_code(code):
            return {"error": f"A code has {DIALS} digits.", "tries_left": TRIES - self.tries}
        self.heard.append((code, hints(code, self.task.code)))
        return {"hints": self.heard[-1][1], "tries_left": TRIES - self.tries}

    def reward(self, transcript):
        return float(self.won)

    def metrics(self):
        return {"won": self.won, "tries": self.tries}

    def solve(self, rng):
        """A poor teacher: it sets each dial to any digit that fits the hints, where the middle one would always win."""
        fitting = ["0123456789"] * DIALS
        for code, said in self.heard:
            for dial, digits in enumerate(fitting):
                fitting[dial] = [digit for digit in digits if hints(code[dial], digit) == said[dial]]
        return Reply(calls=[ToolCall("try_code", {"code": "".join(map(rng.choice, fitting))})])
