"""Write an environment once, and run it in process, over HTTP or under gymnasium."""

import gymnasium

from tokengym.environments.checking.checker import check_environment
from tokengym.environments.core.deadline import on_cancel
from tokengym.environments.core.environment import Environment, PathText
from tokengym.environments.core.images import read_image
from tokengym.environments.core.messages import Ending, Message, Opening, Reply, Step, Tool, ToolCall, text_of
from tokengym.environments.core.tools import ToolEnvironment, ToolError, tool
from tokengym.environments.gymnasium_env import GymnasiumEnv
from tokengym.environments.integrations.functions import make_environment
from tokengym.environments.integrations.mcp_shapes import McpServer
from tokengym.environments.rewards.judge import Judge
from tokengym.environments.rewards.rubric import Rubric

__all__ = [
    "Ending",
    "Environment",
    "GymnasiumEnv",
    "Judge",
    "McpServer",
    "Message",
    "Opening",
    "PathText",
    "Reply",
    "Rubric",
    "Step",
    "Tool",
    "ToolCall",
    "ToolEnvironment",
    "ToolError",
    "check_environment",
    "make_environment",
    "on_cancel",
    "read_image",
    "text_of",
    "tool",
]

if "Wordle-v0" not in gymnasium.registry:  # in a checkout, this file may also be imported as `environments`
    # Each default wrapper costs as much as a reset. WordleEnv keeps the order itself, and the tests run `check_env`.
    gymnasium.register(
        "Wordle-v0",
        "tokengym.environments.wordle.gymnasium_env:WordleEnv",
        disable_env_checker=True,
        order_enforce=False,
    )
    gymnasium.register("FunctionCalling-v0", "tokengym.environments:GymnasiumEnv", kwargs={"env": "function_calling"})
    gymnasium.register("Helpdesk-v0", "tokengym.environments:GymnasiumEnv", kwargs={"env": "helpdesk"})
