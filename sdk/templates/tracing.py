"""Runs a chat template once, and replays that run on other texts, so that a turn need not render its whole history.

`JinjaSandbox` is the dialect of Jinja that chat templates are written in. Importing transformers' own would import
torch. `TracingSandbox` runs a template with numbered holes in place of the messages' texts. Joining and moving texts
just carries the holes along. Whatever looks inside a text (trimming, searching, quoting) is recorded in a `Trace`.

A recorded step either makes a new text, or is a guard: an answer that the template may have branched on. If every guard
gives the same answer on other texts, the template would take the same path, so a `TracedRendering` only has to fill the
holes. Control tokens then come from the template's own output alone, whatever the texts spell.
"""

import functools
import json
import operator
import re
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokengym.sdk.templates.codec import Controls, Markup, is_shielded, unshield

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(Extension):
    """`{% generation %}` marks what trainers should mask. It renders its body, in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class JinjaSandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = to_json
        self.globals["raise_exception"] = _raise_exception

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds a message's field by way of an exception, which is a quarter of a long history's render."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# A hole is its number between two halves of a character, which no text that reaches the template can hold.
_HOLE = re.compile("\ud800([0-9]+)\ud801")

Values = list[Any]
Getter = Callable[[Values], Any]


class Untraceable(Exception):
    """The template did something to a text that a step cannot record, so it is rendered whole on every turn."""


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


_trace: ContextVar[Trace] = ContextVar("trace")

_TYPE_TESTS = {"defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number", "string"}
_TYPE_TESTS |= {"mapping", "iterable", "sequence", "callable"}
_BLIND_TO_TEXT = {"default", "d", "safe", "string"}
"""Filters that pass a string on unread."""
_BLIND_TO_ITEMS = {"default", "d", "length", "count", "first", "last", "list", "items", "reverse"}
_BLIND_TO_ITEMS |= {"map", "select", "reject", "selectattr", "rejectattr", "attr", "batch", "slice"}
"""Filters that read no string inside a collection, except through another filter or test."""
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "gt", "lt")},
    "gteq": operator.ge,
    "lteq": operator.le,
    "in": lambda item, whole: item in whole,
    "notin": lambda item, whole: item not in whole,
}


class TracingSandbox(JinjaSandbox):
    intercepted_binops = frozenset({"+", "%"})

    def __init__(self) -> None:
        super().__init__()
        self.optimized = False
        tests: dict[str, Any] = self.tests
        self.tests = {name: f if name in _TYPE_TESTS else _traced(name, f) for name, f in tests.items()}
        self.filters = {name: _traced(name, f) for name, f in self.filters.items()}
        self.filters |= {"_compare": _compare, "_item": self._item, "_slice": _slice, "_pin": _pin, "_each": _each}

    def compile_traced(self, source: str) -> Callable[[Trace, dict[str, Any]], str]:
        tree = _Instrument().visit(self.parse(source)).set_lineno(1).set_environment(self)
        template = self.from_string(tree)

        def render(trace: Trace, variables: dict[str, Any]) -> str:
            token = _trace.set(trace)
            try:
                return template.render(variables)
            finally:
                _trace.reset(token)

        return render

    def call(self, context: Context, callee: Any, /, *args: Any, **keywords: Any) -> Any:
        owner = getattr(callee, "__self__", None)
        own = {name: value for name, value in keywords.items() if name not in ("_loop_vars", "_block_vars")}
        if isinstance(owner, str) and (callee.__name__ != "join" or isinstance(args[0], str)):
            method = functools.partial(getattr(type(owner), callee.__name__), **own)
            writes = callee.__name__ == "replace" and _holds_control(args[1:])
            return _apply(method, owner, *args, writes_operands=writes)
        if isinstance(owner, list | tuple):
            return _apply(getattr(type(owner), callee.__name__), owner, *args)
        if isinstance(pattern := getattr(getattr(callee, "__wrapped__", None), "__self__", None), str):
            # The sandbox's own `str.format`.
            if is_symbolic([pattern, own]):
                raise Untraceable
            return _apply(lambda _, *values: callee(*values, **own), pattern, *args, writes_operands=True)
        if owner is not None and not isinstance(owner, str):
            # A key to look up, or an item to count. What follows it, such as a default, is only passed on.
            args = (*map(_pin, args[:1]), *args[1:])
        return super().call(context, callee, *args, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        # Adding to a `safe` string escapes the other side.
        if operator == "%" or hasattr(left, "__html__") or hasattr(right, "__html__"):
            return _apply(self.binop_table[operator], left, right, writes_operands=True)
        return left + right

    def _item(self, whole: Any, key: Any) -> Any:
        return _apply(self.getitem, whole, key) if isinstance(whole, str) else self.getitem(whole, _pin(key))


class _Instrument(NodeTransformer):
    """Rewrites the operations that Jinja compiles to bare Python as filters."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        self.generic_visit(node)
        tests, left = [], node.expr
        for operand in node.ops:
            # A length is compared as one step, so that a replay does not need the very same length.
            measured = left.node if isinstance(left, nodes.Filter) and left.name in ("length", "count") else None
            arguments = nodes.Const(operand.op), operand.expr, nodes.Const(measured is not None)
            tests.append(_filter(measured or left, "_compare", *arguments))
            left = operand.expr
        return functools.reduce(nodes.And, tests)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Expr:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            bounds = (bound or nodes.Const(None) for bound in (node.arg.start, node.arg.stop, node.arg.step))
            return _filter(node.node, "_slice", *bounds)
        return _filter(node.node, "_item", node.arg)

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = _filter(node.key, "_pin")
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filter(node.iter, "_each")
        return node

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [part if isinstance(part, nodes.TemplateData) else _filter(part, "string") for part in node.nodes]
        return node

    visit_Concat = visit_Output


