"""Runs the real GRPOTrainer on a tiny model, and keeps what it saw."""

import asyncio
import copy
import random
import statistics
from collections import Counter

import torch
from trl import GRPOConfig, GRPOTrainer

from tests.support.models import tiny_model
from tests.support.tokenizers import hazard_tokenizer


class Watched(GRPOTrainer):
    """Keeps each batch that TRL builds, with the logprobs that TRL itself then gives its tokens."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        ids, mask = (torch.cat([batch[f"prompt_{n}"], batch[f"completion_{n}"]], 1) for n in ("ids", "mask"))
        with torch.no_grad():
            own = self._get_per_token_logps_and_entropies(self.model, ids, mask, batch["completion_ids"].shape[1])[0]
        trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
        self.seen.append(batch | {"own": own, "trained": trained, "episodes": [row["trajectory"] for row in inputs]})
        return batch


def train_with_trl(out, adapter, *, model=None, tasks=4, eval_tasks=None, rewards=(), peft_config=None, **config):
    tokenizer = config.pop("tokenizer", None) or copy.deepcopy(hazard_tokenizer())
    sizes = {"max_steps": 1, "num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 5}
    quiet = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    trainer = Watched(
        model=model or tiny_model(tokenizer),
        processing_class=tokenizer,
        args=GRPOConfig(out, use_cpu=True, bf16=False, **{"learning_rate": 0.01} | sizes | quiet | config),
        train_dataset=adapter.dataset(tasks),
        eval_dataset=eval_tasks and adapter.dataset(eval_tasks),
        rollout_func=adapter.rollout_func,
        reward_funcs=[adapter.reward_func, *rewards],
        peft_config=peft_config,
    )
    trainer.seen = []
    trainer.train()
    return trainer


def asks(text):
    return {"role": "user", "content": text}


async def tree_agent(episode):
    """A trunk, one to three branches, a second root, and a seat that plays in only some episodes."""
    rng = random.Random(episode.seed)
    trunk = await episode.sample(episode.open([asks(f"Count to {episode.task['number']}.")]))
    await asyncio.gather(*(episode.sample(trunk.then(asks("Go on."))) for _ in range(rng.randint(1, 3))))
    await episode.sample(episode.open([asks("Start afresh, " * rng.randint(1, 4))]))
    for name in ["rival", "helper"] if episode.task["seats"] else []:
        if name == "rival" or rng.random() < 0.6:
            seat = episode.seat(name)
            await asyncio.gather(*(seat.sample(seat.open([asks(f"You are the {name}.")])) for _ in range(2)))
            seat.score(rng.random() * 10)
    return rng.random()


def trees(seats):
    return [{"number": number, "seats": seats} for number in (7, 1234567)]


def expected_step(model, batch, loss_type, scale_rewards, learning_rate=0.01):
    """The weights after one step of plain SGD on the policy gradient, from one forward pass for each segment."""
    terms = []
    for record in batch:
        same_seat = [other for other in batch if other.seat == record.seat]
        peers = [other.reward for other in same_seat if other.task_id == record.task_id]
        pool = [other.reward for other in same_seat] if scale_rewards == "batch" else peers
        scale = statistics.stdev(pool) + 1e-4 if scale_rewards != "none" and len(pool) > 1 else 1
        logprobs = []
        for segment in record.segments:
            ids, mask = torch.tensor(segment.token_ids), torch.tensor(segment.loss_mask).bool()
            logprobs.append(model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[mask[1:], 0])
        terms.append((record.reward - statistics.mean(peers)) / scale * torch.cat(logprobs))
    most_seats = max(Counter(record.episode_id for record in batch).values())
    per_completion = sum(term.mean() for term in terms) / (len(batch.seat(None)) * most_seats)
    (torch.cat(terms).mean() if loss_type == "dapo" else per_completion).backward()
    return {name: weight.detach() + learning_rate * weight.grad for name, weight in model.named_parameters()}
