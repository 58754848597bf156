"""Wordle's task and its options. What a task gives wins over the option of the same name."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from tokengym.environments.core.environment import PathText
from tokengym.environments.wordle.lexicon import BUILT_IN_LENGTHS, Lexicon, lexicon_of
from tokengym.environments.wordle.word_lists import MAX_WORD_LENGTH, normal_word, read_word_list
from tokengym.errors import require_extra

USUAL_LENGTH, USUAL_TURNS = 5, 6
WordLength: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_WORD_LENGTH)]
Turns: TypeAlias = Annotated[int, Meta(ge=1, le=100)]


class WordleTask(Struct, omit_defaults=True):
    custom_target: str
    """The secret: any allowed guess."""
    word_length: WordLength | None = None
    max_turns: Turns | None = None

    def __post_init__(self) -> None:
        self.custom_target = normal_word(self.custom_target)


class WordleOptions(Struct, dict=True):
    max_turns: Turns = USUAL_TURNS
    word_length: WordLength | None = None
    """By default 5, or the length of the user's own words. The built-in lists have 3 to 8 letters."""
    hard_mode: bool = False
    """Greens must stay, and revealed letters must be used again. A breach is an invalid guess."""
    reward: Literal["standard", "shaped"] = "standard"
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
    """`random` guesses any word that is still possible."""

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
