"""The import of a prepared FBX, COLLADA or 3DS file by Assimp, in a subprocess."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes.appearance import WHITE, quantize_colors
from gluon_car.shapes.file_access import Buffer, extract_to_disk, read_bytes
from gluon_car.shapes.formats.parse_errors import truncate_detail, wrap_parse_errors
from gluon_car.shapes.formats.registry import import_optional_module
from gluon_car.shapes.formats.scene_graph import (
    METERS_PER_MILLIMETER,
    JointInfluence,
    Primitive,
    PrimitiveAppearance,
    SceneNode,
    apply_skinning,
    attach_source_unit,
    flatten_scene,
)
from gluon_car.shapes.structures import ExtraAttribute, Shape, attach_metadata
from gluon_car.shapes.textures import TextureLoader, TextureSource

NO_MESH_MESSAGE = (
    "file has no mesh; it may contain only a skeleton, an animation, curves, cameras or lights"
)
_METERS_PER_INCH = 0.0254
_SUFFIXES = {"FBX": ".fbx", "COLLADA": ".dae", "3DS": ".3ds"}
_SENTINEL_NAME = "sentinel.unknown"
_PLACEHOLDER_MATERIALS = ("DefaultMaterial", "%%%DEFAULT")  # Assimp adds these
_BASE_COLOR_TEXTURE_TYPES = (12, 1)  # aiTextureType_BASE_COLOR and aiTextureType_DIFFUSE


class Edit(NamedTuple):
    """The replacement of a file's bytes from `start` to `end` with `text`."""

    start: int
    end: int
    text: bytes


@dataclass(frozen=True)
class PreparedFile:
    """The edited bytes to pass to Assimp, and the file metadata that Assimp does not report."""

    data: Buffer
    source_unit: float | None  # meters per unit of the file's numbers
    is_geometry_only: bool
    extras: Sequence[ExtraAttribute] = ()
    # Embedded images and original file names, by `get_base_name` of the name that Assimp reports.
    texture_sources: Mapping[str, TextureSource] = field(default_factory=dict)
    has_linear_colors: bool = False  # unspecified by the formats; true for Blender's exports


class _ImportedScene(NamedTuple):
    root: SceneNode
    scale: float  # to millimeters, if there is a `source_unit`
    source_unit: float | None
    extras: set[ExtraAttribute]
    is_geometry_only: bool


def read_with_assimp(
    path: Path,
    format_name: str,
    prepare_file: Callable[[Buffer], PreparedFile],
    texture_loader: TextureLoader | None,
) -> Shape:
    """Return the shape at `path`, imported by Assimp after `prepare_file` edits its bytes.

    `format_name` is "FBX", "COLLADA" or "3DS". Raises FormatError.
    """
    with (
        extract_to_disk(path) as disk_path,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
    ):
        arguments = disk_path, Path(directory), format_name, prepare_file, bool(texture_loader)
        scene = run_in_subprocess(_import_scene, *arguments, input_bytes=disk_path.stat().st_size)
    shape = flatten_scene(scene.root, scene.scale, texture_loader)
    return attach_metadata(
        attach_source_unit(shape, scene.source_unit),
        "z" if format_name == "3DS" else "y",
        extras=scene.extras,
        is_geometry_only=scene.is_geometry_only,
    )


def apply_edits(data: Buffer, edits: Iterable[Edit]) -> Buffer:
    """Return `data` after `edits`. An edit that overlaps an earlier one is skipped."""
    pieces, offset = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
        if edit.start >= offset:
            pieces += [data[offset : edit.start], edit.text]
            offset = edit.end
    return b"".join([*pieces, data[offset:]]) if pieces else data


def get_base_name(file_name: str) -> str:
    """Return the last component of the Windows or POSIX path `file_name`, in lowercase."""
    return PureWindowsPath(file_name).name.lower()


def _import_scene(
    path: Path,
    temporary_directory: Path,
    format_name: str,
    prepare_file: Callable[[Buffer], PreparedFile],
    with_appearance: bool,
) -> _ImportedScene:
    with wrap_parse_errors(format_name):
        prepared = prepare_file(read_bytes(path))
        scene = _run_assimp(prepared.data, temporary_directory, format_name)
        root_transform = np.array(scene.root_node.transformation)
        scale, source_unit = 1 / METERS_PER_MILLIMETER, prepared.source_unit
        if format_name == "FBX":
            _validate_fbx_axes(root_transform)
        elif format_name == "3DS":
            # Assimp's root transform rotates to +Y up and divides by the master scale.
            inches_per_unit = float(1 / np.linalg.norm(root_transform[:3, 0]))
            root_transform, scale = np.eye(4), 1
            if abs(inches_per_unit - 1) >= 1e-6:  # 1 is the default of exporters that have no unit
                source_unit = inches_per_unit * _METERS_PER_INCH
                scale = source_unit / METERS_PER_MILLIMETER
        root = _build_scene_graph(scene, root_transform, prepared if with_appearance else None)
        extras = {*_find_extras(scene), *prepared.extras}
        is_geometry_only = prepared.is_geometry_only and len(root.children) == len(scene.meshes)
        return _ImportedScene(root, scale, source_unit, extras, is_geometry_only)


