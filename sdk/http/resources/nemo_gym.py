"""Plays a NeMo Gym resources server as its own agents would, from rows that hold their prompt and tools.

Unlike them it sends only offered tools' names as paths, and never repeats a request that might be played twice.
"""

import contextlib
import math
import uuid
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from tokengym.environments.core.messages import (
    Ending,
    FinalScore,
    Message,
    Opening,
    Reply,
    Step,
    Task,
    ToolCall,
    content_of,
    images_in,
    sendable,
)
from tokengym.environments.core.responses_api import check_row_media, opening_overrides, response_items, response_params
from tokengym.environments.core.scores import checked_reward, is_unscored
from tokengym.environments.tasks import TaskRow, check_rows
from tokengym.errors import EnvError, UsageError
from tokengym.sdk import http
from tokengym.sdk.http.resources.link import Link, complaint

_PARAMS = "responses_create_params"
_CONTROL_ROUTES = ("seed_session", "verify", "close_session", "aggregate_metrics", "mcp", ".", "..")
_OBJECT = msgspec.json.Decoder(dict[str, Any])


class _Observed(msgspec.Struct):
    observation: str | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = {}


class _ToolOutput(msgspec.Struct):
    call_id: str
    output: Any


_OBSERVED = msgspec.json.Decoder(_Observed)


class _GymSession:
    def __init__(self, link: Link, task: Task) -> None:
        self._link = link
        messages, tools = opening_overrides(task)
        self._opening = Opening(messages or [], tools or [])
        self._row = task if _PARAMS in task else task | {_PARAMS: response_params(messages or [], tools or [])}
        if messages and images_in(messages):  # some may come from the row's columns
            self._row = task | {_PARAMS: self._row[_PARAMS] | {"input": response_params(messages, [])["input"]}}
        self._cookies: dict[str, str] = {}
        self._turn = 0

    async def solve(self, seed: int) -> Reply:
        raise UsageError("A NeMo Gym server has no solver. Use a model.")

    async def _post(self, route: str, request: object, *, repeatable: bool) -> bytes:
        status, reply = await self._link.post(route, request, cookies=self._cookies, repeatable=repeatable)
        if status != 200:
            raise EnvError(f"{self._link.url}/{route} answered {status}: {complaint(reply)}")
        return reply

    def _numbered(self, reply: Reply) -> Reply:
        reply.number_calls(self._turn)
        self._turn += 1
        return sendable(reply)

    def _with_response(self, messages: list[Message]) -> Task:
        response = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": 0,
            "model": "tokengym",
            "output": [item for index, message in enumerate(messages) for item in response_items(message, index)],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }
        return self._row | {"response": response}


