"""3D vectors as tuples, for Numba kernels, where each small array would be a heap allocation."""

import numpy as np

from gluon_car.base.jit import jit

type Vec3 = tuple[float, float, float]


@jit()
def get_row(array: np.ndarray, index: int) -> Vec3:
    return array[index, 0], array[index, 1], array[index, 2]


@jit(forceinline=True)
def get_corners(vertices: np.ndarray, faces: np.ndarray, face: int) -> tuple[Vec3, Vec3, Vec3]:
    a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
    return get_row(vertices, a), get_row(vertices, b), get_row(vertices, c)


@jit()
def add(a: Vec3, b: Vec3) -> Vec3:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@jit()
def subtract(a: Vec3, b: Vec3) -> Vec3:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@jit()
def scale(vector: Vec3, factor: float) -> Vec3:
    return vector[0] * factor, vector[1] * factor, vector[2] * factor


@jit()
def dot(a: Vec3, b: Vec3) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit()
def cross(a: Vec3, b: Vec3) -> Vec3:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
