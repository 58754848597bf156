"""Whatever a model hands to a linear layer, the faster kernels give the same product."""

import pytest
import torch
from torch.nn.functional import linear

from tests.support.models import tiny_model
from tokengym.sdk.engines.local import kernels as kernels_module
from tokengym.sdk.engines.local.kernels import fast_kernels
from tokengym.sdk.engines.local.model import CausalLM


@pytest.fixture
def kernels():
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield fast_kernels(CausalLM(tiny_model(97, hidden_size=512)), 100)


@pytest.mark.parametrize("rows", [(), (0,), (1,), (17,), (1, 64), (65,), (2, 3, 40)])
def test_any_shape_and_layout(rows, kernels):
    for step in 1, 2:
        states = torch.randn(*rows, 256 * step)[..., ::step]
        for weight in torch.randn(300, 256), torch.randn(256, 300).T, torch.randn(300, 512)[:, ::2]:
            for bias in None, torch.randn(300 * step)[::step], torch.randn(1):
                with kernels:
                    found = linear(states, weight, bias)
                expected = linear(states.double(), weight.double(), None if bias is None else bias.double())
                torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
                assert found.is_contiguous()


def test_only_plain_float32_goes_to_onednn(kernels):
    def operators(*tensors):
        with torch.profiler.profile() as profile, kernels:
            linear(*tensors)
        return {event.name for event in profile.events()}

    states, weight = torch.randn(32, 256), torch.randn(300, 256)
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert ("mkldnn::_linear_pointwise" in operators(states, weight)) == has_avx512
    assert "aten::linear" in operators(states.bfloat16(), weight.bfloat16())
    assert "aten::linear" in operators(states, weight.to_sparse())
    with torch.autocast("cpu"):
        assert "aten::linear" in operators(states, weight)


def test_onednn_meets_few_shapes_since_it_keeps_code_for_each(monkeypatch):
    shapes = set()

    def product(left, right, bias=None):
        shapes.add((len(left), len(right)))
        return linear(left, right, bias)

    monkeypatch.setattr(kernels_module, "_product", product)
    for count in range(16, 2305):
        assert kernels_module._linear(torch.ones(count, 1), torch.ones(1, 1)).shape == (count, 1)
    assert len(shapes) < 70