class ToolRouteSession(_GymSession):
    """`/seed_session`, a route for each tool, and `/verify`."""

    async def start(self) -> Opening:
        await self._post("seed_session", self._row, repeatable=True)
        return self._opening

    async def step(self, reply: Reply) -> Step:
        reply = self._numbered(reply)
        messages = [call.result(await self._answer(call)) for call in reply.calls] + reply.error_messages()
        return Step(messages, done=not messages)

    async def finish(self, transcript: list[Message], ending: Ending | None = None) -> FinalScore:
        request = self._with_response(sendable(transcript[len(self._opening.transcript) :]))
        if ending and ending.stop_reason in ("length", "context"):
            request["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
        verdict = self._link.read(await self._post("verify", request, repeatable=False), _OBJECT)
        if verdict.get("mask_sample"):
            raise EnvError(f"The server masked this episode: {verdict.get('failure_reason') or 'it gave no reason'}")
        numbers = _numbers({name: value for name, value in verdict.items() if name == "reward" or name not in request})
        if "reward" not in numbers:
            raise EnvError(f"{self._link.url}/verify gave no finite reward.")
        reward = checked_reward(numbers.pop("reward"), f"The reward from {self._link.url}")
        return FinalScore(reward, numbers, _notes(verdict))

    async def close(self) -> None:
        """Do nothing, since this dialect has no way to close."""

    async def _answer(self, call: ToolCall) -> object:
        offered = [tool["function"]["name"] for tool in self._opening.tools]
        if call.name not in offered or call.name in _CONTROL_ROUTES:
            return {"error": f"Unknown tool {call.name[:64]!r}. The tools are: {', '.join(offered) or 'none'}."}
        route = quote(call.name, safe="")
        status, reply = await self._link.post(route, call.arguments, cookies=self._cookies, repeatable=False)
        if status >= 500 or status in (401, 424):
            raise EnvError(f"{self._link.url}/{route} answered {status}: {complaint(reply)}")
        return reply.decode(errors="replace")


class ResetStepSession(_GymSession):
    """`/reset`, `/step` and `/close`."""

    def __init__(self, link: Link, task: Task) -> None:
        super().__init__(link, task)
        self._supports: dict[str, Any] = {}
        self._outcome = FinalScore(0.0)

    async def start(self) -> Opening:
        first = self._link.read(await self._post("reset", self._row, repeatable=True), _OBSERVED)
        self._supports = first.info
        if not (messages := self._opening.messages + _as_user(first.observation)):
            raise UsageError(f"Neither the task nor the server gave a prompt. {_ROWS_ADVICE}")
        return Opening(messages, self._opening.tools)

    async def step(self, reply: Reply) -> Step:
        reply = self._numbered(reply)
        if reply.errors and not reply.calls:  # the server would take it for a reply with no call
            return Step(reply.error_messages())
        request = self._with_response([reply.to_message()])
        if repeatable := self._supports.get("supports_step_idempotency") is True:
            request["_ng_step_request_id"] = uuid.uuid4().hex
        seen = self._link.read(await self._post("step", request, repeatable=repeatable), _OBSERVED)
        try:
            listed = msgspec.convert(seen.info.get("tool_outputs") or [], list[_ToolOutput])
        except msgspec.ValidationError as error:
            raise EnvError(f"{self._link.url}/step gave `tool_outputs` that cannot be read: {error}") from None
        outputs = {item.call_id: item.output for item in listed}
        results = [call.result(outputs[call.id]) for call in reply.calls if call.id in outputs]
        total = checked_reward(self._outcome.reward + seen.reward, f"The sum of the rewards from {self._link.url}")
        self._outcome = FinalScore(total, _numbers(seen.info), _notes(seen.info))
        messages = results + reply.error_messages() + _as_user(seen.observation)
        return Step(messages, seen.reward, seen.terminated or seen.truncated)

    async def finish(self, transcript: list[Message], ending: Ending | None = None) -> FinalScore:
        return replace(self._outcome, unscored=ending is not None and is_unscored(ending, self._outcome.reward))

    async def close(self) -> None:
        if self._supports.pop("supports_explicit_close", None) is True:
            with contextlib.suppress(*http.TransportError):
                await self._link.once("POST", "close", b"{}", 5.0, self._cookies)


DIALECTS: dict[str, type[ToolRouteSession | ResetStepSession]] = {
    "simple_agent": ToolRouteSession,
    "gymnasium_agent": ResetStepSession,
}
_ROWS_ADVICE = f"A NeMo Gym server is played from rows of its own dataset, which hold `{_PARAMS}`."


class GymEnv:
    task_fields: tuple[str, ...] = ()

    def __init__(self, link: Link, name: str, dialect: str) -> None:
        self.name = name
        self._link = link
        self._session = DIALECTS[dialect]

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def make_tasks(self, split: str, seed: int, count: int) -> list[Task]:
        raise UsageError(f"{self._link.url} makes no tasks. {_ROWS_ADVICE} Pass that file as the tasks.")

    async def check_tasks(self, rows: list[TaskRow]) -> list[Task]:
        return check_rows(self, rows)

    def clean_task(self, row: Task) -> Task:
        check_row_media(row)
        messages, _ = opening_overrides(row)
        if not messages and self._session is ToolRouteSession:
            raise UsageError(f"The task has no prompt. {_ROWS_ADVICE}")
        return row

    def open(self, task: Task) -> ToolRouteSession | ResetStepSession:
        return self._session(self._link, task)


def _as_user(observation: str | None) -> list[Message]:
    return [{"role": "user", "content": content_of(observation)}] if observation else []


def _notes(fields: dict[str, Any]) -> dict[str, str]:
    notes = fields.get("episode_notes")
    return {name: str(text) for name, text in notes.items()} if isinstance(notes, dict) else {}


def _numbers(fields: dict[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in fields.items()
        if isinstance(value, int | float) and math.isfinite(value) and not name.startswith(("_", "mask_sample"))
    }
