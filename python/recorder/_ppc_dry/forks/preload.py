"""Runs a program's first imports ahead of it, as far as nothing before them could matter."""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from _ppc_dry.forks.program import Program

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Calls that change neither the environment, nor sys.path, nor the working folder.
_HARMLESS_MODULES = ("time.", "datetime.", "warnings.", "logging.", "os.path.", "faulthandler.")
_HARMLESS_CALLS = {
    *("bool", "dict", "float", "int", "len", "list", "print", "set", "str", "tuple"),
    *("os.getenv", "os.environ.get", "os.getcwd", "Path", "pathlib.Path", "TypeVar", "getLogger"),
}
_HARMLESS_METHODS = {"lower", "upper", "strip", "split", "startswith", "resolve", "absolute"}


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, _DEFINITIONS):
        return not node.decorator_list and _is_harmless(node.args)
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        return all(map(_is_harmless, node.orelse))
    if isinstance(node, (*_IMPORTS, ast.Raise, ast.Assert, ast.AugAssign, ast.With, ast.While)):
        return False
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return False
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        is_known = name in _HARMLESS_CALLS or name.startswith(_HARMLESS_MODULES)
        if not is_known and getattr(node.func, "attr", None) not in _HARMLESS_METHODS:
            return False
    return all(map(_is_harmless, ast.iter_child_nodes(node)))


def _may_use_torch(tree: ast.Module) -> bool:
    modules = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add("" if node.level else str(node.module).partition(".")[0])
    is_plain = modules <= sys.stdlib_module_names - {"importlib", "runpy"}
    return not is_plain and importlib.util.find_spec("torch") is not None


class _Failure:
    """Raises a module's error again when the program imports it, so that it runs only once."""

    def __init__(self, name: str, error: BaseException) -> None:
        self._name = name
        self._error: BaseException | None = error

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == self._name and self._error is not None:
            error, self._error = self._error, None
            raise error


def _keep_for_the_program(error: BaseException) -> None:
    entry = error.__traceback__
    while entry is not None:
        name = entry.tb_frame.f_globals.get("__name__", "__main__")
        if entry.tb_frame.f_code.co_name == "<module>" and name != "__main__":
            sys.meta_path.insert(0, _Failure(name, error.with_traceback(entry)))
            return
        entry = entry.tb_next


class _Importer:
    def __init__(self, file: str, package: str | None) -> None:
        self._file = file
        self._names = {"__name__": "__main__", "__file__": file, "__package__": package}

    def run(self, statements: list[ast.stmt]) -> bool:
        """Says whether it is safe to go on after these."""
        return all(map(self._run_one, statements))

    def _run_one(self, statement: ast.stmt) -> bool:
        if isinstance(statement, _IMPORTS):
            exec(compile(ast.Module([statement], []), self._file, "exec"), self._names)
            return True
        if isinstance(statement, ast.Try):
            return self._try(statement) and self.run(statement.finalbody)
        if (
            isinstance(statement, ast.If)
            and ast.unparse(statement.test) == "__name__ == '__main__'"
        ):
            return self.run(statement.body)
        return _is_harmless(statement)

    def _try(self, statement: ast.Try) -> bool:
        try:
            is_safe = self.run(statement.body)
        except ImportError as error:
            _keep_for_the_program(error)
            catching = {"ImportError", "Exception", type(error).__name__}
            for handler in statement.handlers:
                if handler.type is None or not catching.isdisjoint(
                    each.id for each in ast.walk(handler.type) if isinstance(each, ast.Name)
                ):
                    return self.run(handler.body)
            return False
        return is_safe and self.run(statement.orelse)


@contextlib.contextmanager
def _first_on_the_path(folder: str) -> Iterator[None]:
    """The interpreter adds it only after sitecustomize, and then at the very front."""
    if sys.flags.safe_path:
        yield
        return
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        wanted = list(sys.path)

        def drop_the_second(*_: Any) -> None:
            if sys.path[1:] == wanted:
                del sys.path[0]
                sys.setprofile(None)

        if wanted[:1] == [folder]:
            del sys.path[0]
        else:  # An import has put something before it.
            sys.setprofile(drop_the_second)


def _warm_up() -> None:
    from _ppc_dry import runtime

    runtime.warm_up()


def _import_for(program: Program, name_the_program: Callable[[str], None]) -> None:
    file, package = os.path.abspath(program.name), None
    if program.is_module:
        # To find a module imports its package, which may come to depend on the task.
        top = program.name.partition(".")[0]
        spec = importlib.util.find_spec(top)
        is_package = spec is not None and spec.submodule_search_locations is not None
        if is_package and not program.is_launcher() and importlib.util.find_spec("torch"):
            _warm_up()
        spec = importlib.util.find_spec(program.name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(program.name + ".__main__")
        if spec is None or spec.origin is None:
            return
        file, package = spec.origin, spec.parent
        name_the_program(file)
    with open(file, "rb") as source:
        tree = ast.parse(source.read(), file)
    if not package and not program.is_launcher() and _may_use_torch(tree):
        _warm_up()
    sys.modules["__main__"].__file__ = file
    _Importer(file, package).run(tree.body)


def run(program: Program, name_the_program: Callable[[str], None]) -> None:
    script_folder = os.path.dirname(os.path.realpath(program.name))
    with _first_on_the_path(os.getcwd() if program.is_module else script_folder):
        try:
            _import_for(program, name_the_program)
        except BaseException as error:
            _keep_for_the_program(error)
