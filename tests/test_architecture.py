"""The rules of the design that import-linter cannot check."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [
    path
    for folder in ("surgery", "passes")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".html", ".yaml") and not path.is_relative_to(ROOT / "surgery/passes")
]


def matching(pattern, paths=SOURCES):
    found = (path for path in paths if re.search(pattern, path.read_text()))
    return {path.relative_to(ROOT).as_posix() for path in found}


def test_no_module_is_part_of_an_import_cycle():
    """Not even through a package's __init__, an import inside a function, or one that is only for annotations."""
    graph = pytest.importorskip("grimp").build_graph("surgery", cache_dir=None)
    order = graphlib.TopologicalSorter({each: graph.find_modules_directly_imported_by(each) for each in graph.modules})
    assert "surgery.passes.catalog" in list(order.static_order())


def test_only_annotations_use_the_meta_of_nodes_and_values():
    assert matching(r"\.meta\b") == {"surgery/graph/annotations.py"}


def test_the_pass_manager_never_asks_for_the_class_of_a_pass():
    manager = [ROOT / "surgery/pipeline/manager.py", *(ROOT / "surgery/pipeline/instruments").glob("*.py")]
    assert matching(r"(isinstance|type)\((step|final|each)\b", manager) == set()


def test_only_one_module_parses_a_manifest():
    assert matching(r"json\.loads?\(") & matching(r"manifest_path|\.manifest\.json") == {"surgery/deploy/manifest.py"}


def test_only_the_glossary_has_the_words_that_the_field_does_not_use():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    assert matching(r"(?i)\b(islands?|custody|ailing|regrets|gauge)\b", [*SOURCES, *pages]) <= {"docs/glossary.md"}
