"""Play episodes, and get back exactly the tokens that the model saw and sampled.

Importing this loads neither torch nor transformers.
"""

from tokengym.errors import (
    ContextOverflow,
    EngineError,
    EngineUnavailable,
    EnvError,
    EnvUnavailable,
    HistoryError,
    LimitReached,
    SetupError,
    TemplateError,
    TokengymError,
    Unsupported,
    UsageError,
)
from tokengym.sdk.agents.command import Command
from tokengym.sdk.agents.episode import Context, Episode, EpisodeEnv, SampledTurn, Seat
from tokengym.sdk.api import arollout, astream, rescore, rollout, stream
from tokengym.sdk.chat_api.endpoint import Endpoint
from tokengym.sdk.engines.base import Engine, EngineInfo, ScoreRequest, ServedModel, Worker
from tokengym.sdk.engines.routers import RouterConfig, run_router
from tokengym.sdk.flatten import flatten
from tokengym.sdk.parsers import Cursor, Malformed, ToolFormat, parse_reply, register_tool_format
from tokengym.sdk.policy import Policy
from tokengym.sdk.records.batch import Batch, load
from tokengym.sdk.records.trajectory import RunSettings, Segment, Trajectory, Turn
from tokengym.sdk.runs.curriculum import Curriculum
from tokengym.sdk.runs.streams import AsyncStream, Stream
from tokengym.sdk.runs.tasks import Tasks
from tokengym.sdk.types import Generation, Request, Sampling, Scores, Span, WeightSpan
from tokengym.sdk.verify import Verification, verify

__all__ = [
    "AsyncStream",
    "Batch",
    "Command",
    "Context",
    "ContextOverflow",
    "Curriculum",
    "Cursor",
    "Endpoint",
    "Engine",
    "EngineError",
    "EngineInfo",
    "EngineUnavailable",
    "EnvError",
    "EnvUnavailable",
    "Episode",
    "EpisodeEnv",
    "Generation",
    "HistoryError",
    "LimitReached",
    "Malformed",
    "Policy",
    "Request",
    "RouterConfig",
    "RunSettings",
    "SampledTurn",
    "Sampling",
    "ScoreRequest",
    "Scores",
    "Seat",
    "Segment",
    "ServedModel",
    "SetupError",
    "Span",
    "Stream",
    "Tasks",
    "TemplateError",
    "TokengymError",
    "ToolFormat",
    "Trajectory",
    "Turn",
    "Unsupported",
    "UsageError",
    "Verification",
    "WeightSpan",
    "Worker",
    "arollout",
    "astream",
    "flatten",
    "load",
    "parse_reply",
    "register_tool_format",
    "rescore",
    "rollout",
    "run_router",
    "stream",
    "verify",
]
