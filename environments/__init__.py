"""Write an environment once, and run it in process, over HTTP or under gymnasium."""

from tokengym.environments.environment import Environment
from tokengym.environments.messages import Message, Opening, Reply, Step, Tool, ToolCall
from tokengym.environments.tool_environment import ToolEnvironment
from tokengym.environments.tools import ToolError, tool

__all__ = [
    "Environment",
    "Message",
    "Opening",
    "Reply",
    "Step",
    "Tool",
    "ToolCall",
    "ToolEnvironment",
    "ToolError",
    "tool",
]
