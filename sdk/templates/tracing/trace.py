"""One run of a template with holes in place of the messages' texts, and its replay on other texts.

Whatever the template does to a text (trim it, search it, quote it) is recorded as a step. A step either makes a new
text, or is a guard: an answer that the template may have branched on. If every guard gives the same answer on other
texts, the template would take the same path, so filling the holes gives just what rendering would. Control tokens
then come from the template's own output alone, whatever the texts spell and however the template alters them.
"""

import re
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from tokengym.sdk.templates.codec import Controls, Markup, is_shielded, unshield

# A hole is its number between two halves of a character, which no text that reaches the template can hold.
_HOLE = re.compile("\ud800([0-9]+)\ud801")

Values = list[Any]
Getter = Callable[[Values], Any]


class Untraceable(Exception):
    """The template did something to a text that a step cannot record."""


class _Step(NamedTuple):
    compute: Getter
    slot: int | None
    """Where the new text goes. It must not be empty, since the template may have tested that."""
    answer: Any = None


class TracedRendering:
    """The steps that read only the first texts (the context's) are apart, so that an episode runs them once."""

    def __init__(self, trace: "Trace", output: str, start_near: str = "") -> None:
        """What lies well before the last `start_near` in the output is left out."""
        self._early, self._late = trace.early_steps, trace.late_steps
        self._size = len(trace.values)
        self._parts = _HOLE.split(output)
        texts = [trace.values[int(part)] if index % 2 else part for index, part in enumerate(self._parts)]
        if found := [index for index, text in enumerate(texts) if start_near and start_near in text]:
            del self._parts[: found[-1] // 2 * 2]
        self._holes = [(index, int(self._parts[index])) for index in range(1, len(self._parts), 2)]
        self._markup_slots = trace.markup_slots
        self._fenced = trace.controls.fenced

    def prepare(self, context_texts: list[str]) -> Values | None:
        values: Values = context_texts + [None] * (self._size - len(context_texts))
        return values if _run(self._early, values) else None

    def run(self, prepared: Values, start: int, texts: list[str]) -> str | None:
        """The markup, or None if the template would take another path on these texts."""
        values = prepared.copy()
        values[start : start + len(texts)] = texts
        return self.fill(values) if _run(self._late, values) else None

    def fill(self, values: Values) -> str:
        parts = self._parts.copy()
        for index, slot in self._holes:
            parts[index] = values[slot] if slot in self._markup_slots else self._fenced(values[slot])
        return "".join(parts)


def _run(steps: list[_Step], values: Values) -> bool:
    try:
        for compute, slot, answer in steps:
            result = compute(values)
            if slot is None:
                if result != answer:
                    return False
            elif result:
                values[slot] = result
            else:
                return False
    except (ValueError, LookupError, TypeError):
        return False
    return True


def hole(slot: int) -> str:
    return f"\ud800{slot}\ud801"


def is_symbolic(value: Any) -> bool:
    """Whether `value` holds a hole or shielded text, and so is not yet what the template thinks it is."""
    if isinstance(value, str):
        return "\ud800" in value or is_shielded(value)
    if isinstance(value, dict):
        return any(map(is_symbolic, value)) or any(map(is_symbolic, value.values()))
    return isinstance(value, list | tuple) and any(map(is_symbolic, value))


class Trace:
    def __init__(self, controls: Controls, context_texts: list[str], texts: list[str]) -> None:
        self.controls = controls
        self.values: Values = context_texts + texts
        self.markup_slots = {slot for slot, text in enumerate(self.values) if isinstance(text, Markup)}
        self.early_steps: list[_Step] = []
        self.late_steps: list[_Step] = []
        self._late_slots = set(range(len(context_texts), len(self.values)))

    def apply(self, function: Callable[..., Any], *operands: Any, writes_operands: bool = False) -> Any:
        """`function(*operands)` on the real texts, recorded, with new holes for any text in its result.

        With `writes_operands`, constant operands may end up in the result; otherwise they are only looked for.
        """
        strings = _strings_in(operands)
        slots = {int(slot) for string in strings for slot in _HOLE.findall(string)}
        late = not slots.isdisjoint(self._late_slots)
        # The template's control tokens survive in a result only if it is computed on markup.
        as_markup = not slots.isdisjoint(self.markup_slots) or any(
            self.controls.pattern.search(string) for string in strings if writes_operands or is_symbolic(string)
        )
        return self._record(_call(function, [self._getter(item, as_markup) for item in operands]), late, as_markup)

    def pin(self, value: Any) -> Any:
        """The real text, for a use such as a dictionary's key. The replay then holds for that text alone."""
        if not isinstance(value, str) or not _HOLE.search(value):
            return value
        text: str = self._getter(value, as_markup=True)(self.values)
        self.apply(unshield(text).__eq__, value)
        return text

    def _record(self, compute: Getter, late: bool, as_markup: bool) -> Any:
        result = compute(self.values)
        if isinstance(result, Iterator):
            return iter(self._record(_call(list, [compute]), late, as_markup))
        steps = self.late_steps if late else self.early_steps
        if isinstance(result, int | float) or not result:
            steps.append(_Step(compute, None, result))
            return result
        kind = type(result)
        if hasattr(result, "__html__"):
            compute, result = _call(str, [compute]), str(result)
        slot = len(self.values)
        self.values.append(result)
        steps.append(_Step(compute, slot))
        if late:
            self._late_slots.add(slot)
        if isinstance(result, str):
            if as_markup:
                self.markup_slots.add(slot)
            return kind(hole(slot))
        if kind not in (list, tuple, dict) or (kind is dict and "role" in result):
            raise Untraceable  # A role would become a text, but templates build control tokens from roles.
        outline = list if kind is dict else len
        steps.append(_Step(_call(outline, [itemgetter(slot)]), None, outline(result)))
        items = {
            key if as_markup else self.controls.shield_all(key): self._record(
                _call(itemgetter(key), [itemgetter(slot)]), late, as_markup
            )
            for key in (result if kind is dict else range(len(result)))
        }
        return items if kind is dict else kind(items.values())

    def _getter(self, operand: Any, as_markup: bool) -> Getter:
        if not is_symbolic(operand):
            return _constant(operand)
        if isinstance(operand, dict):
            pairs = self._getter(list(operand.items()), as_markup)
            return lambda values: dict(pairs(values))
        if not isinstance(operand, str):
            kind, items = type(operand), [self._getter(item, as_markup) for item in operand]
            return lambda values: kind([item(values) for item in items])
        if hasattr(operand, "__html__"):
            return _call(type(operand), [self._getter(str(operand), as_markup)])
        parts: list[Getter] = []
        for index, part in enumerate(_HOLE.split(operand)):
            if index % 2:
                text: Getter = itemgetter(int(part))
                needs_shield = as_markup and int(part) not in self.markup_slots
                parts.append(_call(self.controls.shield, [text]) if needs_shield else text)
            elif part:
                parts.append(_constant(part if as_markup else unshield(part)))
        return parts[0] if len(parts) == 1 else lambda values: "".join([part(values) for part in parts])


def _constant(value: Any) -> Getter:
    return lambda _: value


def _call(function: Callable[..., Any], getters: list[Getter]) -> Getter:
    if len(getters) == 1:
        only = getters[0]
        return lambda values: function(only(values))
    if len(getters) == 2:
        first, second = getters
        return lambda values: function(first(values), second(values))
    return lambda values: function(*[getter(values) for getter in getters])


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _strings_in(list(value.values()))
    if isinstance(value, list | tuple):
        return [string for item in value for string in _strings_in(item)]
    return [value] if isinstance(value, str) else []
