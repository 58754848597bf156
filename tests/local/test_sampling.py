import pytest
import torch

from tokengym.sdk.engines.local.sampling import sample
from tokengym.sdk.types import Sampling

PROBABILITIES = torch.tensor([0.05, 0.4, 0.0, 0.1, 0.25, 0.0, 0.2])
DRAWS = 100_000


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), PROBABILITIES),
        (Sampling(temperature=0.5), PROBABILITIES**2),
        (Sampling(temperature=0), [0, 1, 0, 0, 0, 0, 0]),
        (Sampling(temperature=1e-300), [0, 1, 0, 0, 0, 0, 0]),
        (Sampling(top_k=2), [0, 0.4, 0, 0, 0.25, 0, 0]),
        (Sampling(top_k=99), PROBABILITIES),
        (Sampling(top_p=0.7), [0, 0.4, 0, 0, 0.25, 0, 0.2]),
        (Sampling(top_k=3, top_p=0.7), [0, 0.4, 0, 0, 0.25, 0, 0]),
    ],
)
@pytest.mark.parametrize("varied", ["seed", "step"])
def test_tokens_follow_the_distribution_and_logprobs_stay_raw(sampling, weights, varied):
    counters = [range(DRAWS), [0] * DRAWS][:: 1 if varied == "seed" else -1]
    tokens, logprobs, _ = sample(PROBABILITIES.log().expand(DRAWS, -1) + 3, [sampling] * DRAWS, *counters)
    expected = torch.as_tensor(weights) / sum(weights)
    shares = torch.tensor(tokens).bincount(minlength=7) / DRAWS
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()
    assert torch.allclose(torch.tensor(logprobs), PROBABILITIES.log()[tokens], atol=1e-5)


def test_a_row_does_not_depend_on_the_others_or_on_rounding():
    logits = torch.randn(90, 5000, generator=torch.Generator().manual_seed(0))
    settings = [Sampling(), Sampling(temperature=0), Sampling(top_p=0.5, temperature=2)] * 30
    seeds = [2**64 - 1 - row for row in range(90)]
    alone = [sample(logits[[row]], [settings[row]], [seeds[row]], [row])[0][0] for row in range(90)]
    assert sample(logits * (1 + 1e-6), settings, seeds, range(90))[0] == alone
