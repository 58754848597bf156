"""A `Prompt` reads as the list of its IDs, however it was built."""

import json
import random

import pytest

from tests.support.scripted_engine import ScriptedEngine, assert_exact, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.types import Prompt, Request


def test_any_tree_of_prompts_reads_as_its_lists():
    rng = random.Random(0)
    first = [rng.randrange(2**32) for _ in range(2500)]
    made = [(Prompt(), []), (Prompt.of(first), first)]
    for _ in range(200):
        parent, ids = rng.choice(made)
        added = [rng.randrange(2**32) for _ in range(rng.choice([0, 1, 40]))]
        made.append((child := parent.extended(added), ids + added))
        assert child.extends(parent) and parent.extends(child) == (not added)
    for prompt, ids in made:
        start = rng.randrange(len(ids) + 2)
        assert (prompt.length, prompt.ids(), prompt.ids(start), prompt.ids(max(len(ids) - 3, 0))) == (
            len(ids),
            ids,
            ids[start:],
            ids[-3:],
        )


def test_a_prompt_that_is_rendered_again_shares_its_unchanged_chunks():
    earlier = Prompt.of(list(range(3000)))
    later = Prompt.of([*range(2500), 7], reusing=earlier.all_chunks())
    assert [new is old for new, old in zip(later.chunks, earlier.chunks, strict=True)] == [True, True, False]
    assert not later.extends(earlier)


def test_every_prompt_of_a_tree_gives_its_own_json_and_its_own_beginnings():
    rng = random.Random(0)
    prompts = [(Prompt(), [], 0), (Prompt.of([7] * 2000), [7] * 2000, 2000)]
    for _ in range(300):
        prompt, ids, root = rng.choice(prompts)
        added = rng.choices([0, 1, 11, 150_000], k=rng.randrange(4))
        prompts.append((prompt := prompt.extended(added), ids := ids + added, root))
        length = rng.randint(root, len(ids))
        assert json.loads(prompt.json()) == ids
        assert json.loads(prompt.first(length).json()) == prompt.first(length).ids() == ids[:length]


def test_a_request_sends_the_ids_that_an_engine_has_changed():
    prompt = Prompt.of([1]).extended([2])
    request = Request(prompt_ids=prompt, max_tokens=1)
    assert request.prompt_json() == b"[1,2]"
    request.prompt_ids.append(3)
    assert (request.prompt_json(), prompt.json()) == (b"[1,2,3]", b"[1,2]")


@pytest.mark.parametrize("in_place", [False, True])
def test_an_engine_that_changes_its_request_does_not_change_later_prompts(in_place):
    class AddsAStart(ScriptedEngine):
        async def generate(self, request):
            generation = await super().generate(request)
            if in_place:
                request.prompt_ids.insert(0, 0)
            else:
                request.prompt_ids = [0, *request.prompt_ids]
            return generation

    engine = AddsAStart(hazard_tokenizer(), wordle_script())
    assert_exact(sdk.rollout("wordle", engine.policy(), seed=0), engine.log)
