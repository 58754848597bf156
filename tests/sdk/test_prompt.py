"""A `Prompt` reads as the list of its IDs, however it was built."""

import random

from tokengym.sdk.types import Prompt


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
