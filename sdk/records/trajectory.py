"""The record of one episode. It grows linearly with the episode, and is one line of a trajectory file.

Every token with `loss_mask` 1 was sampled by the engine, after exactly the tokens before it in its segment, and no
sampled token has mask 1 twice. A record with `on_policy` false makes no such promise.
"""

import hashlib
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct

from tokengym.environments.core.messages import DecodedReply, Ending, Message, Reply, Step, Task, Tool
from tokengym.sdk.records.segment import PackedSegment, unpack
from tokengym.sdk.records.segment import Segment as Segment
from tokengym.sdk.types import KeptSets, LogprobMode, PromptImage, Routing, Sampling, Scores, Span, Vision

NEWEST_FORMAT = 2
_LEFT_OUT: Any = UNSET
"""The default of a field that most records do not need. Their lines lack it, and it reads as None or as empty."""

History = Literal["append", "template", "strict"]
StopReason = Literal["done", "max_steps", "length", "context", "error"]
Scorer = Literal["agent", "environment"]


class Turn(Struct, omit_defaults=True):
    """The record of one reply of the model, and of the environment's step on it."""

    spans: list[Span] = []
    finish_reason: Literal["stop", "length"] | None = None
    reward: float = 0.0
    engine_seconds: float = 0.0
    env_seconds: float = 0.0
    cached_tokens: int | None = None
    """Prompt tokens that the engine did not compute again; None where it does not say."""
    malformed_calls: int = 0
    missing_stop_token: bool = False
    """The engine said `stop` but gave no stop token, so an untrained one closes the turn."""
    parent: int | None = None
    """The index of the turn that it goes on from. None where a conversation starts."""
    messages: list[Message] = []
    """Those that came since its parent, and last its reply. Older files lack this and `parent`: see `with_tree`."""
    tools: list[Tool] | None = None
    """Where it starts a conversation with other tools than the record's."""
    train: bool = True
    """If false it has no spans, and its tokens are at most the context of other turns."""
    sampling: Sampling | None = None
    max_tokens: int | None = None
    """These two are set only where they differ from the run's."""
    stop: str | None = None
    """The stop string that ended it, if one did."""
    prefix_lost_at: int | None = None
    """The index of the first message that a client had changed, so that the prompt could not go on as before."""
    routed_experts: Routing | None = None
    """If the policy was asked for them. `to_torch(routed_experts=True)` puts them together."""
    decoded: DecodedReply | None = None
    """Its tokens as unparsed text, for reward functions that read that. None where the reply's `content` is all."""
    kept: KeptSets | None = None
    """Where sampling left tokens out, and the engine said which it kept. They overrule the run's `logprob_mode`."""
    untrained_tokens: int = 0
    """How many of its tokens are masked out, since a schema constrained them and the engine gave no kept sets."""
    teacher: Scores | None = None
    """A teacher's scores of the tokens in `spans`, in their order."""
    untrained_spans: list[Span] = []
    """Where the `untrained_tokens` are, if a segment holds them."""
    prefill: Message | None = None
    """The start of its reply that the agent or the environment wrote, and the model did not."""


class SavedStep(Struct, omit_defaults=True):
    """A reply that the environment was sent, and its answer."""

    reply: Reply
    step: Step
    turn: int | None = None
    """The index of the turn that sampled the reply, among the turns of `seat`."""
    seat: str | None = None


class Replay(Struct, omit_defaults=True):
    """All that is needed to score an episode again."""

    ending: Ending
    opening: list[Message] = []
    steps: list[SavedStep] = []
    unsent: Message | None = None
    """A last reply that only the reward code saw."""
    decoded: list[DecodedReply] = []
    agent_metrics: dict[str, float] = {}
    agent_notes: dict[str, str] = {}


class RunSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What decides a run's episodes. It never holds a key, a header or an address."""

    engine: str = ""
    model: str | None = None
    template_hash: str | None = None
    tool_format: str | None = None
    history: History | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    sampling: Sampling | None = None
    logprob_mode: LogprobMode | None = None
    seed: int | None = None
    split: str | None = None
    group_size: int | None = None
    env_options: dict[str, Any] = {}
    max_tokens: int | None = None
    max_context: int | None = None
    max_steps: int | None = None
    on_length: Literal["stop", "continue"] = "stop"
    task_count: int | None = None
    tokenizer: str | None = None
    stop: tuple[str, ...] = ()
    agent: str | None = None
    score_group: str | None = None
    """These two are the functions' names."""
    seats: tuple[str, ...] = ()
    """Those that another policy plays than the main one."""
    routed_experts: bool = False
    processor_options: dict[str, Any] = {}
    teacher: str | None = None
    """The model that scored the sampled tokens, if one did."""


