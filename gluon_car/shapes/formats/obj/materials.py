"""The MTL material libraries of an OBJ file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.shapes import file_access
from gluon_car.shapes.appearance import WHITE, quantize_colors
from gluon_car.shapes.formats.tokenizer import strip_bom
from gluon_car.shapes.textures import TextureLoader, find_texture_file, list_candidate_paths

_MAX_LIBRARY_COUNT = 64
_LIBRARY_PATTERN = re.compile(rb"mtllib[ \t]+([^\r\n]+)")
_STATEMENT_PATTERN = re.compile(rb"(?:^|\r)[ \t]*(\w+)[ \t]+([^\r\n]*)", re.MULTILINE)
_MAP_KEYWORD_PATTERN = re.compile(r"map_\w+|bump|disp|decal|refl|norm")
# The options before a map's file name: three take 1 to 3 numbers, `-mm` 2, and the others 1 value.
_MAP_OPTIONS_PATTERN = re.compile(
    r"(-(?:[ost]|mm)(?:\s+[-+.\de]+(?=\s)){1,3}\s+"
    r"|-(?:blend[uv]|bm|boost|cc|clamp|imfchan|texres|type)\s+\S+\s+)*"
)


@dataclass(eq=False)
class Material:
    """A material's diffuse color and texture."""

    color: np.ndarray = field(default_factory=WHITE.copy)  # (3,) uint8 sRGB
    texture_name: str = ""
    directory: Path | None = None  # of the MTL file
    # The scale and the offset of the texture coordinates.
    uv_transform: np.ndarray = field(default_factory=lambda: np.array([[1.0, 1.0], [0.0, 0.0]]))

    def load_texture(self, texture_loader: TextureLoader) -> np.ndarray | None:
        """Load the diffuse texture with `texture_loader`; None if absent or unreadable."""
        name = self.texture_name
        return texture_loader.load_texture(name, self.directory) if name else None


def read_materials(data: file_access.Buffer, texture_loader: TextureLoader) -> dict[str, Material]:
    """Return the materials in the libraries of the OBJ text `data`, by name."""
    materials: dict[str, Material] = {}
    files = filter(None, map(texture_loader.read_file, list_library_names(data)))
    for library_path, library_data in files:
        material = Material()
        for keyword, value in _parse_statements(library_data):
            with suppress(ValueError):  # a spectral or malformed value leaves the default
                if keyword == "newmtl":
                    materials.setdefault(value, material := Material(directory=library_path.parent))
                elif keyword == "kd":
                    values = np.broadcast_to(_parse_numbers(value)[:3], 3)
                    material.color = quantize_colors(values / (255 if values.max() > 2 else 1))
                elif keyword == "map_kd":
                    options, material.texture_name = _split_map_statement(value)
                    for name, numbers in re.findall(r"-([so])((?:\s+-?[\d.]\S*){1,2})", options):
                        values = _parse_numbers(numbers)
                        material.uv_transform["so".index(name), : len(values)] = values
    return materials


def list_material_files(path: Path) -> Iterator[Path]:
    """Yield the material libraries of the OBJ file at `path`, and their textures."""
    for name in list_library_names(strip_bom(file_access.read_bytes(path))):
        for library_path in locate_file(path.parent, name):
            yield library_path
            with suppress(OSError, FormatError):
                for keyword, value in _parse_statements(file_access.read_bytes(library_path)):
                    if _MAP_KEYWORD_PATTERN.fullmatch(keyword):
                        yield from locate_file(library_path.parent, _split_map_statement(value)[1])


def list_library_names(data: file_access.Buffer) -> list[str]:
    """Return the names in the `mtllib` statements of the OBJ text `data`.

    Names are separated by spaces, but exporters also write one name that contains spaces.
    """
    names = dict.fromkeys(
        name.strip('"')
        for value in _LIBRARY_PATTERN.findall(data)
        for name in re.split(r'(?i)(?<=\.mtl)"?\s+', decode_name(value))
    )
    return list(names)[:_MAX_LIBRARY_COUNT]


def decode_name(name: bytes) -> str:
    """Return a material or file `name` as UTF-8 text, or as Windows-1252 if that is invalid."""
    try:
        return name.strip().decode()
    except UnicodeDecodeError:
        return name.strip().decode("cp1252", "replace")


def locate_file(directory: Path, name: str) -> list[Path]:
    """Return a list with at most one path: that of the file `name`, relative to `directory`.

    If no such file exists, the path is the first candidate. An invalid `name` gives an empty list.
    """
    path = find_texture_file(directory, name)
    return [path] if path else list_candidate_paths(directory, name)[:1]


def _parse_statements(data: file_access.Buffer) -> Iterator[tuple[str, str]]:
    """Yield the lowercase keyword and the value of each statement in the MTL text `data`."""
    for match in _STATEMENT_PATTERN.finditer(strip_bom(data)):
        yield match[1].decode().lower(), decode_name(match[2])


def _parse_numbers(text: str) -> np.ndarray:
    return np.array(text.partition("#")[0].replace(",", ".").split(), float)


def _split_map_statement(value: str) -> tuple[str, str]:
    """Split the `value` of a texture map statement into its options and its file name."""
    options = _MAP_OPTIONS_PATTERN.match(value)
    length = options.end() if options else 0
    return value[:length], value[length:].strip('"')
