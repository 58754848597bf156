from concurrent.futures import ThreadPoolExecutor

from tests.support.chat_env import Chat
from tests.support.exactness import largest_gap
from tests.support.models import save_tiny_model, tiny_model
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk


def test_models_that_load_at_once_are_each_whole_and_so_is_a_later_one(tmp_path):
    folder = save_tiny_model(tmp_path, hazard_tokenizer(), tie_word_embeddings=True)
    model = tiny_model(hazard_tokenizer(), tie_word_embeddings=True)
    batch = sdk.rollout(Chat, sdk.Policy.local(folder), 1, max_tokens=3, on_length="continue")
    assert largest_gap(model, batch) < 1e-3
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda _: sdk.verify(batch, folder).ok, range(24)))
    assert sdk.verify(batch, folder).ok
