"""Parsing of a 3MF model part: vertex and triangle lists to arrays, and the rest to an XML tree.

An XML parser would spend nearly all of its time and memory creating an element for each vertex.
"""

import re
from dataclasses import dataclass, field
from xml.etree import ElementTree

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.base.limits import MAX_INSTANCES, validate_element_counts
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.number_scanner import get_byte, parse_number
from gluon_car.shapes.formats.tokenizer import strip_bom

# The start of a comment, a CDATA section or a long list. Group 1 is the list's local tag name.
_SECTION_START_PATTERN = re.compile(
    rb"<(?:!--|!\[CDATA\[|(?:\w{1,32}:)?(vertices|triangles|texture2dgroup|colorgroup|"
    rb"multiproperties|slicestack|beams)(?:\s[^<>]{0,999})?(?<!/)>)"
)
# A slicer's painted filaments on one triangle. Group 1 is their hexadecimal code.
PAINT_PATTERN = re.compile(rb"""(?:paint_color|mmu_segmentation)\s*=\s*["']([0-9A-Fa-f]+)""")
_STANDARD_NAMESPACES = (b"http://schemas.microsoft.com/3dmanufacturing/", b"http://schemas.3mf.io/")
_ATTRIBUTES_BY_TAG = {"vertices": (b"x", b"y", b"z"), "triangles": (b"v1", b"v2", b"v3")}
_TAG_OPEN, _TAG_CLOSE, _EQUALS, _SLASH, _BANG, _DASH, _SPACE, _QUOTE, _APOSTROPHE = b"<>=/!- \"'"


