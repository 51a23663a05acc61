"""The appearance of 3MF meshes: the Materials extension, and the filaments of slicer projects."""

import json
import re
from collections import defaultdict
from functools import cache, cached_property
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from gluon_car.shapes.appearance import NO_TEXTURE, WHITE
from gluon_car.shapes.formats.scene_graph import PrimitiveAppearance
from gluon_car.shapes.formats.threemf.model_xml import (
    PAINT_PATTERN,
    ModelPart,
    get_local_name,
    scan_list,
)
from gluon_car.shapes.formats.threemf.package import Package, normalize_part_name

_BAMBU_PART, _PRUSA_PART = "metadata/project_settings.config", "metadata/slic3r_pe.config"
_COLOR_ATTRIBUTE_PATTERN = re.compile(rb"""\scolor\s*=\s*["']([^"']*)""")
_LAYER_INDICES_PATTERN = re.compile(rb"""\spindices\s*=\s*["']([^"']*)""")
_PROPERTY_DTYPE = np.dtype([("color", np.uint8, 3), ("uv", np.float32, 2), ("texture", np.int32)])
_TAG_OPEN, _SLASH = b"</"


class _PropertyTable(NamedTuple):
    """The properties of all groups in a model part. The first row is the default."""

    rows: np.ndarray  # of _PROPERTY_DTYPE
    ranges: dict[int, tuple[int, int]]  # the first row and the row count, by group ID
    textures: list[bytes]


class ColorReader:
    """Reads the colors of the meshes in `package` on demand."""

    def __init__(self, package: Package) -> None:
        self.used_extruders: set[int] = set()  # those of all solid volumes, filled by the caller
        self._package = package
        self._get_property_table = cache(self._build_property_table)
        self._get_mesh_properties = cache(self._read_mesh_properties)
        self._get_painted_extruders = cache(_read_painted_extruders)

    def read_appearance(
        self, model: ModelPart, element: Element, face_indices: np.ndarray | slice, extruder: int
    ) -> PrimitiveAppearance:
        """Return the appearance of the faces `face_indices` of the object `element`.

        `extruder` is the one-based filament index of the faces that are not painted.
        """
        triangles = element.find("{*}mesh/{*}triangles")
        assert triangles is not None, f"3MF object {element.get('id')} has no <triangles> element"
        if len(self._filament_colors):
            extruders = self._get_painted_extruders(model, triangles)[face_indices]
            palette = np.vstack([WHITE, self._filament_colors, WHITE])
            extruders = np.where(extruders, extruders, extruder).clip(0, len(palette) - 1)
            return PrimitiveAppearance(palette[extruders, None])
        table = self._get_property_table(model)
        if not table.ranges:
            return PrimitiveAppearance()
        properties = table.rows[self._get_mesh_properties(model, element, triangles)[face_indices]]
        if not table.textures:
            return PrimitiveAppearance(properties["color"])
        texture_indices = properties["texture"][:, 0]
        return PrimitiveAppearance(
            properties["color"], properties["uv"], texture_indices, table.textures
        )

    @cached_property
    def _filament_colors(self) -> np.ndarray:
        """The color (N, 3) of each filament. A project that uses only one has no colors."""
        is_painted = any(
            PAINT_PATTERN.search(text.data)
            for model in self._package.models.values()
            for text in model.lists_with_other_content
        )
        is_multicolor = is_painted or len(self.used_extruders) > 1
        return _parse_colors(_read_filament_colors(self._package) if is_multicolor else [])

    def _read_mesh_properties(
        self, model: ModelPart, element: Element, triangles: Element
    ) -> np.ndarray:
        """Return the row (F, 3) in the property table of `model` for each corner of `triangles`.

        The object `element` supplies the default group and index.
        """
        text, ranges = model.get_list_text(triangles), self._get_property_table(model).ranges
        indices, _ = scan_list(text, (b"p1", b"p2", b"p3"))
        group_ids = scan_list(text, (b"pid",) * 3)[0][:, 0]
        group_ids[np.isinf(group_ids)] = int(element.get("pid", -1))
        indices[np.isinf(indices[:, 0])] = int(element.get("pindex", 0))
        indices = np.where(np.isinf(indices), indices[:, :1], indices).astype(np.int64)
        distinct_ids, id_indices = np.unique(group_ids, return_inverse=True)
        group_ranges = np.array(
            [ranges.get(group_id, (0, 0)) for group_id in distinct_ids.tolist()]
        )
        starts, counts = group_ranges[id_indices].T[..., None]
        return np.where((indices >= 0) & (indices < counts), starts + indices, 0)

    def _build_property_table(self, model: ModelPart) -> _PropertyTable:
        groups = {-1: _make_properties(WHITE[None])}
        textures: dict[int, bytes] = {}
        for element in model.tree.iterfind("{*}resources/*"):  # each is defined before its use
            match get_local_name(element.tag):
                case "basematerials":
                    properties = _make_properties(
                        _parse_colors([base.get("displaycolor", "") for base in element])
                    )
                case "colorgroup":
                    codes = _COLOR_ATTRIBUTE_PATTERN.findall(model.get_list_text(element).data)
                    properties = _make_properties(_parse_colors(list(map(bytes.decode, codes))))
                case "texture2d":
                    part_name = normalize_part_name(element.get("path", ""))
                    if part_name in self._package.entries:
                        textures[int(element.attrib["id"])] = self._package.read_part(part_name)[:]
                    continue
                case "texture2dgroup":
                    uv = scan_list(model.get_list_text(element), (b"u", b"v", b"v"))[0][:, :2]
                    properties = _make_properties(np.broadcast_to(WHITE, (len(uv), 3)))
                    if (texture_id := int(element.get("texid", -1))) in textures:
                        properties["uv"], properties["texture"] = (
                            uv,
                            list(textures).index(texture_id),
                        )
                case "multiproperties":
                    properties = _select_top_layer(model, element, groups)
                case _:
                    continue
            groups[int(element.attrib["id"])] = properties
        ends = np.cumsum(list(map(len, groups.values()))).tolist()
        ranges = {
            group_id: (end - len(properties), len(properties))
            for (group_id, properties), end in zip(groups.items(), ends, strict=True)
            if group_id >= 0
        }
        return _PropertyTable(
            np.concatenate(list(groups.values())), ranges, list(textures.values())
        )


