import os

import pytest

from tests.support.programs import vllm_server


@pytest.fixture(scope="session")
def vllm_url():
    """A real vLLM that serves SMALL_MODEL in float32. Tests that change its weights start their own."""
    if url := os.environ.get("TOKENGYM_TEST_VLLM_URL"):
        yield url
    else:
        with vllm_server() as url:
            yield url
