import ast
import graphlib
import pathlib

import pytest

import safeloader
from examples import python

PACKAGE = pathlib.Path(safeloader.__file__).parent
LAYERS = [
    "_core",
    "_workers",
    "_schema",
    "_checks",
    "_diagnose",
    "_loader",
    "_inspect",
    "_show",
    "_profile",
    "_report",
    "_scan",
    "_guard",
    "_cli",
]
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Every module of the package that it imports, also inside a function or behind TYPE_CHECKING."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            named = tuple(filter(None, (node.module or "").split(".")))
            if node.level or named[0] == "safeloader":
                base = module[: -node.level] + named if node.level else named[1:]
                for name in node.names:
                    yield next(each for each in ((*base, name.name), base, (*base, "__init__")) if each in TREES)


def test_imports_point_one_way_and_never_in_a_circle():
    graph = {module: set(imports_of(module)) for module in TREES}
    graph["_core", "errors"].remove(("__init__",))  # The public exceptions are defined there, above its imports.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100
    for module, imported in graph.items():
        if len(module) > 1:
            allowed = ["_core", "_checks", "_guard"] if module[0] == "_guard" else LAYERS[: LAYERS.index(module[0]) + 1]
            assert {other[0] for other in imported} <= set(allowed), module


def test_no_exception_is_swallowed_outside_the_boundary():
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ExceptHandler) and ast.unparse(node.type) in ("Exception", "BaseException"):
                assert node.name or any(isinstance(each, ast.Raise) for each in ast.walk(node)), (module, node.lineno)
            if isinstance(node, ast.Call) and ast.unparse(node) == "contextlib.suppress(Exception)":
                assert module == ("_core", "user_code")


def test_the_loader_looks_at_its_callers_only_where_it_adapts_to_trainers():
    ways = ("_getframe", "currentframe", "walk_stack", "inspect.stack")
    sources = {
        module: ast.unparse(tree) for module, tree in TREES.items() if module[0] in ("_loader", "_workers", "_scan")
    }
    lookers = [module for module, source in sources.items() if any(way in source for way in ways)]
    assert sorted(lookers) == [("_loader", "resume", "trainers"), ("_loader", "trainers")]


def test_importing_loads_no_optional_package_and_no_compiler():
    code = "import sys, torch; before = set(sys.modules); import safeloader; print(*set(sys.modules) - before)"
    loaded = set(python("-c", code).stdout.split())
    assert "safeloader._scan.api" in loaded
    assert not loaded & {"PIL", "h5py", "tqdm", "pandas", "torchvision", "torch._dynamo", "safeloader._guard.compat"}


@pytest.mark.parametrize("name", ["show", "profile"])
def test_a_tool_is_imported_only_when_it_is_asked_for(name):
    code = f"""
import sys, safeloader, safeloader._cli.arguments
list(safeloader.SafeDataLoader([1.0, 2.0], batch_size=2))
print("safeloader._inspect" in sys.modules, "{name}" in dir(safeloader), hasattr(safeloader, "{name}s"))
from safeloader import {name}
print("safeloader._{name}" in sys.modules)
"""
    assert python("-c", code).stdout.split() == ["False", "True", "False", "True"]
