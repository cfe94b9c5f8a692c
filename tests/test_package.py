"""The package as a whole: its layers, its public names and their examples."""

import ast
import doctest
import subprocess
import sys
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import labelshift_torch as ls

PACKAGE = Path(ls.__file__).parent
LAYERS = [
    {"core"},
    {"solvers"},
    {"calibration"},
    {"estimators"},
    {"diagnostics"},
    {"alignment", "decisions"},
    {"results"},
    {"streaming", "plots", "tracing"},
    {"reweighting", "discovery"},
    {"engine"},
    {"integrations"},
    {"experiments", "files"},
    {"cli"},
    {"__main__"},
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def test_imports_run_one_way():
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for alias in node.names:
                    area = f"{module}.{alias.name}".split(".")[1]
                    if area != parts[1] and RANKS.get(area, -1) >= RANKS[parts[1]]:
                        upward.append((path.name, area))
    assert not upward


def test_heavy_libraries_load_only_when_needed():
    code = (
        "import sys, labelshift_torch as ls; assert 'torch' not in sys.modules; "
        "print(ls.estimate([[1., -1.], [-1., 1.]], [0, 1], [[1., -1.]])); "
        "assert not {'lightning', 'matplotlib', 'scipy', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_type_checkers_see_every_public_name():
    tree = ast.parse((PACKAGE / "__init__.py").read_text(encoding="utf-8"))
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)}
    assert declared - {None} == set(ls.__all__)


@pytest.mark.parametrize("name", ls.__all__)
def test_public_names_are_documented_and_their_examples_run(name):
    public = getattr(ls, name)
    assert public.__doc__
    runner, names = doctest.DocTestRunner(), vars(import_module(public.__module__))
    for example in doctest.DocTestFinder().find(public, name, globs={**names, "ls": ls}):
        runner.run(example)
    assert runner.failures == 0
