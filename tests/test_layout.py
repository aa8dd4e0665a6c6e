import ast
import pathlib

import safeloader
from examples import python

PACKAGE = pathlib.Path(safeloader.__file__).parent
ROOMS = ["_cli", "_scan", "_loader", "_diagnose", "_checks", "_schema"]


def rooms_imported_by(path):
    home = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*home[: len(home) - node.level + 1], *filter(None, (node.module or "").split("."))]
            yield from ((base or [name.name])[0] for name in node.names)


def test_imports_point_one_way():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.name.startswith("__")]
    assert len(paths) > 50
    for path in paths:
        room = path.relative_to(PACKAGE).parts[0]
        allowed = {room, *(ROOMS[ROOMS.index(room) :] if room in ROOMS else ()), *(["_guard"] * (room == "_cli"))}
        assert set(rooms_imported_by(path)) & {*ROOMS, "_guard"} <= allowed, path


def test_importing_loads_no_optional_package_and_no_compiler():
    code = "import sys, torch; before = set(sys.modules); import safeloader; print(*set(sys.modules) - before)"
    loaded = set(python("-c", code).stdout.split())
    assert "safeloader._scan.api" in loaded
    assert not loaded & {"PIL", "h5py", "tqdm", "pandas", "torchvision", "torch._dynamo"}
