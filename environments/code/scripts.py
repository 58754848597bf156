"""Reads a test script without running it: what it imports, what it leaves undefined, and which tests it has."""

import ast
import functools
import symtable
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_WATCH_ONE_PROCESS = {"assertLogs", "assertNoLogs", "assertWarns", "assertWarnsRegex", "warns", "deprecated_call"}
_OTHER_PROCESS = "which cannot reach the model's code, since that runs in another process"


class Script(NamedTuple):
    imported: frozenset[str]
    """The top-level modules that it imports."""
    undefined: frozenset[str]
    """The names that it uses and never binds."""
    defined: frozenset[str]
    """Its top-level functions and classes."""
    never_run: str | None
    """A test or a check that neither the script nor the judge calls, so that any code would pass it."""
    flaw: str | None
    """Something else that it does by which wrong code would pass or right code would fail, and the remedy."""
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
    statements: list[ast.Expr | ast.Assert] = []
    unreachable: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Constant():  # most of a large suite
                pass
            case ast.Attribute(ast.Name("sys"), "stdin", ast.Store()) | ast.Attribute(
                ast.Name("builtins"), _, ast.Store()
            ):
                unreachable.append(ast.unparse(node))
            case ast.Call(ast.Attribute(attr=name)) if name in _WATCH_ONE_PROCESS:
                unreachable.append(name)
            case ast.Call(ast.Name("patch") | ast.Attribute(attr="patch"), [ast.Constant(str(target)), *_]):
                if "mock" in source and target not in ("sys.stdout", "sys.stderr"):
                    unreachable.append(f"patch({target[:80]!r})")
            case ast.Expr() | ast.Assert():
                statements.append(node)
            case ast.Name(name, ast.Load()) | ast.Attribute(attr=name):
                used.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                functions.append(node)
            case ast.Import(aliases):
                imported |= {alias.name.partition(".")[0] for alias in aliases}
            case ast.ImportFrom(str(name)):
                imported.add(name.partition(".")[0])
    unused = [function for function in functions if function.name not in used]
    flaw: str | None
    if "doctest" in imported:
        flaw = "uses doctest, which raises nothing when an example fails. Write the examples with `assert`."
    elif unreachable:
        flaw = f"uses `{unreachable[0]}`, {_OTHER_PROCESS}. Test what the code returns, raises or prints."
    else:
        flaw = next(_ignored_results(tree, functions, statements), None)
    return Script(
        imported=frozenset(imported),
        undefined=_undefined(module),
        defined=frozenset(node.name for node in tree.body if isinstance(node, _Function | ast.ClassDef)),
        never_run=next((function.name for function in unused if _needs_a_caller(function, tree)), None),
        flaw=flaw,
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


def _ignored_results(
    tree: ast.Module, functions: list[_Function], statements: list[ast.Expr | ast.Assert]
) -> Iterator[str]:
    """Describe each place where a script works out whether the code is right, and raises nothing if it is not."""
    for statement in (*tree.body, *(statement for function in functions for statement in function.body)):
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
            yield f"ignores the result of `{ast.unparse(statement)[:80]}`, so wrong code would pass. Use `assert`."
    methods = [member for node in tree.body if isinstance(node, ast.ClassDef) for member in node.body]
    for function in functions:
        is_test = function.name.startswith("test") or function.name == "check"
        if not (is_test and (function in tree.body or function in methods) and _returns_its_result(function)):
            continue
        calls = [ast.unparse(statement) for statement in statements if function.name in _names_in(statement)]
        is_asserted = any(call.startswith(("assert", "self.assert")) for call in calls)
        is_ignored = any(call.startswith(f"{function.name}(") for call in calls)
        if not is_asserted and (is_ignored or not _takes_arguments(function)):
            yield f"ignores what `{function.name}` returns, so wrong code would pass. Use `assert`."


def _names_in(node: ast.AST) -> set[str]:
    return {part.id if isinstance(part, ast.Name) else getattr(part, "attr", "") for part in ast.walk(node)}


def _returns_its_result(function: _Function) -> bool:
    """A test that asserts, and then ends with `return True`, does not count."""
    nodes: list[ast.AST] = [*function.body]
    for node in nodes:
        if not isinstance(node, _Function):
            nodes += ast.iter_child_nodes(node)
    returned = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Return) and node.value} - {"None"}
    if returned == {"True"}:
        asserts = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)
        return not (asserts or any(name.startswith("assert") for name in _names_in(function)))
    return bool(returned)


def _takes_arguments(function: _Function) -> bool:
    names = [argument.arg for argument in function.args.args if argument.arg != "self"]
    return len(names) > len(function.args.defaults) or None in function.args.kw_defaults