def _make_properties(colors: np.ndarray) -> np.ndarray:
    properties = np.zeros(len(colors), _PROPERTY_DTYPE)
    properties["color"], properties["texture"] = colors, NO_TEXTURE
    return properties


def _parse_colors(codes: list[str]) -> np.ndarray:
    """Return the colors (N, 3) of `#RRGGBB` or `#RRGGBBAA` codes; white for an invalid one."""
    digits = (code[1:7] if re.match(r"#[0-9A-Fa-f]{6}", code) else "ffffff" for code in codes)
    return np.frombuffer(bytes.fromhex("".join(digits)), np.uint8).reshape(-1, 3)


def _select_top_layer(
    model: ModelPart, element: Element, groups: dict[int, np.ndarray]
) -> np.ndarray:
    """Return the properties of the last layer of the `multiproperties` `element` in `model`.

    `groups` has the properties of each group, by ID. Layers are not blended.
    """
    group_ids = element.attrib["pids"].split()
    layer = len(group_ids) - 1
    index_lists = _LAYER_INDICES_PATTERN.findall(model.get_list_text(element).data)
    indices = [int((values.split()[layer:] or [0])[0]) for values in index_lists]
    return groups.get(int(group_ids[layer]), groups[-1]).take(indices, mode="clip")


def _read_filament_colors(package: Package) -> list[str]:
    """Return each filament's color code in the Bambu, Orca or PrusaSlicer 2 `package`."""
    if _BAMBU_PART in package.entries:
        return json.loads(package.read_part(_BAMBU_PART)[:]).get("filament_colour", [])
    if _PRUSA_PART not in package.entries:
        return []
    text = package.read_part(_PRUSA_PART)[:].decode(errors="replace")
    settings = dict(re.findall(r"^; (\w+_colour) = (.*)", text.replace('"', ""), re.MULTILINE))
    overrides = dict(enumerate(settings.get("extruder_colour", "").strip().split(";")))
    filament_codes = settings.get("filament_colour", "").split(";")
    return [overrides.get(index) or code for index, code in enumerate(filament_codes)]


def _read_painted_extruders(model: ModelPart, triangles: Element) -> np.ndarray:
    """Return the one-based filament (F,) painted on each of `triangles`, or 0."""
    text = model.get_list_text(triangles)
    tag_offsets = np.flatnonzero(text[:-1] == _TAG_OPEN)
    tag_offsets = tag_offsets[text[tag_offsets + 1] != _SLASH]
    extruders, decode_paint = np.zeros(len(tag_offsets), np.int32), cache(_decode_paint)
    paints = [
        (match.start(), decode_paint(match[1])) for match in PAINT_PATTERN.finditer(text.data)
    ]
    offsets, painted_extruders = np.array(paints, np.int64).reshape(-1, 2).T
    extruders[np.searchsorted(tag_offsets, offsets) - 1] = painted_extruders
    return extruders


def _decode_paint(code: bytes) -> int:
    """Return the filament that covers most of a triangle, given its subdivision tree `code`.

    The tree is in preorder, from the last hexadecimal digit. A digit's low two bits count the
    split sides; in a leaf, the high two are the filament, and 3 means that more digits follow.
    """
    digits = iter([int(digit, 16) for digit in reversed(code.decode())])
    areas, pending_areas = defaultdict(float, {0: 0.0}), [1.0]
    while pending_areas and (digit := next(digits, None)) is not None:
        area, (extruder, split_count) = pending_areas.pop(), divmod(digit, 4)
        if split_count:
            pending_areas += [area / (split_count + 1)] * (split_count + 1)
            continue
        if extruder == 3 and (extruder := 3 + next(digits, 0)) == 17:
            extruder += next(digits, 0) + 16 * next(digits, 0)
        areas[extruder] += area
    return max(areas, key=areas.__getitem__)
