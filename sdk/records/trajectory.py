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
    """One reply of the model, with where its tokens are and what the environment paid for it."""

    spans: list[Span] = []
    """Where its trained tokens are in the record's `segments`."""
    finish_reason: Literal["stop", "length"] | None = None
    """`stop` if the model ended its reply, and `length` if a token limit cut it off."""
    reward: float = 0.0
    """What the environment paid for this turn's step."""
    engine_seconds: float = 0.0
    """How long the episode waited for this reply."""
    env_seconds: float = 0.0
    """How long the environment took to answer it."""
    cached_tokens: int | None = None
    """How many prompt tokens the engine found in its prefix cache. None if the engine does not say."""
    malformed_calls: int = 0
    """How many tool calls the model attempted that could not be parsed."""
    missing_stop_token: bool = False
    """Whether the engine said `stop` but gave no stop token. An untrained one then closes the turn."""
    parent: int | None = None
    """The index of the turn that this one continues. None for the first turn of a conversation."""
    messages: list[Message] = []
    """The messages that came since the parent turn, and last this turn's reply. The oldest files lack them."""
    tools: list[Tool] | None = None
    """The tools of the conversation that this turn starts, if they differ from the record's `tools`."""
    train: bool = True
    """Whether the turn is trained. If not, it has no `spans`, and its tokens are only context for other turns."""
    sampling: Sampling | None = None
    """Its temperature, top-p and top-k, if they differ from the run's."""
    max_tokens: int | None = None
    """Its token limit, if that differs from the run's."""
    stop: str | None = None
    """The stop string that ended it, if one did."""
    prefix_lost_at: int | None = None
    """If the agent edited its history before this turn, the index of the first edited message. The prompt could then
    not continue from the earlier tokens."""
    routed_experts: Routing | None = None
    """The experts that ran for each token, if the policy had `routed_experts`. `to_torch(routed_experts=True)` turns
    them into a tensor."""
    decoded: DecodedReply | None = None
    """The sampled text before parsing, for reward functions that read it. None if it is just the reply's `content`."""
    kept: KeptSets | None = None
    """For each token, the set that it was drawn from after top-p, top-k or a schema, if the engine said. With them, the
    turn's logprobs are processed, whatever the run's `logprob_mode`."""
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
    """The settings with which a run played its episodes. They never include a key, a header or an address."""

    engine: str = ""
    """The kind of policy that played, such as `vllm`, `local`, `openai` or `solver`."""
    model: str | None = None
    """The model's name, or its folder."""
    template_hash: str | None = None
    """A hash of the chat template, which tells whether two runs used the same one."""
    tool_format: str | None = None
    """The name of the syntax in which the model's tool calls were read."""
    history: History | None = None
    """How each prompt followed from the earlier turns."""
    thinking: bool | None = None
    """Whether reasoning was switched on or off. None left it to the template."""
    thinking_budget: int | None = None
    """After how many tokens of a turn its reasoning was closed."""
    sampling: Sampling | None = None
    """The temperature, top-p and top-k."""
    logprob_mode: LogprobMode | None = None
    """Whether logprobs were taken before (`raw`) or after (`processed`) temperature, top-p and top-k."""
    seed: int | None = None
    """The run's seed, also if it was drawn at random. Pass it as `seed` to play the same run again."""
    split: str | None = None
    """The split from which the environment made tasks."""
    group_size: int | None = None
    """How many episodes were played of each task."""
    env_options: dict[str, Any] = {}
    """The environment's options, with any credentials hidden."""
    max_tokens: int | None = None
    """The most tokens in one turn."""
    max_context: int | None = None
    """The most tokens in one conversation."""
    max_steps: int | None = None
    """The most model turns in one episode."""
    on_length: Literal["stop", "continue"] = "stop"
    """Whether a turn that was cut off ended its episode (`stop`), or went to the environment (`continue`)."""
    task_count: int | None = None
    """How many tasks the run had, if that was known when it began."""
    tokenizer: str | None = None
    """The tokenizer's name, or its folder."""
    stop: tuple[str, ...] = ()
    """The strings that ended a turn."""
    agent: str | None = None
    """The name of the agent's function. None for the default loop."""
    score_group: str | None = None
    """The name of the function that gave each group its rewards, if there was one."""
    seats: tuple[str, ...] = ()
    """The names of the seats that other policies than the main one played."""
    routed_experts: bool = False
    """Whether the turns record which experts ran."""
    processor_options: dict[str, Any] = {}
    """The settings of the model's image processor."""
    teacher: str | None = None
    """The model that scored the sampled tokens, if one did."""


