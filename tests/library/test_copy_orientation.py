"""Consistency of the upright rotation across copies of one asset."""

from unittest import mock

import numpy as np
import trimesh
from scipy.spatial import KDTree

from gluon_car import Index, read_shape
from gluon_car.library.indexing.updater import IndexUpdater
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from tests.support.quick_index import build_point_pair_index


def test_copies_in_any_format_pose_and_scale_get_same_upright_pose(tmp_path):
    # An irregular solid has no evident up direction, so each format's prior decides on its own.
    mesh = trimesh.creation.box([3, 2, 2.5]) + trimesh.creation.box(bounds=[[0, 0, 0], [2, 1.5, 2]])
    library = tmp_path / "library"
    library.mkdir()
    for name, axis, scale in [("a.obj", "z", 1), ("a.stl", "z", 1000), ("a.ply", "-x", 1)]:
        vertices = mesh.vertices @ ROTATIONS_TO_Z_UP[axis] * scale
        trimesh.Trimesh(vertices, mesh.faces).export(library / name)
    with mock.patch.object(IndexUpdater, "_align_copy_orientations"):  # as if it was interrupted
        build_point_pair_index(library, tmp_path / "index")
    (library / "notes.txt").touch()
    for added_name in (None, "a.glb"):
        if added_name:
            mesh.export(library / added_name)
        build_point_pair_index(library, tmp_path / "index")
        index, poses = Index(tmp_path / "index"), []
        for entry in index.list_entries():
            shape = read_shape(index.get_path(entry))
            vertices = (shape.vertices - shape.compute_centroid()) / entry.radius
            poses.append(vertices @ index.get_upright_rotation(entry.id).T)
        assert np.max([KDTree(poses[0]).query(pose)[0].max() for pose in poses]) < 1e-3
    assert build_point_pair_index(library, tmp_path / "index").described == 0
