"""Detection of a 3MF package's non-geometry content."""

import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from gluon_car.shapes.formats.threemf.model_xml import PAINT_PATTERN, ModelPart, get_local_name
from gluon_car.shapes.formats.threemf.package import Package
from gluon_car.shapes.formats.threemf.slicer_settings import has_slicer_settings
from gluon_car.shapes.formats.tokenizer import MAX_COMMENT_BYTES
from gluon_car.shapes.structures import ExtraAttribute
from gluon_car.shapes.triangulation import has_unreferenced_vertices

_EXTRAS_BY_TAG = {
    "basematerials": ExtraAttribute.MATERIALS,
    "colorgroup": ExtraAttribute.COLORS,
    "texture2d": ExtraAttribute.TEXTURES,
}
_SLICER_PAINT_PATTERN = re.compile(rb"\s(?:paint_|slic3rpe:)(?!color|mmu_)\w+\s*=")
# The elements of a geometry-only model, with their attributes, as lowercase local names.
_ALLOWED_ATTRIBUTES: dict[str, Container[str]] = {
    "model": {"unit", "lang", "requiredextensions", "recommendedextensions"},
    "metadata": {"name", "type", "preserve"},
    "object": {"id", "type", "name", "partnumber", "uuid"},
    "component": {"objectid", "transform", "path", "uuid"},
    "build": {"uuid"},
    "item": {"objectid", "transform", "path", "uuid", "partnumber", "printable"},
    **dict.fromkeys(["resources", "mesh", "vertices", "triangles", "components"], frozenset()),
}
_DEFAULT_VALUES = {("object", "type"): "model", ("item", "printable"): "1"}
# The metadata that exporters generate automatically.
_GENERATED_METADATA_PATTERN = re.compile(
    r"application|title|(creation|modification)date|\w+:(version3mf|3mfversion)", re.IGNORECASE
)
_PACKAGING_PART_PATTERN = re.compile(r"\[content_types\]\.xml|(.*/)?_rels/[^/]*\.rels|.*/")
_ZIP_END_SIGNATURE, _ZIP_END_BYTES = b"PK\x05\x06", 22


def find_extras(package: Package) -> Iterator[ExtraAttribute]:
    """Yield the non-geometry attributes of `package` and of its loaded model parts."""
    if has_slicer_settings(package):
        yield ExtraAttribute.SLICER_SETTINGS
    for model in package.models.values():
        tags = {get_local_name(element.tag) for element in model.tree.iterfind("{*}resources/*")}
        yield from (extra for tag, extra in _EXTRAS_BY_TAG.items() if tag in tags)
        for text in model.lists_with_other_content:
            if PAINT_PATTERN.search(text.data):
                yield ExtraAttribute.COLORS
            if _SLICER_PAINT_PATTERN.search(text.data):
                yield ExtraAttribute.SLICER_SETTINGS


def is_geometry_only(package: Package, disk_path: Path, built_object_count: int) -> bool:
    """Return whether `package`, at `disk_path`, has one mesh, its instances and nothing else.

    `built_object_count` is the number of objects that were read. A package's thumbnail is allowed.
    """
    models = package.models.values()
    meshes = [(model, mesh) for model in models for mesh in model.tree.iterfind(".//{*}mesh")]
    known_parts = {*package.models, package.find_related_part("thumbnail")}
    return (
        len(meshes) == 1
        and sum(len(model.tree.findall(".//{*}object")) for model in models) == built_object_count
        and len(package.entries) == len(package.zip_file.infolist())
        and all(
            name in known_parts or _PACKAGING_PART_PATTERN.fullmatch(name)
            for name in package.entries
        )
        and all(map(_has_only_allowed_content, models))
        and _has_only_referenced_vertices(*meshes[0])
        and _has_only_zip_entries(package, disk_path)
    )


def _has_only_allowed_content(model: ModelPart) -> bool:
    title = model.tree.findtext("{*}metadata[@name='Title']")
    return (
        not model.lists_with_other_content
        and model.comment_size <= MAX_COMMENT_BYTES
        and all(_is_allowed_element(element, title) for element in model.tree.iter())
    )


def _is_allowed_element(element: Element, title: str | None) -> bool:
    tag, text = get_local_name(element.tag), (element.text or "").strip()
    if tag not in _ALLOWED_ATTRIBUTES or (element.tail or "").strip():
        return False
    for qualified_name, value in element.attrib.items():
        name = get_local_name(qualified_name).lower()
        if name not in _ALLOWED_ATTRIBUTES[tag] or value != _DEFAULT_VALUES.get((tag, name), value):
            return False
    if tag == "metadata":  # PrusaSlicer repeats the title as the description
        return text in ("", title) or bool(
            _GENERATED_METADATA_PATTERN.fullmatch(element.get("name", ""))
        )
    return not text or tag in ("vertices", "triangles")


def _has_only_referenced_vertices(model: ModelPart, mesh: Element) -> bool:
    arrays = model.get_mesh_arrays(mesh)
    return len(mesh) == 2 and bool(
        arrays and not has_unreferenced_vertices(arrays[1], len(arrays[0]))
    )


def _has_only_zip_entries(package: Package, disk_path: Path) -> bool:
    """Return whether `package`, at `disk_path`, has no zip comments or surrounding bytes."""
    entries = package.entries.values()
    with disk_path.open("rb") as file:
        file.seek(-_ZIP_END_BYTES, os.SEEK_END)
        has_end_record = file.read().startswith(_ZIP_END_SIGNATURE)
    has_comments = any(entry.comment for entry in entries)
    return has_end_record and not has_comments and not min(entry.header_offset for entry in entries)
