"""Rules for the source that import-linter's contracts do not state."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("calcarine", "decoding", "encoding", "streams")


@pytest.fixture(scope="module")
def trees():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}


def nodes(trees, kind):
    return [(p, n) for p, tree in trees.items() for n in ast.walk(tree) if isinstance(n, kind)]


def test_no_module_is_in_an_import_circle():
    """Imports inside functions and for type checkers count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "streams.stream" in imports["streams.run"]
    imports["calcarine"].discard("calcarine.api")  # a table of names, which is never run
    TopologicalSorter(imports).prepare()  # raises, with the circle


def test_no_class_name_is_defined_twice(trees):
    counts = Counter(node.name for _, node in nodes(trees, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_folder_holds_more_than_20_modules(trees):
    counts = Counter(path.parent for path in trees if path.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_files_that_share_a_prefix_are_a_package(trees):
    prefixes = Counter(
        path.parent / path.stem.split("_")[0] for path in trees if not path.stem.startswith("_")
    )
    named_after_another = [prefix for prefix in prefixes if prefix.with_suffix(".py") in trees]
    assert [prefix for prefix in named_after_another if prefixes[prefix] > 1] == []
    assert [prefix for prefix, count in prefixes.items() if count > 2] == []


def test_no_loop_only_raises(trees):
    loops = nodes(trees, ast.For)
    assert [f"{p}:{n.lineno}" for p, n in loops if isinstance(n.body[-1], ast.Raise)] == []
