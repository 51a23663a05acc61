"""The registry of supported formats, by file suffix. Readers are imported on first use."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from gluon_car.base.errors import FormatError


@dataclass(frozen=True)
class FormatSpec:
    """A format's reader and capabilities. Function names are arguments for `import_function`."""

    reader: str  # the function that returns the shape
    version: int  # increment when the reader returns a different shape for the same file
    takes_path: bool = False  # otherwise the reader takes the file's bytes
    has_colors: bool = False  # whether the reader accepts a TextureLoader as its second argument
    dependency_finder: str = ""  # the function that lists a file's external dependencies
    reference_finder: str = ""  # the function that lists the other files that a file refers to


FORMATS = {
    ".off": FormatSpec("off.read_off", 2),
    ".obj": FormatSpec(
        "obj.reader.read_obj",
        2,
        has_colors=True,
        reference_finder="obj.materials.list_material_files",
    ),
    ".ply": FormatSpec(
        "ply.reader.read_ply", 2, has_colors=True, reference_finder="ply.colors.list_texture_files"
    ),
    ".stl": FormatSpec("stl.read_stl", 2),
    **dict.fromkeys(
        [".xyz", ".pts", ".asc", ".txt", ".csv"],
        FormatSpec("tables.reader.read_point_table", 2, has_colors=True),
    ),
    ".npy": FormatSpec("npy.read_npy", 2, has_colors=True, takes_path=True),
    ".pcd": FormatSpec("pcd.read_pcd", 1, has_colors=True),
    **dict.fromkeys(
        [".las", ".laz"], FormatSpec("las.reader.read_las", 2, has_colors=True, takes_path=True)
    ),
    **dict.fromkeys(
        [".glb", ".vrm", ".gltf"],
        FormatSpec(
            "gltf.read_gltf",
            2,
            takes_path=True,
            has_colors=True,
            dependency_finder="gltf_buffers.list_buffer_files",
            reference_finder="gltf_content.list_referenced_files",
        ),
    ),
    ".3mf": FormatSpec("threemf.reader.read_3mf", 3, has_colors=True, takes_path=True),
    **dict.fromkeys([".step", ".stp"], FormatSpec("step.read_step", 3)),
    **{
        f".{suffix}": FormatSpec(
            f"assimp.{module}.read_{suffix}",
            version,
            takes_path=True,
            has_colors=True,
            reference_finder=f"assimp.{module}.list_referenced_files",
        )
        for suffix, module, version in [
            ("fbx", "fbx", 2),
            ("dae", "collada", 2),
            ("3ds", "threeds", 1),
        ]
    },
    **dict.fromkeys(
        [".usd", ".usda", ".usdc", ".usdz"],
        FormatSpec(
            "usd.reader.read_usd",
            2,
            takes_path=True,
            has_colors=True,
            dependency_finder="usd.layers.list_layer_files",
            reference_finder="usd.layers.list_referenced_files",
        ),
    ),
}


def is_gzipped(path: Path) -> bool:
    """Return whether `path` has the suffix `.gz`."""
    return path.suffix.lower() == ".gz"


def get_format_suffix(path: Path) -> str:
    """Return the lowercase format suffix of `path`: `.stl` for `a.STL` or `a.stl.gz`."""
    suffix = path.suffix.lower()
    return path.with_suffix("").suffix.lower() if suffix == ".gz" else suffix


def get_format(path: Path) -> FormatSpec | None:
    """Return the format of `path` by its suffix, or None if it is unsupported."""
    return FORMATS.get(get_format_suffix(path))


def get_reader_version(path: str | Path) -> int:
    """Return the version of the reader for `path`, which caches of derived data record."""
    format_spec = get_format(Path(path))
    return format_spec.version if format_spec else 1


def import_function(qualified_name: str) -> Callable[..., Any]:
    """Import and return the function `qualified_name`, given as `module.function` in `formats`."""
    module_name, function_name = qualified_name.rsplit(".", 1)
    module = importlib.import_module(f"gluon_car.shapes.formats.{module_name}")
    return getattr(module, function_name)


def import_optional_module(package: str, format_name: str, module_name: str = "") -> ModuleType:
    """Import `module_name` (by default `package`) from a package that some platforms lack.

    Raises FormatError, naming `format_name` and `package`, if the import fails.
    """
    try:
        return importlib.import_module(module_name or package)
    except ImportError as error:
        raise FormatError(
            f"reading {format_name} requires the package {package} ({error}). If "
            f"`pip install {package}` finds no build for this Python version, use Python 3.14"
        ) from error