class Trajectory(Struct, kw_only=True):
    """The record of one episode: its task, its messages, its reward and its tokens.

    An episode with several seats has one record for each seat. A trajectory file has one record on each line.
    """

    format: int = 1
    """The version of the record's format. It is 2 with images or kept sets, which a reader of format 1 would train on
    wrongly."""
    run_id: str
    """Identifies the run. Records with the same `run_id` and `group` share a baseline."""
    env: str
    """The environment's name."""
    task: Task
    """The task that was played."""
    task_id: str
    """A hash of the environment's name and the task, which is the same in every run."""
    group: int
    """The number of its group in the run, from 0. A group is the episodes that played one task together."""
    sample: int
    """Its number in its group, from 0."""
    reward: float | None
    """The total reward. It is None after an error, so that an outage never enters a baseline."""
    stop_reason: StopReason
    """Why it ended: it was `done`, it used up `max_steps`, a turn reached `max_tokens` (`length`), the `context` was
    full, or there was an `error`."""
    error: str | None = None
    """What went wrong, if `stop_reason` is `error`."""
    on_policy: bool
    """Whether the tokens are exactly those that the model saw and sampled. It says nothing of how old the weights
    were."""
    metrics: dict[str, float] = {}
    """Numbers that the environment or the agent reported, such as `won`. They are not part of the reward."""
    run: RunSettings = RunSettings()
    """The settings with which it was played."""
    turns: list[Turn] = []
    """Every reply of the model, in all branches."""
    messages: list[Message] = []
    """The final conversation, as chat messages."""
    tools: list[Tool] = []
    """The tools that the model was offered, as OpenAI function schemas."""
    segments: list[Segment] = []
    """The rows to train on. There is more than one if the episode branched, or if a prompt did not continue the earlier
    tokens. They take little memory until this field is first read."""
    final: int | None = None
    """The index in `turns` of the last turn of the final conversation."""
    episode_id: str | None = None
    """An ID that the records of all the seats of one episode share. From the gateway, it is the session's ID."""
    seat: str | None = None
    """The seat's name, or None for the main seat. Another seat's `run_id` ends with `/` and its name, so that it has a
    baseline of its own."""
    group_label: str | None = None
    """What a gateway's client called the group."""
    notes: dict[str, str] = {}
    """Text that the environment or the agent attached, such as a judge's reasons."""
    agent_reward: float | None = _LEFT_OUT
    """The part of `reward` that the agent gave, if it gave one. The rest is the environment's."""
    unscored_by: tuple[Scorer, ...] = _LEFT_OUT
    """Who had not yet given a score when a limit stopped the episode. If they gave another episode of the group a
    reward below 0, this one's `reward` is the lowest of the group."""
    replay: Replay | None = _LEFT_OUT
    """What the environment was sent and what it answered, for `sdk.rescore`. It is kept only if the turns do not show
    that, or if only the scoring failed."""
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
    """Return the record's own list of segments. Unlike `episode.segments`, this leaves them in their compact form."""
    held: list[Segment | PackedSegment] = _segments.__get__(episode)
    return held


def _unpacked_segments(episode: Trajectory) -> list[Segment | PackedSegment]:
    if PackedSegment in map(type, held := held_segments(episode)):
        held[:] = map(unpack, held)
    return held


# msgspec reads the field itself, so encoding, comparing and pickling a record unpack nothing.
Trajectory.segments = property(_unpacked_segments, _segments.__set__)  # type: ignore[assignment]


def _read_as(name: str, empty: object) -> None:
    """Make a field that a line leaves out read as `empty`. Setting it to `empty` leaves it out again."""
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
