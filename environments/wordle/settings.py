"""Defines Wordle's options."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from tokengym.environments.core.environment import PathText
from tokengym.environments.wordle.word_lists import (
    BUILT_IN_LENGTHS,
    MAX_WORD_LENGTH,
    Lexicon,
    lexicon_of,
    read_word_list,
)
from tokengym.errors import require_extra

USUAL_LENGTH, USUAL_TURNS = 5, 6
WordLength: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_WORD_LENGTH)]
Turns: TypeAlias = Annotated[int, Meta(ge=1, le=100)]


class WordleOptions(Struct, dict=True):
    """Wordle's `env_options`. A task's own `word_length` or `max_turns` overrides the option of that name."""

    max_turns: Turns = USUAL_TURNS
    """How many guesses a game allows."""
    word_length: WordLength | None = None
    """The number of letters. By default it is 5, or the length of your own words. The built-in lists have 3 to 8."""
    hard_mode: bool = False
    """Whether greens must stay and revealed letters must be used again. A guess that breaks this is invalid."""
    reward: Literal["standard", "shaped"] = "standard"
    """`standard` is NeMo Gym's reward, which pays only for a win. `shaped` also pays a loss for narrowing the search.
    """
    targets: list[str] | PathText | None = None
    """The secrets, as words or a file. They are allowed guesses too."""
    guesses: list[str] | PathText | None = None
    """The allowed guesses, as words or a file. Without `targets`, they are the secrets too."""
    validation_share: Annotated[float, Meta(ge=0, lt=1)] = 0.15
    """The share of the targets held out of `train`. With 0, both splits are the whole list."""
    examples: bool = False
    """Open with a short practice game, for models that need to be shown a call."""
    board: Literal["text", "picture"] = "text"
    """With `picture`, a guess's feedback is only in a picture of the board."""
    solver: Literal["entropy", "random"] = "entropy"
    """How the solver guesses. `entropy` picks the most informative word, and `random` any that is still possible."""

    def __post_init__(self) -> None:
        if self.board == "picture":
            require_extra("images", "PIL")
        if not self.lexicon(self.length).targets:
            built_in = f"The built-in lists have {BUILT_IN_LENGTHS[0]} to {BUILT_IN_LENGTHS[-1]} letters."
            raise ValueError(f"There are no targets of {self.length} letters. {'' if any(self._lists) else built_in}")

    @cached_property
    def length(self) -> int:
        """The word length of tasks that name none."""
        own = self._lists[0] or self._lists[1]
        if self.word_length or not own:
            return self.word_length or USUAL_LENGTH
        return Counter(map(len, own)).most_common(1)[0][0]

    def lexicon(self, length: int) -> Lexicon:
        """Return the words of this length."""
        if length not in self._lexicons:
            self._lexicons[length] = lexicon_of(length, *self._lists)
        return self._lexicons[length]

    @cached_property
    def _lexicons(self) -> dict[int, Lexicon]:
        return {}  # saves hashing the lists on every episode

    @cached_property
    def _lists(self) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
        # Secrets of several lengths are more often a typo than a plan, unless `word_length` picks among them.
        strict = self.word_length is None
        targets = None if self.targets is None else read_word_list(self.targets, "targets", one_length=strict)
        strict = strict and targets is None
        guesses = None if self.guesses is None else read_word_list(self.guesses, "guesses", one_length=strict)
        return targets, guesses
