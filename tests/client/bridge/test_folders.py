"""Each part of the bridge imports only those before it."""

import ast

from tests.support.server_process import REPOSITORY_ROOT

BRIDGE = REPOSITORY_ROOT / "client/python/shardplan/torch"

# Planning is every other module at the top, so it does not import the runtime.
ORDER = ["_lowering", "_tracing", "planning", "_runtime", "_parallelize", "_trainer", "__init__"]


def level(part):
    return ORDER.index(part if part in ORDER else "planning")


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (f"{stem}{alias.name}.__init__".split(".") for alias in node.names):
                if name[:2] == ["shardplan", "torch"]:
                    yield name[2] if name[2].startswith("_") else "__init__"


def test_imports_follow_the_order():
    imports = {
        (path.relative_to(BRIDGE).parts[0].removesuffix(".py"), part)
        for path in BRIDGE.rglob("*.py")
        for part in parts_imported_by(path)
    }
    assert {("_tracing", "_lowering"), ("_planning", "_tracing")} <= imports
    assert {(user, part) for user, part in imports if level(part) > level(user)} == set()
