"""A changed threshold must invalidate cached comparisons and reach the compiled kernels."""

import ast
from pathlib import Path

import numpy as np
import pytest

from gluon_car.geometry import tolerances
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.shapes.structures import make_mesh
from tests.support import parts

THRESHOLD_NAMES = {name for name in vars(tolerances) if name.isupper()}


def find_threshold_references(node):
    return {
        child.attr
        for child in ast.walk(node)
        if isinstance(child, ast.Attribute) and ast.unparse(child.value) == "tolerances"
    }


@pytest.fixture(scope="module")
def syntax_trees():
    package = Path(tolerances.__file__).parents[1]
    paths = [*package.glob("geometry/**/*.py"), *package.glob("library/duplicates/*.py")]
    return [ast.parse(path.read_bytes()) for path in paths]


def test_fingerprint_depends_on_every_threshold(monkeypatch):
    original = tolerances.compute_tolerances_fingerprint()
    for name in THRESHOLD_NAMES:
        with monkeypatch.context() as patch:
            patch.setattr(tolerances, name, getattr(tolerances, name) * 2)
            assert tolerances.compute_tolerances_fingerprint() != original, name
    assert tolerances.compute_tolerances_fingerprint() == original


def test_every_threshold_is_used(syntax_trees):
    assert set().union(*map(find_threshold_references, syntax_trees)) == THRESHOLD_NAMES


def test_kernels_read_no_threshold_as_global(syntax_trees):
    kernels = [
        node
        for tree in syntax_trees
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(decorator).startswith("jit(") for decorator in node.decorator_list)
    ]
    assert kernels
    assert [kernel.name for kernel in kernels if find_threshold_references(kernel)] == []


def test_changed_threshold_reaches_compiled_kernel(monkeypatch):
    surface = PreparedSurface(make_mesh(*parts.make_part(parts.make_knob)))

    def count_fitted_faces():
        face_indices = np.arange(len(surface.faces))
        fits = surface.fitted_surface.compute_local_fits(
            surface.facets.face_centroids, face_indices
        )
        return np.isfinite(fits.standard_errors).sum()

    assert count_fitted_faces() > 0
    monkeypatch.setattr(tolerances, "FIT_MIN_DEGREES_OF_FREEDOM", tolerances.FIT_MAX_VERTEX_COUNT)
    assert count_fitted_faces() == 0
