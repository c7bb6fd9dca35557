import ast
import graphlib
import importlib.util

import pytest
from helpers import ROOT, run_python

MAY_IMPORT = {
    "ops": set(),
    "config": {"ops"},
    "metrics": {"ops"},
    "data": {"ops"},
    "nn": {"ops"},
    "meta": {"ops", "nn"},
    "detector": {"ops", "nn", "meta", "data", "metrics", "config"},
}


@pytest.fixture(scope="module")
def imports():
    """For each module of the package, those of the package that it imports."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / "torch_bls").rglob("*.py")
    }
    found = {name: set() for name in files if not name.endswith("__init__")}
    for name, imported in found.items():
        for node in ast.walk(ast.parse(files[name].read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                inner = {f"{base}.{alias.name}" for alias in node.names}
                imported |= inner & files.keys() or {base}
    return found


def test_imports_point_one_way(imports):
    for name, imported in imports.items():
        part = name.split(".")[1]
        assert {other.split(".")[1] for other in imported} <= {part} | MAY_IMPORT[part]
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 50


@pytest.mark.toolchain
def test_importing_loads_nothing_heavy():
    script = (
        "import sys, torch_geometric; before = set(sys.modules); import torch_bls;"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(sorted(new - sys.stdlib_module_names - {'torch', 'torch_geometric'}))"
    )
    assert run_python("-c", script).stdout.endswith("['torch_bls']\n")
