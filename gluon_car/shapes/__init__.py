"""Meshes and point clouds: their data structures, file discovery and loading."""

from gluon_car.shapes.discovery import list_shapes
from gluon_car.shapes.formats.registry import get_reader_version
from gluon_car.shapes.loader import is_shape_file, read_colored_shape, read_shape
from gluon_car.shapes.structures import ExtraAttribute, Mesh, Part, PointCloud, Shape
from gluon_car.shapes.unsupported_files import UnsupportedFiles

__all__ = [
    "ExtraAttribute",
    "Mesh",
    "Part",
    "PointCloud",
    "Shape",
    "UnsupportedFiles",
    "get_reader_version",
    "is_shape_file",
    "list_shapes",
    "read_colored_shape",
    "read_shape",
]
