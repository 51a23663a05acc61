"""Queries by a part of a multi-object file, and by a scan of one side of an object."""

import io
import zipfile

import numpy as np
import pytest
import trimesh

from benchmarks.library.queries import write_one_sided_scan
from gluon_car import Index, Words, read_shape
from gluon_car.geometry.registration.support_plane import find_object_points
from tests.support.libraries import write_transformed_copy
from tests.support.quick_index import build_point_pair_index


def encode_3mf(meshes_by_name):
    """Return a 3MF project with one named object for each of `meshes_by_name`, side by side."""
    objects, items = "", ""
    for number, (name, mesh) in enumerate(meshes_by_name.items(), 1):
        vertices = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in mesh.vertices)
        faces = "".join(f'<triangle v1="{a}" v2="{b}" v3="{c}"/>' for a, b, c in mesh.faces)
        objects += f'<object id="{number}" name="{name}" type="model"><mesh><vertices>{vertices}'
        objects += f"</vertices><triangles>{faces}</triangles></mesh></object>"
        items += f'<item objectid="{number}" transform="1 0 0 0 1 0 0 0 1 {9 * number} 0 0"/>'
    namespace = "http://schemas.microsoft.com/3dmanufacturing/core/2015/02"
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(
            "3D/3dmodel.model",
            f'<model xmlns="{namespace}"><resources>{objects}</resources>'
            f"<build>{items}</build></model>",
        )
    return buffer.getvalue()


def test_part_query_retrieves_containing_project(indexed_library, tmp_path):
    source, library = indexed_library / "library", tmp_path / "library"
    library.mkdir()
    paths = {"Seat": source / "chair/0.off", "Desk Light": source / "lamp/0.off"}
    meshes = {name: read_shape(path) for name, path in paths.items()}
    (library / "project.3mf").write_bytes(encode_3mf(meshes))
    for name in ("chair/1.off", "chair/2.off", "lamp/1.off", "nut.off"):
        (library / name.replace("/", " ")).write_bytes((source / name).read_bytes())
    build_point_pair_index(library, tmp_path / "index")
    index = Index(tmp_path / "index")
    for name, path in paths.items():
        result = index.ask(write_transformed_copy(path, tmp_path / "query.stl"))
        match = result.matches[0].to_json()
        assert (match["path"], match["object"]) == (str(library / "project.3mf"), name)
        assert "part" in match["matched"] and result.close and len(result.matches) == 5
    assert index.search(library / "project.3mf")[0].object is None
    (match,) = index.ask(Words("desk light")).matches
    assert (match.object, match.matched) == ("Desk Light", ["name", "part"])


@pytest.mark.parametrize(("name", "has_floor"), [("chair/1.off", True), ("chair/2.off", False)])
@pytest.mark.slow
def test_partial_scan_retrieves_source_mesh(indexed_library, tmp_path, name, has_floor):
    path = indexed_library / "library" / name
    write_one_sided_scan(path, tmp_path / "scan.ply", np.random.default_rng(1), has_floor)
    result = Index(indexed_library / "index").ask(tmp_path / "scan.ply", top=3)
    assert result.matches[0].path == path and result.close and len(result.matches) == 3


@pytest.mark.parametrize("seed", range(3))
def test_only_a_plane_that_extends_beyond_the_object_is_removed(seed):
    rng = np.random.default_rng(seed)
    box = trimesh.creation.box(rng.uniform(0.5, 1.5, 3))
    object_points = trimesh.sample.sample_surface(box, 2000, seed=seed)[0] - box.bounds[0]
    floor_points = rng.uniform(-2, 3, (6000, 3)) * [1, 1, 0]
    points = np.concatenate([object_points, floor_points]) + rng.normal(0, 0.004, (8000, 3))
    points = points @ trimesh.transformations.random_rotation_matrix(rng.random(3))[:3, :3]
    indices = find_object_points(points)
    assert set(np.flatnonzero(object_points[:, 2] > 0.05)) <= set(indices) <= set(range(2000))
    assert find_object_points(points[:2000]) is None
    assert find_object_points(points[2000:]) is None
