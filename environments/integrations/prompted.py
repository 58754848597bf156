"""The environment behind `make_environment`: it shows a row's prompt, and scores the replies with a rubric."""

from typing import Any, ClassVar

from tokengym.environments.core.messages import Message, Task, images_in
from tokengym.environments.core.task_images import with_task_images
from tokengym.environments.core.task_rows import FileRules
from tokengym.environments.core.tools import ToolEnvironment, as_messages
from tokengym.environments.rewards.rubric import Rubric
from tokengym.environments.tasks.layouts import prompt_in


class PromptRules(FileRules):
    plain_field = "prompt"


class PromptedEnvironment(ToolEnvironment):
    """Opens with the prompt in a task's row. It ends at the first reply that calls no tool."""

    reward: ClassVar[Rubric]
    deterministic = False
    _file_rules = PromptRules()
    _system: ClassVar[str | None] = None

    @classmethod
    def check_task(cls, task: Task, options: Any) -> None:
        messages = cls._messages(task)
        if messages[-1].get("role") == "assistant" and "prompt" not in task and "messages" in task:
            raise ValueError("its `messages` end with the assistant's answer. Leave that out, as in a `prompt` column.")
        images_in(messages)  # which refuses one that is damaged, and a place that no image has filled
        cls.reward.check_task(task)

    def prompt(self) -> list[Message]:
        return self._messages(self.task)

    @classmethod
    def _prompt_of(cls, task: Task) -> str | list[Message]:
        return prompt_in(task)

    @classmethod
    def _messages(cls, task: Task) -> list[Message]:
        prompt = cls._prompt_of(task)
        if not (prompt and isinstance(prompt, str | list)):
            raise ValueError(f"its prompt must be text or a list of messages, not {prompt!r:.60}.")
        messages = with_task_images(as_messages(prompt), task)
        if cls._system and messages[0].get("role") != "system":
            return [{"role": "system", "content": cls._system}, *messages]
        return messages
