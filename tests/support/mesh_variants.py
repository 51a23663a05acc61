"""Duplicates and small edits of a mesh, which is a (vertices, faces) tuple."""

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import gluon_car
from gluon_car.shapes.structures import make_mesh


def compute_diagonal(vertices):
    """Return the diagonal length of the axis-aligned bounding box of `vertices`."""
    return float(np.linalg.norm(np.ptp(vertices, axis=0)))


def transform_randomly(mesh, rng, distance=1):
    """Rotate `mesh`, translate it by about `distance` diagonals, and shuffle vertices and faces."""
    vertices, faces = mesh
    vertices = Rotation.random(rng=rng).apply(vertices)
    vertices += rng.normal(size=3) * distance * compute_diagonal(vertices)
    order = rng.permutation(len(vertices))
    return vertices[order], np.roll(rng.permutation(np.argsort(order)[faces]), 1, axis=1)


def make_transformed_shape(mesh, seed=0):
    """Return `mesh` as a `Mesh`, after `transform_randomly`."""
    return make_mesh(*transform_randomly(mesh, np.random.default_rng(seed)))


def compare_transformed(first, second, seed=0):
    """Return the `Comparison` of `first` with a randomly transformed `second`."""
    return gluon_car.compare(make_mesh(*first), make_transformed_shape(second, seed))


def subdivide(mesh):
    return trimesh.remesh.subdivide(*mesh)


def split_random_faces(mesh, rng):
    """Return `mesh` with half of its faces split into three, at interior points from `rng`."""
    vertices, faces = mesh
    selected, unchanged = np.array_split(rng.permutation(faces), 2)
    points = np.einsum("fc,fcd->fd", rng.dirichlet([3, 3, 3], len(selected)), vertices[selected])
    new_indices = len(vertices) + np.arange(len(selected))
    thirds = [np.column_stack([selected[:, i], selected[:, i - 2], new_indices]) for i in range(3)]
    return np.concatenate([vertices, points]), np.concatenate([unchanged, *thirds])


def _sample_face(mesh, rng):
    """Sample a face of `mesh` by area with `rng`, and return its vertex indices and unit normal."""
    vertices, faces = mesh
    normals = trimesh.triangles.cross(vertices[faces])
    areas = np.linalg.norm(normals, axis=1)
    index = rng.choice(len(areas), p=areas / areas.sum())
    return faces[index], normals[index] / areas[index]


def add_dent(mesh, rng, depth=0.003):
    """Return `mesh` with the vertices near a random face displaced along that face's normal.

    `depth` is the displacement as a fraction of the bounding box diagonal.
    """
    (vertices, faces), (face, normal) = mesh, _sample_face(mesh, rng)
    diagonal = compute_diagonal(vertices)
    is_near = np.linalg.norm(vertices - vertices[face[0]], axis=1) < 0.02 * diagonal
    return vertices + is_near[:, None] * normal * depth * diagonal, faces


def add_stud(mesh, rng):
    """Return `mesh` with a tetrahedron on a random face, 0.3% of the bounding box diagonal high."""
    (vertices, faces), (face, normal) = mesh, _sample_face(mesh, rng)
    offsets = np.vstack([rng.normal(0, 0.5, (3, 3)), normal])
    stud_vertices = vertices[face].mean(axis=0) + 0.003 * compute_diagonal(vertices) * offsets
    stud_faces = len(vertices) + np.array([[0, 1, 2], [0, 3, 1], [1, 3, 2], [2, 3, 0]])
    return np.concatenate([vertices, stud_vertices]), np.concatenate([faces, stud_faces])


def stretch_longest_axis(mesh, rng, strain=0.005):
    """Lengthen the mesh by `strain`. `rng` is unused; all edits have the same signature."""
    vertices, faces = mesh
    return vertices * (1 + strain * np.eye(3)[np.ptp(vertices, axis=0).argmax()]), faces


def write_mesh(path, mesh, number_format="%.6f"):
    """Write `mesh` to `path`: OBJ or OFF as text in `number_format`, other formats via trimesh."""
    vertices, faces = mesh
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix not in (".obj", ".off"):
        trimesh.Trimesh(vertices, faces, process=False).export(path)
        return
    header, vertex_prefix, face_prefix = "", "v ", "f "
    if path.suffix == ".off":
        header, vertex_prefix, face_prefix = f"OFF\n{len(vertices)} {len(faces)} 0\n", "", "3 "
    vertex_format = f"{vertex_prefix}{number_format} {number_format} {number_format}\n"
    vertex_lines = vertex_format * len(vertices) % tuple(vertices.ravel().tolist())
    indices = (faces + (path.suffix == ".obj")).ravel().tolist()
    face_lines = f"{face_prefix}%d %d %d\n" * len(faces) % tuple(indices)
    path.write_text(header + vertex_lines + face_lines)
