"""Read a ``setup.py`` from its syntax tree, without running it."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

# These two limits stop variables that refer to each other, or that double a string many times.
_MAX_EVALUATION_STEPS = 20_000
_MAX_STRING_LENGTH = 100_000
_VARIABLES_SET_IN_BUILDS = (
    "FORCE_CUDA",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDAARCHS",
    "TORCH_CUDA_ARCH_LIST",
)
_REQUIREMENTS_FILE_NAME = re.compile(r"[\w./-]*req[\w./-]*\.(txt|in)")


class ComputedValue(NamedTuple):
    """A placeholder for a value in ``setup.py`` that cannot be known without running the script."""

    requirements_files: tuple[str, ...] = ()
    """The requirements files named in the value's expression, as in ``read("requirements.txt")``.

    The value is probably the content of these files.
    """


class ScriptImport(NamedTuple):
    """A top-level module that the script imports."""

    module: str
    is_in_function: bool
    """Whether the import is inside a function, where it may never run."""


class SetupScript:
    """A parsed ``setup.py``. A script that cannot be parsed is treated as empty."""

    def __init__(self, text: str) -> None:
        self._tree = _parse_script(text)
        self._nodes = list(ast.walk(self._tree))
        self._evaluation_steps = 0
        # For each variable: the expression assigned to it, then those added with +=, append, etc.
        self._variables: dict[str, list[ast.expr]] = {}
        for statement in _unconditional_statements(self._tree.body):
            self._record_assignment(statement)

    def setup_argument(self, name: str) -> object:
        """Return the value of a keyword argument of ``setup()``, or None if it is not given."""
        self._evaluation_steps = 0
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        # Older scripts collect the arguments in a dict first.
        for function in ("setup", "dict"):
            for call in calls:
                for keyword in call.keywords:
                    if keyword.arg == name and _last_name(call.func) == function:
                        return self._evaluate(keyword.value)
        for node in self._nodes:
            if isinstance(node, ast.Dict):
                keys = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
                if {name, "name", "version"} <= set(keys):
                    return self._evaluate(node.values[keys.index(name)])
        return None

    def computes_argument(self, name: str) -> bool:
        """Return whether a part of an argument of ``setup()`` is known only by running the script.

        A value that is read from a requirements file does not count.
        """
        pending = [self.setup_argument(name)]
        for value in pending:
            if isinstance(value, list):
                pending += value
            elif isinstance(value, ComputedValue) and not value.requirements_files:
                return True
        return False

    def requirements_files(self) -> tuple[str, ...]:
        """Return the requirements files that the script names anywhere, in order."""
        return _find_requirements_files(self._nodes)

    def required_imports(self) -> Iterator[ScriptImport]:
        """Yield the script's imports, except those in a ``try`` block that tolerates a failure."""
        pending: list[tuple[ast.AST, bool]] = [(self._tree, False)]
        while pending:
            node, is_in_function = pending.pop()
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield ScriptImport(alias.name.split(".")[0], is_in_function)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield ScriptImport(node.module.split(".")[0], is_in_function)
            elif not (isinstance(node, ast.Try) and _continues_after_error(node)):
                is_in_function = is_in_function or isinstance(node, ast.FunctionDef)
                pending += [(child, is_in_function) for child in ast.iter_child_nodes(node)]

    def is_opt_in(self, name: str) -> bool:
        """Return whether ``name`` is imported or used only if an environment variable is set.

        For example, ``CUDAExtension`` may be used only under ``if os.getenv("WITH_CUDA"):``.
        """
        skipped_nodes: set[ast.AST] = set()
        for node in self._nodes:
            if isinstance(node, ast.If) and self._is_false_by_default(node.test):
                for statement in node.body:
                    skipped_nodes.update(ast.walk(statement))
        imports = {n for n in self._nodes if isinstance(n, ast.alias) and n.name == name}
        uses = {node for node in self._nodes if _last_name(node) == name}
        return any(nodes and nodes <= skipped_nodes for nodes in (imports, uses))

    def _is_false_by_default(self, condition: ast.expr) -> bool:
        """Return whether a condition tests an environment variable, and is false without it."""
        match self._follow_variable(condition):
            case ast.Compare(left, [ast.Eq()], [ast.Constant(expected)]):
                is_unset, default = self._environment_default(left)
                return is_unset and default != expected
            case other:
                is_unset, default = self._environment_default(other)
                return is_unset and not default

    def _environment_default(self, node: ast.expr) -> tuple[bool, object]:
        """Work out what an expression such as ``os.getenv("NAME", default)`` gives during a build.

        Return ``(True, default)`` if it reads an environment variable that envbuild does not set in
        builds. For any other expression, return ``(False, None)``.
        """
        match self._follow_variable(node):
            case ast.Call(function, [ast.Constant(str(variable)), *default]):
                reads_environment = ast.unparse(function).endswith(("getenv", "environ.get"))
                if reads_environment and variable not in _VARIABLES_SET_IN_BUILDS:
                    return True, self._evaluate(default[0]) if default else None
        return False, None

    def _follow_variable(self, node: ast.expr) -> ast.expr:
        """Return the expression assigned to a variable. Return any other node unchanged."""
        if isinstance(node, ast.Name):
            parts = self._variables.get(node.id, [])
            if len(parts) == 1:
                return parts[0]
        return node

    def _record_assignment(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                self._variables[name] = [value] if value else []
            case ast.Assign([ast.Subscript(ast.Name(name), key)], value):
                self._variables.setdefault(name, []).append(ast.Dict([key], [value]))
            case ast.AugAssign(ast.Name(name), ast.Add(), value):
                self._variables.setdefault(name, []).append(value)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "update" | "extend"), [value])):
                self._variables.setdefault(name, []).append(value)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value])):
                self._variables.setdefault(name, []).append(ast.List([value]))

    def _evaluate(self, node: ast.expr) -> object:
        """Evaluate an expression of literals and variables, or else give a ``ComputedValue``."""
        self._evaluation_steps += 1
        if self._evaluation_steps < _MAX_EVALUATION_STEPS:
            with suppress(RecursionError):
                match node:
                    case ast.Constant(value):
                        return value
                    case ast.List(elements) | ast.Tuple(elements) | ast.Set(elements):
                        return [self._evaluate(element) for element in elements]
                    case ast.Starred(value):
                        return self._evaluate(value)
                    case ast.Dict(keys, values):
                        return {
                            str(self._evaluate(key)): self._evaluate(value)
                            for key, value in zip(keys, values, strict=True)
                            if key
                        }
                    case ast.Call(ast.Name("dict"), [], keywords):
                        return {k.arg: self._evaluate(k.value) for k in keywords if k.arg}
                    case ast.Subscript(ast.Name(name), ast.Constant(str(key))):
                        return self._evaluate_dict_item(name, key)
                    case ast.BinOp(left, ast.Add(), right):
                        return _add_values([self._evaluate(left), self._evaluate(right)])
                    case ast.Name(name) if self._variables.get(name):
                        return _add_values([self._evaluate(part) for part in self._variables[name]])
        return ComputedValue(_find_requirements_files(ast.walk(node)))

    def _evaluate_dict_item(self, name: str, key: str) -> object:
        """Evaluate ``name[key]``, where ``name`` is a dict variable in the script.

        The dict's other items are not evaluated. They may refer to this item, which would loop.
        """
        for part in reversed(self._variables.get(name, [])):
            if isinstance(part, ast.Dict):
                for key_node, value_node in zip(part.keys, part.values, strict=True):
                    if isinstance(key_node, ast.Constant) and key_node.value == key:
                        return self._evaluate(value_node)
        return ComputedValue()


