import pytest

from tests.support.scripted_engine import ScriptedEngine
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk


@pytest.fixture
def scripted():
    """Makes (policy, engine) for a script, under the template with Nemotron's hazards. Thinking is off by default."""

    def make(script, *, max_context=None, delay=0.0, **options):
        engine = ScriptedEngine(hazard_tokenizer(), script, max_context=max_context, delay=delay)
        return sdk.Policy(engine, tokenizer=hazard_tokenizer(), **{"thinking": False} | options), engine

    return make
