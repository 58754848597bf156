import pytest

from tests.tokens.conversations import table_row
from tests.tokens.families import SOURCES, tokenizer_for


@pytest.mark.parametrize("name", SOURCES)
def test_every_history_mode_is_exact(name):
    assert "| exact |" in table_row(name, tokenizer_for(name), seeds=[4, 5])
