"""A small library and its index, built once per process for the search and update tests."""

import shutil
from functools import cache

import numpy as np
import pytest
import trimesh

from gluon_car import build_index, read_shape
from gluon_car.shapes import synthetic
from tests.support import writers
from tests.support.helpers import create_random_rotation, write_shape

LIBRARY_KINDS = synthetic.SUBCATEGORIES[::4]


def transform_and_subdivide(vertices, faces, seed, scale=None):
    """Subdivide the mesh (`vertices`, `faces`), and apply a random similarity transform.

    `seed` determines the transform. `scale`, if given, replaces its random scale factor.
    """
    rng = np.random.default_rng(seed)
    vertices, faces = trimesh.remesh.subdivide(vertices, faces)
    vertices = vertices @ create_random_rotation(rng) * (scale or rng.uniform(0.1, 50))
    return vertices + rng.normal(0, 9, 3), faces


def write_transformed_copy(source_path, path, seed=0, scale=None):
    """Write `transform_and_subdivide` of the mesh at `source_path` as an STL, and return `path`."""
    mesh = read_shape(source_path)
    vertices, faces = transform_and_subdivide(mesh.vertices, mesh.faces, seed, scale)
    path.write_bytes(writers.encode_binary_stl(vertices, faces))
    return path


@pytest.fixture
def indexed_library(tmp_path_factory):
    """A shared directory that contains `library` (14 shapes) and `index`. Do not modify either."""
    return _build_indexed_library(tmp_path_factory.getbasetemp())


@pytest.fixture
def indexed_library_copy(indexed_library, tmp_path):
    """The library directory and the index directory of a modifiable copy."""
    shutil.copytree(indexed_library, tmp_path, dirs_exist_ok=True)
    build_index(tmp_path / "library", tmp_path / "index")
    return tmp_path / "library", tmp_path / "index"


@cache
def _build_indexed_library(base_directory):
    root = base_directory / "small library"
    for kind in LIBRARY_KINDS:
        for seed in range(3):
            write_shape(root / "library" / kind[0] / f"{seed}.off", kind, seed)
    meshes = {"cube": trimesh.creation.box(), "nut": trimesh.creation.annulus(1, 2, 1, 6)}
    for name, mesh in meshes.items():
        data = writers.encode_off(mesh.vertices, mesh.faces.tolist())
        (root / "library" / f"{name}.off").write_bytes(data)
    build_index(root / "library", root / "index")
    return root
