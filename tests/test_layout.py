import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

MAY_IMPORT = {
    "protocol": set(),
    "transforms": set(),
    "sources": {"transforms"},
    "job": {"protocol", "sources", "transforms"},
    "server": {"job", "protocol"},
    "client": {"job", "protocol", "transforms"},
}


def siblings_imported_by(file):
    depth = len(file.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module.partition(".")[0]] if node.module else [name.name for name in node.names]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    assert {name for file in files for name in siblings_imported_by(file)} - {package} <= MAY_IMPORT[package]