def _filter(value: Any, name: str, *arguments: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, name, list(arguments), [], None, None)


def _apply(function: Callable[..., Any], *operands: Any, writes_operands: bool = False) -> Any:
    if is_symbolic(operands):
        return _trace.get().apply(function, *operands, writes_operands=writes_operands)
    return function(*operands)


def _holds_control(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, str) and _trace.get().controls.pattern.search(value) for value in values)


def _traced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def traced(*args: Any, **keywords: Any) -> Any:
        if name in (_BLIND_TO_TEXT if isinstance(args[subject], str) else _BLIND_TO_ITEMS):
            return function(*args, **keywords)
        args = tuple(map(_listed, args))
        only_moves = (name == "dictsort" and len(args) == 1) or (
            name == "join" and isinstance(args[subject], list) and all(isinstance(item, str) for item in args[subject])
        )
        if only_moves and not keywords:
            return function(*args)
        if is_symbolic(keywords):
            raise Untraceable
        if not is_symbolic(args):
            return function(*args, **keywords)
        writes = name != "replace" or _holds_control(args[subject + 2 :])
        return _apply(functools.partial(function, **keywords), *args, writes_operands=writes)

    return traced


def _compare(left: Any, name: str, right: Any, by_length: bool) -> Any:
    compare = _COMPARISONS[name]
    if by_length and isinstance(left, str):
        return _apply(lambda text, other: compare(len(text), other), left, right)
    if isinstance(right, dict) and name in ("in", "notin"):
        right = dict.fromkeys(right)
    return _apply(compare, len(left) if by_length else left, _listed(right))


def _listed(value: Any) -> Any:
    """A lazy collection as a list, in which holes can be seen."""
    return list(value) if isinstance(value, Iterator | KeysView | ValuesView | ItemsView) else value


def _slice(whole: Any, *bounds: int | None) -> Any:
    return _apply(operator.getitem, whole, slice(*bounds)) if isinstance(whole, str) else whole[slice(*bounds)]


def _pin(value: Any) -> Any:
    return _trace.get().pin(value) if isinstance(value, str) and is_symbolic(value) else value


def _each(value: Any) -> Any:
    return _apply(list, value) if isinstance(value, str) else value
