"""On a model with so few outcomes that all can be listed, the mean gradient from our batches is the true one.

The true one is the gradient of the expected reward under the sampler, which is written out again here.
"""

import functools

import pytest
import torch

from tests.support.local_checks import KEPT, user
from tests.support.models import tiny_model
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk, training

END = "<SPECIAL_12>"
WORDS = ["0", "1", "2", "x", END]
EPISODES, GROUP, MAX_TOKENS = 1600, 8, 2
NUMBER = {"type": "integer", "minimum": 0, "maximum": 11}
ALLOWED = {(): "012", ("0",): [END], ("1",): ["0", "1", END], ("2",): [END]}
"""What may follow each beginning of such a number."""


def reward_of(text):
    return float(text.startswith("1")) + float(text.endswith("0"))


@functools.cache
def small_model():
    """Return a model that gives no chance to any token but WORDS, and their IDs."""
    ids = hazard_tokenizer().convert_tokens_to_ids(WORDS)
    model = tiny_model(hazard_tokenizer(), "phi", num_hidden_layers=1, initializer_range=0.5)
    model.lm_head.weight.data.mul_(0.15)  # so that every word stays likely, while each context has its own favourites
    model.lm_head.bias.data.fill_(-1e4)[ids] = torch.tensor([0.3, 0.6, 0.0, 0.3, 0.0])
    return model, ids


def outcomes(prompt, temperature=1.0, top_k=5, top_p=1.0, schema=None, said=()):
    """Yield the text and the log probability of each reply that goes on from `said`."""
    model, ids = small_model()
    if END in said or len(said) == MAX_TOKENS:
        yield "".join(said).removesuffix(END), 0.0
        return
    logits = model(torch.tensor([prompt + [ids[WORDS.index(word)] for word in said]])).logits[0, -1, ids] / temperature
    kept = [n for n in logits.argsort(descending=True).tolist() if not schema or WORDS[n] in ALLOWED[said]][:top_k]
    chances = logits[kept].softmax(0)
    kept = [n for rank, n in enumerate(kept) if chances[:rank].sum() < top_p]
    for n, logprob in zip(kept, logits[kept].log_softmax(0), strict=True):
        for text, rest in outcomes(prompt, temperature, top_k, top_p, schema, (*said, WORDS[n])):
            yield text, logprob + rest


def gradient(value):
    model, _ = small_model()
    parts = torch.autograd.grad(value, list(model.lm_head.parameters()), retain_graph=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize(
    "sampler", [{}, {"temperature": 0.5}, {"top_p": 0.6}, {"top_k": 2}, {"schema": NUMBER}], ids=lambda s: str([*s])
)
def test_the_mean_gradient_is_the_true_one_and_a_trainer_that_ignores_the_sampler_misses_it(sampler):
    async def agent(episode):
        return reward_of((await episode.sample(episode.open([user("Go.")]), **sampler)).reply.content)

    model, _ = small_model()
    policy = sdk.Policy.local(model, tokenizer=hazard_tokenizer(), thinking=False, max_tokens=MAX_TOKENS)
    batch = sdk.rollout(None, policy, [{}] * (EPISODES // GROUP), agent=agent, group_size=GROUP, seed=0)
    prompt = batch[0].segments[0].token_ids[: batch[0].turns[0].spans[0].start]
    listed = [(reward_of(text), logprob.exp(), logprob) for text, logprob in outcomes(prompt, **sampler)]
    mean = sum(reward * chance for reward, chance, _ in listed)
    true = gradient(mean)
    each = [(chance.item(), reward - mean.item(), gradient(logprob)) for reward, chance, logprob in listed]
    variance = sum(p * (advantage * score - true).square().sum() for p, advantage, score in each)
    # The baseline is the mean of the others in the group, which adds some noise of its own.
    spread = sum(p * advantage**2 for p, advantage, _ in each) * sum(p * score.square().sum() for p, _, score in each)
    standard_error = ((variance + (spread + true.square().sum()) / (GROUP - 1)) / EPISODES).sqrt()

    def errors_off(data):
        found = gradient((training.logprobs(model, data) * data["advantages"]).sum() / EPISODES)
        return ((found - true).norm() / standard_error).item()

    data = batch.to_torch()
    # With plain sampling there is nothing to ignore, so there the control assumes a temperature.
    wrong = {name: value for name, value in data.items() if name not in KEPT}
    wrong["temperature"] = torch.full_like(data["temperature"], 1.0 if sampler else 0.5)
    right, control = errors_off(data), errors_off(wrong)
    print(f"{sampler}: {len(listed)} outcomes; off by {right:.1f} standard errors, and the control by {control:.1f}")
    assert standard_error < 0.1 * true.norm() and right < 3 < control
