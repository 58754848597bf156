"""An agent loop for verl, which plays a tokengym episode on verl's own inference servers.

verl gets each episode's exact tokens, with all but the sampled ones masked. An episode stops where it would outgrow
verl's lengths, so nothing is cut afterwards. One that ended in an error enters no baseline.

verl's V1 trainer starts all of a group's episodes together in one worker, where they can be ranked against each other.
Its older trainer spreads them over the workers.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from tokengym import sdk
from tokengym.errors import (
    ContextOverflow,
    EngineError,
    EngineUnavailable,
    EnvError,
    TokengymError,
    Unsupported,
    UsageError,
)
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.policy import completer_of
from tokengym.sdk.records.rows import experts_of
from tokengym.sdk.records.trajectory import Scorer
from tokengym.sdk.records.unscored import costs_of, rank_unscored_last
from tokengym.sdk.runs.sources import EnvLike
from tokengym.sdk.runs.tasks import TasksLike
from tokengym.training.adapting import (
    POLICY_OPTIONS,
    check_names,
    task_of,
    tasks_as_text,
    thinking_of,
    trained_segments,
)
from tokengym.training.failures import WINDOW, FailureWatch, error_of

if TYPE_CHECKING:
    from datasets import Dataset

__all__ = ["AgentLoop", "dataset"]

_log = logging.getLogger("tokengym")

_VERLS_OWN = "trainer_config", "server_manager", "tokenizer", "processor", "dataset_cls", "data_config", "hf_model_type"
_SET_ELSEWHERE = {
    **{name: f"`rollout.{name}`" for name in ("temperature", "top_p", "top_k", "seed")},
    **dict.fromkeys(("workers", "ray", "ray_workers", "concurrency"), "`rollout.agent.num_workers`"),
    **dict.fromkeys(("out", "resume", "overwrite"), "`trainer.rollout_data_dir`"),
    "group_size": "`rollout.n`",
    "score_group": "a reward for each episode alone",
    "split": "dataset(split=...)",
    "processor_options": "`data.mm_processor_kwargs`",
    "routed_experts": "`rollout.enable_rollout_routing_replay`",
}
_NEEDS_V1 = "verl takes that only with `trainer.use_v1=true`."

_policies: dict[tuple[Any, str], asyncio.Future[sdk.Policy]] = {}
"""verl makes a new loop for each episode. Policies are kept here, since a new one must inspect its template again."""
_workers: dict[Any, "_Worker"] = {}
"""The state of each verl worker, keyed by its client for verl's servers, which all of that worker's loops share."""


def dataset(
    env: EnvLike | None,
    tasks: TasksLike,
    *,
    agent_name: str = "tokengym",
    split: str = "train",
    seed: int = 0,
    **options: Any,
) -> "Dataset":
    """Return a data set of tasks for verl, to be saved with `to_parquet`.

    `tasks` is a count, a list or a file. `agent_name` names the entry in verl's agent loop config that plays them.
    `options`, such as `env_options`, are those of `sdk.rollout()`.
    """
    from datasets import Dataset

    rows = [
        {
            "data_source": agent_name,
            "agent_name": agent_name,
            "prompt": [{"role": "user", "content": "."}],  # required, and unused
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": index, "task": task},
        }
        for index, task in enumerate(tasks_as_text(env, read_options(RolloutOptions, options), tasks, split, seed))
    ]
    return Dataset.from_list(rows)


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Plays one episode on verl's servers. Name it as the `_target_` of an entry in `agent_loop_config_path`.

    The entry's other keys are `env`, and the options of `sdk.rollout()` and of a policy, such as `max_steps`, `agent`
    and `history`.
    """

    def __init__(self, env: Any = None, **options: Any) -> None:
        super().__init__(**{name: options.pop(name) for name in _VERLS_OWN if name in options})
        options = {name: _plain(value) for name, value in options.items() if name not in ("name", "tools")}
        check_names(options, "verl", _SET_ELSEWHERE)
        self._policy_options: dict[str, Any] = {
            "thinking": thinking_of(self.apply_chat_template_kwargs, "data.apply_chat_template_kwargs"),
            "routed_experts": bool(self.rollout_config.get("enable_rollout_routing_replay")),
            "processor_options": _plain(self.mm_processor_kwargs) or None,
            "timeout": None,  # verl holds requests for as long as it trains
        } | {name: options.pop(name) for name in POLICY_OPTIONS & options.keys()}
        self._env, self._options = _plain(env), {"max_tokens": self.rollout_config.response_length} | options

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        """Play the row's task, and return a list with one output for each segment.

        verl's older trainer gets a single output, and not a list.
        """
        try:
            return await self._run(sampling_params, row)
        except TokengymError as error:
            if "session_id" in row and not isinstance(error, EnvError | EngineError):
                await _stop_v1_trainer(error, int(row.get("global_steps", 0)))
            raise

    async def _run(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> Any:
        config = self.rollout_config
        if config.temperature and (config.top_p < 1 or config.top_k > 0) and not self.config.trainer.get("val_only"):
            raise UsageError(
                "verl trains over the whole vocabulary, so sampling with top_p or top_k would bias its gradient. Set "
                "`rollout.top_p=1` and `rollout.top_k=-1`. Those in `rollout.val_kwargs` may stay."
            )
        worker, is_v1 = _workers.setdefault(self.server_manager, _Worker()), "session_id" in row
        with worker.playing(row["uid"] if is_v1 else object()) as group:
            batch = await sdk.arollout(
                self._env,
                await self._policy(),
                [task_of((row.get("extra_info") or {}).get("task"), "tokengym.training.verl.dataset()")],
                temperature=sampling_params["temperature"],
                top_p=sampling_params["top_p"],
                top_k=max(sampling_params["top_k"], 0),
                **self._options,
            )
            (episode,) = batch.seat(None)
            group.episodes.append(episode)
        if seat := next((record.seat for record in batch if record.seat and trained_segments(record)), None):
            raise UsageError(
                f"verl has one reward for an episode, so it cannot train seat {seat!r}. Use `train=False`."
            )
        if not is_v1:
            worker.refuse_escaped_costs(episode)
        elif episode.unscored_by:
            await group.ranked.wait()
        if episode.reward is None:
            if not is_v1:
                raise TokengymError(f"An episode failed ({episode.error}), and must be left out. {_NEEDS_V1}")
            _log.warning("An episode failed and is left out: %r", episode.error)
            return []
        outputs = self._outputs(episode, bool(sampling_params.get("logprobs")), int(row.get("global_steps", 0)))
        if not is_v1 and len(outputs) > 1:
            raise UsageError(f"An episode has {len(outputs)} segments. {_NEEDS_V1}")
        for output in outputs:  # the older trainer needs the same keys of every episode, and metrics may differ
            output.extra_fields["reward_extra_info"] = dict(episode.metrics) if is_v1 else {}
        return outputs if is_v1 else outputs[0]

    async def _policy(self) -> sdk.Policy:
        key = self.server_manager, repr(self._policy_options)
        making = _policies.get(key)
        if making is None or (making.done() and (making.cancelled() or making.exception())):
            making = _policies[key] = asyncio.ensure_future(self._new_policy())
        return await asyncio.shield(making)

    async def _new_policy(self) -> sdk.Policy:
        image_options = None if self.processor is None else self._policy_options["processor_options"] or {}
        engine = _Servers(self.server_manager, self.rollout_config, image_options)
        policy = sdk.Policy(engine, **{"tokenizer": self.processor or self.tokenizer} | self._policy_options)
        async with completer_of(policy).running(sdk.RunSettings()):
            return policy

    def _outputs(self, episode: sdk.Trajectory, with_logprobs: bool, now: int) -> list[Any]:
        if own := next((turn.sampling for turn in episode.turns if turn.train and turn.sampling), None):
            raise UsageError(
                f"The agent sampled a trained turn with {own}, and verl would take it for one with "
                f"{episode.run.sampling}. Use `train=False`, or verl's values, which `episode.endpoint()` can force."
            )
        versions = [span.weight_version or "" for turn in episode.turns for span in turn.spans]
        steps = [int(step) for version in versions for step in version.split("..") if step]
        experts = experts_of(episode, 0) if episode.run.routed_experts else []
        # verl takes no empty row, and an episode that sampled nothing still has its place in the baseline.
        filler = sdk.Segment([self.tokenizer.eos_token_id] * 2, [0, 0], [0.0, 0.0])
        outputs = []
        for number, segment in (trained_segments(episode) or {-1: filler}).items():
            ids, mask = segment.token_ids, segment.loss_mask
            start = min(mask.index(1) if any(mask) else 1, self.rollout_config.prompt_length)
            images = episode.images[number] if episode.images and number >= 0 else []
            output = AgentLoopOutput(
                prompt_ids=ids[:start],
                response_ids=ids[start:],
                response_mask=mask[start:],
                response_logprobs=segment.logprobs[start:] if with_logprobs else None,
                routed_experts=experts[number][: len(ids) - 1] if experts else None,
                multi_modal_data={"images": [shown.image.to_pil() for shown in images]} if images else None,
                reward_score=episode.reward,
                num_turns=len(episode.messages),
                metrics=AgentLoopMetrics(
                    generate_sequences=sum(turn.engine_seconds for turn in episode.turns),
                    tool_calls=sum(turn.env_seconds for turn in episode.turns),
                ),
                extra_fields={
                    "turn_scores": [turn.reward for turn in episode.turns],
                    "tool_rewards": [],
                    "min_global_steps": min(steps, default=now),
                    "max_global_steps": max(steps, default=now),
                },
            )
            outputs.append(output)
        return outputs


class _Group:
    def __init__(self) -> None:
        self.in_play = 0
        self.episodes: list[sdk.Trajectory] = []
        self.ranked = asyncio.Event()
        """This is set once all the episodes have ended, and the unscored ones have their final rewards."""


class _Worker:
    """Sees the episodes of one verl worker together, since verl makes a new loop for each."""

    def __init__(self) -> None:
        self._groups: dict[object, _Group] = {}
        self._failures = FailureWatch()
        self._unchecked: list[str | None] = []
        self._charging: set[Scorer] = set()
        self._unscored: set[Scorer] = set()

    @contextmanager
    def playing(self, key: object) -> Iterator[_Group]:
        """Count an episode as in play during the block, which must add its record to the group's `episodes`."""
        group = self._groups.setdefault(key, _Group())
        group.in_play += 1
        try:
            yield group
        except (EnvError, EngineError) as outage:
            self._unchecked.append(str(outage))
            raise
        finally:
            group.in_play -= 1
            if not group.in_play:
                del self._groups[key]
                self._unchecked += map(error_of, group.episodes)
                rank_unscored_last(group.episodes)
                group.ranked.set()
                self._check_failures()

    def _check_failures(self) -> None:
        """Raise if too many episodes have failed. Failures tend to end first, so this waits for the others to end."""
        if self._unchecked and (not self._groups or len(self._unchecked) >= WINDOW):
            outcomes, self._unchecked = self._unchecked, []
            self._failures.check(outcomes)

    def refuse_escaped_costs(self, episode: sdk.Trajectory) -> None:
        """Raise once a scorer has both charged one episode and left another unscored, whose 0 would rank higher."""
        self._charging |= costs_of(episode)
        self._unscored.update(episode.unscored_by)
        if scorers := self._charging & self._unscored:
            raise UsageError(
                f"A limit stopped an episode before the {min(scorers)} had scored it, and others got rewards below 0, "
                "so being cut off would pay. It must rank last in its group, which needs `trainer.use_v1=true`. Or "
                "give such episodes a score, or shift the rewards so that none is below 0."
            )


async def _stop_v1_trainer(error: TokengymError, step: int) -> None:
    """Make the V1 trainer raise with the error's text.

    It only logs what an agent loop raises, and trains on. But it does raise on a prompt whose status it does not know.
    """
    import transfer_queue

    tag = {"is_prompt": True, "global_steps": step, "status": f"stopped by tokengym. {error}"}
    await transfer_queue.async_kv_put(key="tokengym-stop", partition_id="train", tag=tag)


class _Servers(sdk.Engine):
    """verl's inference servers, whether vLLM or SGLang. A span's version is verl's step, or `first..last`."""

    name = "verl"

    def __init__(self, client: Any, config: Any, image_options: dict[str, Any] | None) -> None:
        """`image_options` are those of verl's processor, and None if it has no processor."""
        self._client, self._config, self._image_options = client, config, image_options
        self._shortest: dict[str, int] = {}
        """The length of each episode's shortest prompt. verl's `response_length` is counted from there."""

    async def require(self, feature: str) -> None:
        if feature != "images":
            raise Unsupported(f"The agent loop cannot ask verl's servers for {feature}.")
        if self._image_options is None:
            raise Unsupported("The model was sent an image, but verl has no processor for it, and would train blind.")

    async def generate(self, request: sdk.Request) -> sdk.Generation:
        config, length, sampling = self._config, len(request.prompt_ids), request.sampling
        start = self._shortest[request.session] = min(length, self._shortest.get(request.session, config.prompt_length))
        limit = min(start + config.response_length, config.get("max_model_len") or 2**32)
        if (max_tokens := min(request.max_tokens, limit - length)) < 1:
            raise ContextOverflow(f"The prompt has {length} tokens, and verl's lengths leave this episode {limit}.")
        prompt_ids, media = list(request.prompt_ids), {}
        if vision := request.vision:
            for shown in reversed(request.images):  # the server expands each placeholder by itself
                prompt_ids[shown.start : shown.end] = [vision.placeholder_id]
            pictures = [shown.image.to_pil() for shown in request.images]
            media = {"image_data": pictures, "mm_processor_kwargs": self._image_options}
        output = await self._client.generate(
            request_id=request.session or secrets.token_hex(16),
            prompt_ids=prompt_ids,
            sampling_params={
                "max_tokens": max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "repetition_penalty": 1.0,
                "stop_token_ids": list(request.stop_token_ids),
                "logprobs": True,
            },
            **media,
        )
        if output.stop_reason not in ("completed", "stop", "length", None):
            raise EngineUnavailable(f"verl's server did not finish the generation: {output.stop_reason!r}.")
        if output.log_probs is None:
            raise EngineError("verl's server returned no logprobs.")
        ids, experts, first = list(output.token_ids), output.routed_experts, request.routed_experts_from
        steps = dict.fromkeys(output.extra_fields.get(f"{end}_global_steps") for end in ("min", "max"))
        return sdk.Generation(
            ids,
            list(output.log_probs),
            # Its vLLM says "completed" of a turn that the model's context cut short, too. A stop token overrules this.
            "stop" if output.stop_reason == "stop" else "length",
            output.extra_fields.get("num_cached_tokens"),
            [sdk.WeightSpan("..".join(str(step) for step in steps if step is not None) or None, 0, len(ids))],
            None if experts is None or first is None else np.asarray(experts)[first:],
        )

    def release(self, session: str) -> None:
        self._shortest.pop(session, None)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
