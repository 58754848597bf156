"""Reads a test script without running it: what it imports, what it leaves undefined, and which tests it has."""

import ast
import functools
import symtable
import warnings
from typing import NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Script(NamedTuple):
    imported: frozenset[str]
    """The top-level modules that it imports."""
    undefined: frozenset[str]
    """The names that it uses and never binds."""
    defined: frozenset[str]
    """Its top-level functions and classes."""
    never_run: str | None
    """A test or a check that neither the script nor the judge calls, so that any code would pass it."""
    test_functions: int
    """How many functions and methods it has that the judge will call."""


def read_script(source: str, what: str) -> Script:
    """Describe a script. If it is not valid Python, raise a ValueError that calls it `what`."""
    try:
        return _read(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{what} is not valid Python: {error}") from None


@functools.lru_cache(maxsize=1024)  # a row is read several times for each episode, and a suite can be a megabyte long
def _read(source: str) -> Script:
    with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d", which these data sets are full of
        tree, module = ast.parse(source), symtable.symtable(source, "<test>", "exec")
    imported, used = set(), set()
    functions: list[_Function] = []
    for node in ast.walk(tree):
        match node:
            case ast.Constant():  # most of a large suite
                pass
            case ast.Name(name, ast.Load()) | ast.Attribute(attr=name):
                used.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                functions.append(node)
            case ast.Import(aliases):
                imported |= {alias.name.partition(".")[0] for alias in aliases}
            case ast.ImportFrom(str(name)):
                imported.add(name.partition(".")[0])
    unused = [function for function in functions if function.name not in used]
    return Script(
        imported=frozenset(imported),
        undefined=_undefined(module),
        defined=frozenset(node.name for node in tree.body if isinstance(node, _Function | ast.ClassDef)),
        never_run=next((function.name for function in unused if _needs_a_caller(function, tree)), None),
        test_functions=sum(f.name.startswith("test") and not _takes_arguments(f) for f in functions),
    )


def _undefined(module: symtable.SymbolTable) -> frozenset[str]:
    scopes, symbols = [module], []
    for scope in scopes:
        scopes += scope.get_children()
        symbols += [symbol for symbol in scope.get_symbols() if scope is module or symbol.is_global()]
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return frozenset(symbol.get_name() for symbol in symbols if symbol.is_referenced()) - bound


def _needs_a_caller(function: _Function, tree: ast.Module) -> bool:
    if function.name.startswith("test"):
        return _takes_arguments(function)
    return function in tree.body and ast.Assert in map(type, ast.walk(function))


def _takes_arguments(function: _Function) -> bool:
    names = [argument.arg for argument in function.args.args if argument.arg != "self"]
    return len(names) > len(function.args.defaults) or None in function.args.kw_defaults