def _add_values(values: list[object]) -> object:
    """Imitate ``+`` on evaluated values: merge dicts, join strings, or else make a nested list."""
    dicts = [value for value in values if isinstance(value, dict)]
    if dicts:
        return {key: value for part in dicts for key, value in part.items()}
    strings = [value for value in values if isinstance(value, str)]
    if len(strings) == len(values):
        return "".join(strings)[:_MAX_STRING_LENGTH]
    if len(values) == 1:
        return values[0]
    if strings:
        # Only a part of the string is known, and that is neither a requirement nor a version.
        return ComputedValue()
    return values


def _parse_script(text: str) -> ast.Module:
    without_print = re.sub(r"(?m)^(\s*)(print|exec) [^(].*", r"\1pass", text)
    converted_from_python2 = re.sub(r"(?m)^(\s*except [^:]+), *(\w+):", r"\1 as \2:", without_print)
    for code in (text, converted_from_python2):
        with (
            suppress(SyntaxError, ValueError, RecursionError, MemoryError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return ast.parse(code)
    return ast.Module([], [])


def _unconditional_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that are not inside an ``if``, such as an ``if`` for Windows only.

    The bodies of functions, ``with`` blocks, ``if __name__ == "__main__"`` and
    ``if os.path.exists("requirements.txt")`` are included.
    """
    for statement in body:
        yield statement
        if isinstance(statement, ast.With | ast.FunctionDef) or (
            isinstance(statement, ast.If) and _is_true_in_builds(statement)
        ):
            yield from _unconditional_statements(statement.body)


def _is_true_in_builds(statement: ast.If) -> bool:
    """Return whether an ``if`` tests only that this is the main script, or that a file exists."""
    match statement.test:
        case ast.Call(function) if _last_name(function) in ("exists", "isfile", "is_file"):
            return bool(_find_requirements_files(ast.walk(statement)))
    return "__main__" in ast.dump(statement.test)


def _continues_after_error(statement: ast.Try) -> bool:
    """Return whether a ``try`` has handlers, and none of them raises or exits."""
    for handler in statement.handlers:
        for node in ast.walk(handler):
            is_exit = isinstance(node, ast.Call) and _last_name(node.func) == "exit"
            if is_exit or isinstance(node, ast.Raise):
                return False
    return bool(statement.handlers)


def _last_name(node: ast.AST) -> str | None:
    """Return ``b`` for the expressions ``b`` and ``a.b``."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return None


def _find_requirements_files(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    constants = [node for node in nodes if isinstance(node, ast.Constant)]
    constants.sort(key=lambda node: node.lineno)
    return tuple(
        node.value
        for node in constants
        if isinstance(node.value, str) and _REQUIREMENTS_FILE_NAME.fullmatch(node.value)
    )
