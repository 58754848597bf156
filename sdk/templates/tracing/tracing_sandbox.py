"""Runs a template so that every way of looking inside a text goes through a `Trace`.

Joining texts, and moving them about in lists and dictionaries, needs no record: the holes are carried along.
"""

import functools
import operator
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from tokengym.sdk.templates.tracing.sandbox import JinjaSandbox
from tokengym.sdk.templates.tracing.trace import Trace, Untraceable, is_symbolic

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
