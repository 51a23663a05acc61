"""3DS reading: scans the chunks for texture names and non-geometry content."""

import struct
from collections.abc import Iterator
from pathlib import Path

from gluon_car.shapes.file_access import Buffer, read_bytes
from gluon_car.shapes.formats.assimp.importer import (
    Edit,
    PreparedFile,
    apply_edits,
    get_base_name,
    read_with_assimp,
)
from gluon_car.shapes.structures import Shape
from gluon_car.shapes.textures import TextureLoader, find_texture_files

_HEADER = struct.Struct("<HI")  # a chunk's ID and length
_MAIN, _EDITOR, _OBJECT, _MESH, _FACES = 0x4D4D, 0x3D3D, 0x4000, 0x4100, 0x4120
_MATERIAL, _TEXTURE_NAME = 0xAFFF, 0xA300
_TEXTURE_MAPS = {0xA200, 0xA204, 0xA210, 0xA220, 0xA230, *range(0xA33A, 0xA34D)}
_KEYFRAMER_CONTAINERS = range(0xB000, 0xB008)
_CONTAINERS = {
    _MAIN,
    _EDITOR,
    _OBJECT,
    _MESH,
    _FACES,
    _MATERIAL,
    *_TEXTURE_MAPS,
    *_KEYFRAMER_CONTAINERS,
}
# These start with a name: an object, a material, its faces, a node, an instance and a texture.
_NAMED_CHUNKS = {_OBJECT, 0xA000, 0x4130, 0xB010, 0xB011, _TEXTURE_NAME}
# With the versions, master scale, vertices, vertex flags, smoothing groups and mesh matrix.
_GEOMETRY_CHUNKS = {_MAIN, _EDITOR, _OBJECT, _MESH, _FACES}
_GEOMETRY_CHUNKS |= {0x0002, 0x3D3E, 0x0100, 0x4110, 0x4111, 0x4150, 0x4160}
# A name has no declared encoding, and the Assimp binding fails unless it is UTF-8.
_TO_ASCII = bytes(range(128)) + bytes(33 + byte % 94 for byte in range(128))


def read_3ds(path: Path, texture_loader: TextureLoader | None = None) -> Shape:
    """Read the 3DS file at `path` as a +Z-up mesh, in millimeters if it declares a unit."""
    return read_with_assimp(path, "3DS", _prepare_file, texture_loader)


def list_referenced_files(path: Path) -> list[Path]:
    """Return the existing texture files that the 3DS file `path` references."""
    data = read_bytes(path)
    names = [name for chunk_id, _, name in _walk_chunks(data) if chunk_id == _TEXTURE_NAME]
    return find_texture_files(path.parent, map(_decode_name, names))


def _prepare_file(data: Buffer) -> PreparedFile:
    chunks = list(_walk_chunks(data))
    edits, texture_names = [], {}
    for chunk_id, start, name in chunks:
        if not name.isascii():
            edits.append(Edit(start, start + len(name), name.translate(_TO_ASCII)))
            if chunk_id == _TEXTURE_NAME:
                texture_names[edits[-1].text.decode()] = _decode_name(name)
    return PreparedFile(
        apply_edits(data, edits),
        source_unit=None,
        is_geometry_only=all(chunk_id in _GEOMETRY_CHUNKS for chunk_id, _, _ in chunks),
        texture_sources={get_base_name(name): source for name, source in texture_names.items()},
    )


def _decode_name(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("cp1252", "replace")


def _walk_chunks(data: Buffer) -> Iterator[tuple[int, int, bytes]]:
    """Yield the ID, content offset and name (or b"") of each chunk in `data`, depth first."""
    offset = 0
    while offset + _HEADER.size <= len(data):
        chunk_id, length = _HEADER.unpack_from(data, offset)
        start, end = offset + _HEADER.size, offset + max(length, _HEADER.size)
        name_end = data.find(b"\0", start, end) if chunk_id in _NAMED_CHUNKS else start
        yield chunk_id, start, data[start : max(name_end, start)]
        if chunk_id == _OBJECT:
            start = name_end + 1 if name_end >= 0 else end
        elif chunk_id == _FACES:
            start += 2 + 8 * int.from_bytes(data[start : start + 2], "little")
        offset = min(start, end) if chunk_id in _CONTAINERS else end