class Trajectory(Struct, kw_only=True):
    format: int = 1
    """It is 2 with images or kept sets, which a reader of format 1 would train on wrongly."""
    run_id: str
    env: str
    task: Task
    task_id: str
    group: int
    sample: int
    reward: float | None
    """None after an error, so that an outage never enters a baseline."""
    stop_reason: StopReason
    error: str | None = None
    on_policy: bool
    """Whether the tokens are exact. It says nothing of how fresh the weights were."""
    metrics: dict[str, float] = {}
    run: RunSettings = RunSettings()
    turns: list[Turn] = []
    messages: list[Message] = []
    tools: list[Tool] = []
    segments: list[Segment] = []
    """They are held in arrays until this is first read. `to_torch`, `to_packed` and files leave them so."""
    final: int | None = None
    """The index of the turn whose line `messages` is."""
    episode_id: str | None = None
    """The same for all the seats of an episode."""
    seat: str | None = None
    """None for the main seat. Another's `run_id` ends with `/` and its name, so that it has a baseline of its own."""
    group_label: str | None = None
    """What a gateway's client called the group."""
    notes: dict[str, str] = {}
    agent_reward: float | None = _LEFT_OUT
    """The part of `reward` that the agent gave, if it gave one. The rest is the environment's."""
    unscored_by: tuple[Scorer, ...] = _LEFT_OUT
    """Who had given no score when a limit stopped the episode. If they gave another episode of the group a reward
    below 0, this one's `reward` is the lowest of the group."""
    replay: Replay | None = _LEFT_OUT
    """For `sdk.rescore`, where the turns do not say what the environment was sent, or where only the scoring failed."""
    images: list[list[PromptImage]] = _LEFT_OUT
    """For each segment, the images in its tokens. It is empty if no segment has any."""
    vision: Vision | None = _LEFT_OUT
    """How the model's processor read those images."""


def task_id(env: str, task: Task) -> str:
    """Return an ID for an environment's task, which is the same in every process and every release."""
    return hashlib.blake2b(msgspec.json.encode([str(env), task], order="sorted"), digest_size=8).hexdigest()


def main_run_id(run_id: str, seat: str | None) -> str:
    """Return the run ID of the main seat, given that of any seat of the same run."""
    return run_id.removesuffix(f"/{seat}") if seat else run_id


def format_of(episode: Trajectory) -> int:
    """Return the oldest format whose readers understand this record."""
    return 2 if any(episode.images) or any(turn.kept for turn in episode.turns) else 1


_segments = vars(Trajectory)["segments"]


def held_segments(episode: Trajectory) -> list[Segment | PackedSegment]:
    """The record's own list, with nothing unpacked."""
    held: list[Segment | PackedSegment] = _segments.__get__(episode)
    return held


def _unpacked_segments(episode: Trajectory) -> list[Segment | PackedSegment]:
    if PackedSegment in map(type, held := held_segments(episode)):
        held[:] = map(unpack, held)
    return held


# msgspec reads the field itself, so encoding, comparing and pickling a record unpack nothing.
Trajectory.segments = property(_unpacked_segments, _segments.__set__)  # type: ignore[assignment]


def _read_as(name: str, empty: object) -> None:
    """Have a field that is left out read as `empty`, and be left out again when it is set to that."""
    slot = vars(Trajectory)[name]

    def get(episode: Trajectory) -> object:
        return empty if (value := slot.__get__(episode)) is UNSET else value

    def put(episode: Trajectory, value: object) -> None:
        slot.__set__(episode, UNSET if value == empty else value)

    setattr(Trajectory, name, property(get, put))


_read_as("agent_reward", None)
_read_as("unscored_by", ())
_read_as("replay", None)
_read_as("images", [])
_read_as("vision", None)
