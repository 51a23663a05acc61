"""The package's lazily imported public names."""

import ast
from pathlib import Path

import gluon_car
from tests.support.helpers import run_python


def test_dir_lists_public_api_without_importing_it():
    code = (
        "import sys, gluon_car;"
        "print(*(name for name in dir(gluon_car) if not name.startswith('_')));"
        "assert 'numpy' not in sys.modules"
    )
    assert run_python(code).split() == sorted(gluon_car._API)


def test_type_checking_imports_match_lazy_imports():
    tree = ast.parse(Path(gluon_car.__file__).read_text("utf-8"))
    (type_checking_block,) = (node for node in tree.body if isinstance(node, ast.If))
    modules_by_name = {
        alias.name: statement.module.removeprefix("gluon_car.")
        for statement in type_checking_block.body
        for alias in statement.names
    }
    assert modules_by_name == gluon_car._API
    assert sorted(gluon_car.__all__) == sorted(gluon_car._API)
