"""What a ``setup.py`` says, as far as that shows without running it."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# So that names which refer to one another come to an end.
_MAX_STEPS = 20_000
_GIVEN = ("FORCE_CUDA", "CUDA_HOME", "CUDA_PATH", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST")


class ListedIn(NamedTuple):
    """Stands for requirements that the script computes, most likely from these files."""

    files: tuple[str, ...]


class Import(NamedTuple):
    module: str
    deferred: bool
    """Within a function, which may never be called."""


class Script:
    def __init__(self, text: str) -> None:
        self._tree = _parsed(text)
        self._nodes = list(ast.walk(self._tree))
        self._steps = 0
        self._assigned: dict[str, list[ast.expr]] = {}
        for node in _statements(self._tree.body):
            self._note(node)

    def argument(self, name: str) -> object:
        """The value given to ``setup()``. None where it is absent."""
        self._steps = 0
        calls = [n for n in self._nodes if isinstance(n, ast.Call)]
        # Older scripts gather the arguments in a dict first.
        for function in ("setup", "dict"):
            for call in (c for c in calls if _called(c) == function):
                for keyword in (k for k in call.keywords if k.arg == name):
                    return self._value(keyword.value)
        for node in (n for n in self._nodes if isinstance(n, ast.Dict)):
            keys = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
            if name in keys and {"name", "version"} <= set(keys):
                return self._value(node.values[keys.index(name)])
        return None

    def requirement_files(self) -> tuple[str, ...]:
        return _files_named(self._nodes)

    def imports(self) -> Iterator[Import]:
        """Those that it cannot do without: not the ones within ``try``."""
        waiting: list[tuple[ast.AST, bool]] = [(self._tree, False)]
        while waiting:
            node, deferred = waiting.pop()
            if isinstance(node, ast.Import):
                yield from (Import(alias.name.split(".")[0], deferred) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield Import(node.module.split(".")[0], deferred)
            elif not (isinstance(node, ast.Try) and _forgives(node)):
                inner = deferred or isinstance(node, ast.FunctionDef)
                waiting += [(child, inner) for child in ast.iter_child_nodes(node)]

    def is_opt_in(self, name: str) -> bool:
        """Whether it imports or uses this name only when the user has set some variable."""
        branches = (n for n in self._nodes if isinstance(n, ast.If) and self._is_off(n.test))
        off = {inner for node in branches for part in node.body for inner in ast.walk(part)}
        imports = {n for n in self._nodes if isinstance(n, ast.alias) and n.name == name}
        uses = {n for n in self._nodes if name in (getattr(n, "id", 0), getattr(n, "attr", 0))}
        return any(found and found <= off for found in (imports, uses))

    def _is_off(self, test: ast.expr) -> bool:
        match self._assignment(test):
            case ast.Compare(left, [ast.Eq()], [ast.Constant(wanted)]):
                return any(value != wanted for value in self._unset(left))
            case other:
                return any(not value for value in self._unset(other))

    def _unset(self, node: ast.expr) -> Iterator[object]:
        """What it comes to, if it reads a variable that a build does not have."""
        match self._assignment(node):
            case ast.Call(function, [ast.Constant(str(variable)), *default]) if (
                ast.unparse(function).endswith(("getenv", "environ.get")) and variable not in _GIVEN
            ):
                yield self._value(default[0]) if default else None

    def _assignment(self, node: ast.expr) -> ast.expr:
        values = self._assigned.get(node.id, []) if isinstance(node, ast.Name) else []
        return values[0] if len(values) == 1 else node

    def _note(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                self._assigned[name] = [value] if value else []
            case ast.Assign([ast.Subscript(ast.Name(name), key)], value):
                self._assigned.setdefault(name, []).append(ast.Dict([key], [value]))
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "update"), [value])):
                self._assigned.setdefault(name, []).append(value)
            case ast.AugAssign(ast.Name(name), ast.Add(), value):
                self._assigned.setdefault(name, []).append(value)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "extend"), [value])):
                self._assigned.setdefault(name, []).append(value)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value])):
                self._assigned.setdefault(name, []).append(ast.List([value]))

    def _value(self, node: ast.expr) -> object:
        self._steps += 1
        with suppress(RecursionError):
            match node if self._steps < _MAX_STEPS else None:
                case ast.Constant(value):
                    return value
                case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                    return [self._value(item) for item in items]
                case ast.Starred(value):
                    return self._value(value)
                case ast.Dict(keys, values):
                    pairs = zip(keys, values, strict=True)
                    return {str(self._value(k)): self._value(v) for k, v in pairs if k}
                case ast.Call(ast.Name("dict"), [], keywords):
                    return {k.arg: self._value(k.value) for k in keywords if k.arg}
                case ast.Subscript(ast.Name(name), ast.Constant(str(key))):
                    return self._entry(name, key)
                case ast.BinOp(left, ast.Add(), right):
                    return _sum([self._value(left), self._value(right)])
                case ast.Name(name) if self._assigned.get(name):
                    return _sum([self._value(part) for part in self._assigned[name]])
        return ListedIn(_files_named(list(ast.walk(node))))

    def _entry(self, name: str, key: str) -> object:
        """Return ``name[key]``, without evaluating the other entries, which may refer to it."""
        for part in reversed(self._assigned.get(name, [])):
            if isinstance(part, ast.Dict):
                for other, value in zip(part.keys, part.values, strict=True):
                    if isinstance(other, ast.Constant) and other.value == key:
                        return self._value(value)
        return ListedIn(())


def _sum(parts: list[object]) -> object:
    if tables := [part for part in parts if isinstance(part, dict)]:
        return {key: value for table in tables for key, value in table.items()}
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "".join(texts)[:100_000]
    # Half of a text is no requirement, and no version.
    return parts[0] if len(parts) == 1 else ListedIn(()) if texts else parts


def _parsed(text: str) -> ast.Module:
    # The second try is for Python 2's print and except.
    older = re.sub(r"(?m)^(\s*)(print|exec) [^(].*", r"\1pass", text)
    for each in (text, re.sub(r"(?m)^(\s*except [^:]+), *(\w+):", r"\1 as \2:", older)):
        with (
            suppress(SyntaxError, ValueError, RecursionError, MemoryError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return ast.parse(each)
    return ast.Module([], [])


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those that run whatever the platform: a branch for Windows must add no requirement."""
    for node in body:
        yield node
        is_main = isinstance(node, ast.If) and "__main__" in ast.dump(node.test)
        if isinstance(node, ast.With | ast.FunctionDef) or (isinstance(node, ast.If) and is_main):
            yield from _statements(node.body)


def _forgives(node: ast.Try) -> bool:
    """Whether it goes on after a failure, rather than only saying what is missing."""
    handling = (inner for handler in node.handlers for inner in ast.walk(handler))
    return bool(node.handlers) and not any(
        isinstance(n, ast.Raise) or (isinstance(n, ast.Call) and _called(n) == "exit")
        for n in handling
    )


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


def _files_named(nodes: list[ast.AST]) -> tuple[str, ...]:
    constants = sorted((n for n in nodes if isinstance(n, ast.Constant)), key=lambda n: n.lineno)
    texts = (n.value for n in constants if isinstance(n.value, str))
    return tuple(text for text in texts if re.fullmatch(r"[\w./-]*req[\w./-]*\.(txt|in)", text))