def _run_assimp(data: Buffer, directory: Path, format_name: str) -> Any:
    """Return Assimp's scene for `data`, which is first written to `directory`."""
    assimp = import_optional_module("assimp-py", format_name, "assimp_py")
    process_flags = assimp.Process_Triangulate | assimp.Process_SortByPType
    if format_name == "FBX":  # the only importer that leaves unit conversion to post-processing
        process_flags |= assimp.Process_GlobalScale

    name = f"scene{_SUFFIXES[format_name]}"
    (directory / name).write_bytes(data)
    (directory / _SENTINEL_NAME).touch()
    # On Windows the binding cannot open a non-ASCII path, so the paths are relative.
    with contextlib.chdir(directory):
        # For a scene without meshes, the binding raises Assimp's previous error. Make that one
        # recognizable: the error for an unknown format names the file.
        with contextlib.suppress(RuntimeError):
            assimp.import_file(_SENTINEL_NAME, 0)
        try:
            return assimp.import_file(name, process_flags)
        except RuntimeError as error:
            if _SENTINEL_NAME in str(error):
                raise FormatError(NO_MESH_MESSAGE) from None
            detail = truncate_detail(str(error).replace(f"'{name}'", "the file"))
            raise FormatError(
                f"corrupt, obsolete or invalid {format_name} file ({detail})"
            ) from error


def _build_scene_graph(
    scene: Any, root_transform: np.ndarray, prepared: PreparedFile | None
) -> SceneNode:
    """Return a node with a child for each triangle mesh in Assimp's `scene`.

    Appearances are read unless `prepared` is None. Raises FormatError if there is no mesh.
    """
    mesh_transforms, joint_transforms = defaultdict(list), {}
    queue = [(scene.root_node, root_transform)]
    for node, transform in queue:
        joint_transforms[node.name] = transform
        for child in node.children:
            queue.append((child, transform @ np.array(child.transformation)))
        for mesh_index in node.mesh_indices:
            mesh_transforms[mesh_index].append(transform)
    root = SceneNode()
    for mesh_index, transforms in mesh_transforms.items():
        mesh = scene.meshes[mesh_index]
        if mesh.num_faces and mesh.num_indices == 3 * mesh.num_faces:
            vertices = np.array(mesh.vertices).reshape(-1, 3)
            if mesh.bones and all(bone.name in joint_transforms for bone in mesh.bones):
                world_to_mesh = np.linalg.pinv(transforms[0])
                influences = _read_influences(mesh, joint_transforms, world_to_mesh)
                vertices = apply_skinning(vertices, influences)
            material = scene.materials[mesh.material_index]
            appearance = _read_appearance(mesh, material, prepared) if prepared else None
            faces = np.array(mesh.indices).reshape(-1, 3)
            primitive = Primitive.from_arrays(vertices, faces, appearance)
            root.add_child(SceneNode([primitive]), np.array(transforms))
    if not root.children:
        raise FormatError(NO_MESH_MESSAGE)
    return root


def _read_appearance(
    mesh: Any, material: dict[str, Any], prepared: PreparedFile
) -> PrimitiveAppearance:
    """Return the texture of `material`, else the vertex colors of `mesh`, else the diffuse color.

    `prepared` supplies the embedded textures and the color space. In these formats a texture
    replaces the diffuse color, and a textured mesh's vertex colors are masks.
    """
    textures = material.get("TEXTURES") or {}
    names = [name for key in _BASE_COLOR_TEXTURE_TYPES for name in textures.get(key, [])]
    if names and mesh.texcoords:
        channel, transform = 0, [0, 0, 1, 1]
        if sum(map(len, textures.values())) == 1:  # the binding keeps only the last one's settings
            channel = min(max(int(material.get("UVWSRC_BASE", 0)), 0), len(mesh.texcoords) - 1)
            transform = material.get("UVTRANSFORM_BASE", transform)
        uv = np.array(mesh.texcoords[channel]).reshape(mesh.num_vertices, -1)[:, :2]
        source = prepared.texture_sources.get(get_base_name(names[0]), names[0])
        return PrimitiveAppearance(WHITE, uv * transform[2:4] + transform[:2], 0, (source,), True)
    if mesh.colors:
        colors = quantize_colors(np.array(mesh.colors[0]).reshape(-1, 4)[:, :3])
        if 0 < colors.mean() < 255:  # exporters fill an unpainted channel with black or white
            return PrimitiveAppearance(colors, is_per_vertex=True)
    if material.get("NAME") in _PLACEHOLDER_MATERIALS:
        return PrimitiveAppearance()
    diffuse_color = material.get("COLOR_DIFFUSE", [1, 1, 1])[:3]
    return PrimitiveAppearance(quantize_colors(diffuse_color, is_linear=prepared.has_linear_colors))


def _validate_fbx_axes(root_transform: np.ndarray) -> None:
    determinant = np.linalg.det(root_transform)
    if not np.isclose(abs(determinant), 1):
        raise FormatError(
            "FBX up, front and side axes must be distinct: expected an axis matrix with "
            f"determinant 1 or -1, got {determinant:g}"
        )


def _read_influences(
    mesh: Any, joint_transforms: dict[str, np.ndarray], world_to_mesh: np.ndarray
) -> Iterator[JointInfluence]:
    for bone in mesh.bones:
        if bone.num_weights:
            matrix = world_to_mesh @ joint_transforms[bone.name] @ np.array(bone.offset_matrix)
            yield np.array(bone.weight_vertex_ids), matrix, np.array(bone.weights)


def _find_extras(scene: Any) -> Iterator[ExtraAttribute]:
    if scene.num_animations:
        yield ExtraAttribute.ANIMATION
    for mesh in scene.meshes:
        material = scene.materials[mesh.material_index]
        is_present = {
            ExtraAttribute.COLORS: mesh.colors,
            ExtraAttribute.RIG: mesh.bones,
            ExtraAttribute.TEXTURES: material.get("TEXTURES"),
            ExtraAttribute.MATERIALS: "default" not in str(material.get("NAME", "default")).lower(),
        }
        yield from filter(is_present.get, is_present)
