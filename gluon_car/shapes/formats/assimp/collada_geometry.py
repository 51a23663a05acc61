"""Edits that replace the COLLADA geometry that Assimp drops: polygons with holes, and morphs."""

from collections.abc import Iterator
from functools import cache

import mapbox_earcut
import numpy as np

from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.assimp.collada_elements import Element
from gluon_car.shapes.formats.assimp.importer import Edit
from gluon_car.shapes.structures import validate_vertex_indices


class GeometryEditor:
    """Produces edits for the COLLADA `data` whose root element is `root`."""

    def __init__(self, data: Buffer, root: Element) -> None:
        self._data, self._root = data, root
        elements = root.find_descendants("source", "geometry")
        self._elements = {(item.tag, item.get_attribute("id")): item for item in elements}
        self._read_positions = cache(self._parse_positions)

    def triangulate_holes(self) -> Iterator[Edit]:
        """Yield an edit that replaces each `<ph>`, a polygon with holes, with triangles."""
        for geometry in self._root.find_descendants("geometry"):
            for polygons in geometry.find_descendants("polygons"):
                if not (polygons_with_holes := polygons.find_children("ph")):
                    continue
                inputs = polygons.find_children("input")
                offsets = [int(item.get_attribute("offset") or 0) for item in inputs]
                semantics = [item.get_attribute("semantic") for item in inputs]
                vertex_offset = offsets[semantics.index("VERTEX")]
                for polygon in polygons_with_holes:
                    rings = [
                        np.array(ring.get_text(self._data).split(), int).reshape(
                            -1, max(offsets) + 1
                        )
                        for ring in polygon.find_children("p") + polygon.find_children("h")
                    ]
                    corners, positions = np.concatenate(rings), self._read_positions(geometry)
                    validate_vertex_indices(corners[:, vertex_offset], len(positions))
                    ring_sizes = [len(ring) for ring in rings if len(ring)]
                    triangles = _triangulate_rings(positions[corners[:, vertex_offset]], ring_sizes)
                    text = b"".join(b"<p>%b</p>" % _format_numbers(corners[t]) for t in triangles)
                    yield Edit(polygon.start, polygon.end, text)

    def apply_morphs(self) -> Iterator[Edit]:
        """Yield edits that replace each morph controller with its base mesh, at default weights."""
        geometry_ids: dict[str, str] = {}
        for controller in self._root.find_descendants("controller"):
            for morph in controller.find_children("morph"):
                geometry_id = morph.get_attribute("source").removeprefix("#")
                geometry_ids[controller.get_attribute("id")] = geometry_id
                yield Edit(controller.start, controller.end, b"")
                yield from self._blend_targets(morph, geometry_id)
        for element in self._root.find_descendants("skin", "instance_controller"):
            url = element.get_attribute("source" if element.tag == "skin" else "url")
            if geometry_id := geometry_ids.get(url.removeprefix("#"), ""):
                tag = self._data[element.start : element.content_start]
                new_tag = tag.replace(url.encode(), f"#{geometry_id}".encode())
                yield Edit(element.start, element.content_start, new_tag)

    def _blend_targets(self, morph: Element, geometry_id: str) -> Iterator[Edit]:
        weights = np.array(self._read_tokens(self._find_source(morph, "MORPH_WEIGHT")), float)
        if not weights.any():
            return
        base = self._elements["geometry", geometry_id]
        is_relative = morph.get_attribute("method") == "RELATIVE"
        positions = self._read_positions(base) * (1 if is_relative else 1 - weights.sum())
        target_ids = self._read_tokens(self._find_source(morph, "MORPH_TARGET"))
        for weight, target_id in zip(weights, target_ids, strict=True):
            target = self._elements["geometry", target_id.decode(errors="replace")]
            positions += weight * self._read_positions(target)
        source = self._find_source(base, "POSITION")
        array_id = f"{source.get_attribute('id')}-blended"
        text = (
            f'<float_array id="{array_id}" count="{positions.size}">'
            f"{_format_numbers(positions).decode()}</float_array><technique_common>"
            f'<accessor source="#{array_id}" count="{len(positions)}" stride="3">'
            '<param name="X"/><param name="Y"/><param name="Z"/></accessor></technique_common>'
        )
        yield Edit(source.content_start, source.content_end, text.encode())

    def _parse_positions(self, geometry: Element) -> np.ndarray:
        source = self._find_source(geometry, "POSITION")
        accessor = next(source.find_descendants("accessor"))
        offset, stride = (int(accessor.get_attribute(name) or 0) for name in ("offset", "stride"))
        values = np.array(self._read_tokens(source)[offset:], float)
        return np.lib.stride_tricks.sliding_window_view(values, 3)[:: stride or 1]

    def _find_source(self, parent: Element, semantic: str) -> Element:
        """Return the source of the first input under `parent` that has `semantic`."""
        inputs = parent.find_descendants("input")
        urls = [
            item.get_attribute("source")
            for item in inputs
            if item.get_attribute("semantic") == semantic
        ]
        return self._elements["source", urls[0].removeprefix("#")]

    def _read_tokens(self, source: Element) -> list[bytes]:
        arrays = source.find_children("float_array", "IDREF_array", "Name_array")
        return arrays[0].get_text(self._data).split()


def _triangulate_rings(points: np.ndarray, ring_sizes: list[int]) -> np.ndarray:
    """Triangulate a polygon with holes, and return vertex indices (F, 3) into `points` (N, 3).

    `ring_sizes` starts with the outer ring, whose winding order the triangles have.
    """
    points = points - points[0]
    outline = points[: ring_sizes[0]]
    normal = np.cross(outline, np.roll(outline, -1, axis=0)).sum(axis=0)
    projected = np.ascontiguousarray(np.delete(points, np.abs(normal).argmax(), axis=1))
    ring_ends = np.cumsum(ring_sizes, dtype=np.uint32)
    triangles = mapbox_earcut.triangulate_float64(projected, ring_ends).reshape(-1, 3)
    a, b, c = points[triangles.T]
    return np.where((np.cross(b - a, c - a) @ normal < 0)[:, None], triangles[:, ::-1], triangles)


def _format_numbers(values: np.ndarray) -> bytes:
    return " ".join(map(str, values.ravel().tolist())).encode()
