import os

import pytest

from tests.support.dynamo import dynamo_python
from tests.support.programs import llama_cpp_templates, vllm_server

# The tests start hundreds of Pythons. Each would otherwise compile its packages afresh, and take every core.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")

LONGEST_FIRST = [
    "versions",
    "install",
    "sampling",
    "schemes",
    "container_episodes",
    "recipe",
    "vllm_images",
    "training",
    "harnesses",
    "harbor_tasks",
    "production",
    "real_library",
]
"""These files start before the others, so that parallel workers finish together."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # or pytest-xdist starts with the files that have the most tests


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture
def downloads():
    """Fetch what the tests that run `alone` need, while there is still a network."""
    dynamo_python()
    llama_cpp_templates()


@pytest.fixture(scope="session")
def vllm_url():
    """A real vLLM that serves SMALL_MODEL in float32. Tests that change its weights start their own."""
    if url := os.environ.get("TOKENGYM_TEST_VLLM_URL"):
        yield url
    else:
        with vllm_server() as url:
            yield url