@dataclass(eq=False)
class ModelPart:
    """A model part. In `tree`, the text of each long list's element is an index into `lists`."""

    tree: ElementTree.Element
    lists: list[np.ndarray]  # the XML text of each list's children, as uint8
    comment_size: int  # in bytes, outside the lists
    objects: dict[int, ElementTree.Element]  # by ID
    # The parsed lists that have a comment, or attributes other than coordinates and indices.
    lists_with_other_content: list[np.ndarray] = field(default_factory=list)
    _tables: dict[ElementTree.Element, np.ndarray] = field(default_factory=dict)

    def get_list_text(self, element: ElementTree.Element) -> np.ndarray:
        """Return the XML text, as uint8, of the children of the long list `element`."""
        return self.lists[int(element.text)] if element.text else np.empty(0, np.uint8)

    def get_mesh_arrays(
        self, mesh: ElementTree.Element | None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the vertices (V, 3) and triangles (F, 3) of `mesh`, or None if it has none."""
        if mesh is None:
            return None
        vertices, triangles = mesh.find("{*}vertices"), mesh.find("{*}triangles")
        if vertices is None or triangles is None or not len(self._get_table(triangles)):
            return None
        return self._get_table(vertices), self._get_table(triangles)

    def _get_table(self, element: ElementTree.Element) -> np.ndarray:
        if element not in self._tables:
            text, tag = self.get_list_text(element), get_local_name(element.tag)
            table, item_count = scan_list(text, _ATTRIBUTES_BY_TAG[tag], tag == "triangles")
            if (is_missing := np.isinf(table)).any():
                row, column = divmod(int(is_missing.argmax()), 3)
                raise FormatError(
                    f"corrupt 3MF {tag} list: expected a number in attribute "
                    f"`{_ATTRIBUTES_BY_TAG[tag][column].decode()}` of item {row}"
                )
            if item_count > table.size:
                self.lists_with_other_content.append(text)
            self._tables[element] = table
        return self._tables[element]


def parse_model(data: Buffer) -> ModelPart:
    """Parse the model part XML `data`, leaving its long lists as text.

    Raises FormatError if the part is corrupt or too large, or requires a vendor extension.
    """
    data = strip_bom(data)
    _validate_required_extensions(data[: 1 << 16])
    text = np.frombuffer(data, np.uint8)
    lists: list[np.ndarray] = []
    xml_chunks, chunk_start, section_end, comment_size = [], 0, 0, 0
    while section := _SECTION_START_PATTERN.search(data, section_end):
        tag = section[0][1:-1].split()[0] if section[1] else b""
        terminator = b"</" + tag if tag else b"-->" if section[0] == b"<!--" else b"]]>"
        section_end = data.find(terminator, section.end())
        if section_end < 0:
            raise FormatError(
                f"truncated 3MF model: expected `{terminator.decode()}` after byte "
                f"{section.end():,}"
            )
        if tag:
            xml_chunks += [data[chunk_start : section.end()], b"%d" % len(lists)]
            lists.append(text[section.end() : section_end])
            chunk_start = section_end
        else:
            comment_size += section_end - section.end()
    tree = parse_xml(b"".join([*xml_chunks, data[chunk_start:]]))
    elements = tree.iterfind("{*}resources/{*}object")
    objects = {int(element.attrib["id"]): element for element in elements}
    return ModelPart(tree, lists, comment_size, objects)


def get_local_name(name: str) -> str:
    """Return the tag or attribute `name` without its namespace."""
    return name.rpartition("}")[2]


def parse_xml(text: bytes) -> ElementTree.Element:
    """Parse the UTF-8 XML `text`. Raises FormatError if it has more than MAX_INSTANCES tags."""
    if (tag_count := text.count(b"<")) > MAX_INSTANCES:
        raise FormatError(f"XML tag count of {tag_count:,} exceeds the limit of {MAX_INSTANCES:,}")
    return ElementTree.fromstring(text.lstrip(), ElementTree.XMLParser(encoding="utf-8"))


def _validate_required_extensions(header: bytes) -> None:
    """Raise FormatError if the model `header` requires a vendor extension.

    Standard extensions are checked where the build uses them.
    """
    required = re.search(rb"""\srequiredextensions\s*=\s*["']([^"']*)""", header)
    namespaces = dict(re.findall(rb"""\sxmlns:([^\s=]+)\s*=\s*["']([^"']*)""", header))
    for prefix in required[1].split() if required else ():
        namespace = namespaces.get(prefix, _STANDARD_NAMESPACES[0])
        if not namespace.startswith(_STANDARD_NAMESPACES):
            raise FormatError(
                f"unsupported required 3MF extension {namespace.decode(errors='replace')}; "
                "export the file without it"
            )


def scan_list(
    text: np.ndarray, attribute_names: tuple[bytes, bytes, bytes], is_face_list: bool = False
) -> tuple[np.ndarray, int]:
    """Return the values (N, 3) of `attribute_names` for the N XML elements in `text`.

    A missing value is inf. The second result is the total number of attributes and comments. With
    `is_face_list`, N is also validated against the face limit.
    """
    attribute_codes = tuple(map(int.from_bytes, attribute_names))
    row_count, _ = _scan_attributes(text, attribute_codes, np.empty((0, 3)))
    validate_element_counts(point_count=row_count, face_count=row_count * is_face_list)
    table = np.full((row_count, 3), np.inf)
    return table, _scan_attributes(text, attribute_codes, table)[1]


@jit()
def _scan_attributes(
    text: np.ndarray, attribute_codes: tuple[int, ...], table: np.ndarray
) -> tuple[int, int]:
    """Return the number of elements in `text`, and store the first `len(table)` in `table`.

    The second value counts the attributes of the stored elements, and the comments.
    `attribute_codes` are the names of the three attributes to store, as big-endian integers.
    """
    i, row, current_code, item_count = 0, -1, 0, 0
    while i < len(text):
        byte = get_byte(text, i)
        i += 1
        if byte == _TAG_OPEN and get_byte(text, i) == _BANG:  # skip a comment
            item_count += 1
            while i < len(text) and not (
                text[i] == _TAG_CLOSE and text[i - 1] == text[i - 2] == _DASH
            ):
                i += 1
        elif byte == _TAG_OPEN:
            row += get_byte(text, i) != _SLASH
        elif row >= len(table):
            continue
        elif byte in (_QUOTE, _APOSTROPHE):
            item_count += 1
            while i < len(text) and get_byte(text, i) <= _SPACE:
                i += 1
            _, value, end = parse_number(text, i)
            is_terminated = get_byte(text, end) == byte or get_byte(text, end) <= _SPACE
            for column in range(3):
                is_selected = current_code == attribute_codes[column]
                if is_selected and row >= 0 and end > i and is_terminated:
                    table[row, column] = value
            i = end
            while i < len(text) and get_byte(text, i) != byte:
                i += 1
            i += 1
        elif byte > _SPACE and byte != _EQUALS:
            is_name_start = get_byte(text, i - 2) <= _SPACE
            current_code = byte if is_name_start else (current_code << 8 | byte) & 0xFFFFFFFF
    return row + 1, item_count
