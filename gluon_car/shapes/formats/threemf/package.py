"""A 3MF package: its zip entries, relationships and model parts."""

import zipfile
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import validate_decompressed_size
from gluon_car.shapes import file_access, zip_archives
from gluon_car.shapes.formats.threemf.model_xml import ModelPart, parse_model, parse_xml

_MILLIMETERS_PER_UNIT = {
    "micron": 0.001, "millimeter": 1, "centimeter": 10, "inch": 25.4, "foot": 304.8, "meter": 1000,
}  # fmt: skip


class Package:
    """A 3MF zip package, whose model parts are parsed on demand."""

    def __init__(self, zip_file: zipfile.ZipFile) -> None:
        self.zip_file = zip_file
        self.entries = {normalize_part_name(entry.filename): entry for entry in zip_file.infolist()}
        self.models: dict[str, ModelPart] = {}  # those that were loaded, by part name
        self._decompressed_size = self._compressed_size = 0
        if any(name.endswith("secure/keystore.xml") for name in self.entries):
            raise FormatError(
                "3MF package is encrypted with the Secure Content extension; export it unencrypted"
            )
        self._relationships = self.read_optional_xml("_rels/.rels")
        self.root_part_name = self.find_related_part("3dmodel") or "3d/3dmodel.model"

    def find_related_part(self, relationship_type: str) -> str | None:
        """Return the target part of the first root relationship of `relationship_type`, or None."""
        for relationship in self._relationships:
            if relationship.get("Type", "").endswith(f"/{relationship_type}"):
                return normalize_part_name(relationship.attrib["Target"])
        return None

    def load_model(self, part_name: str) -> ModelPart:
        """Return the model part `part_name`, which is parsed once."""
        if part_name not in self.models:
            self.models[part_name] = parse_model(self.read_part(part_name))
        return self.models[part_name]

    def get_millimeters_per_unit(self, part_name: str) -> float:
        """Return the millimeters per unit of `part_name`, by default those of the root part."""
        root_unit = self.load_model(self.root_part_name).tree.get("unit", "millimeter")
        return _MILLIMETERS_PER_UNIT[self.load_model(part_name).tree.get("unit", root_unit)]

    def read_optional_xml(self, part_name: str) -> Element:
        """Return the XML tree of the part `part_name`, or an empty element if it is missing."""
        if part_name not in self.entries:
            return Element("none")
        return parse_xml(self.read_part(part_name)[:])

    def read_part(self, part_name: str) -> file_access.Buffer:
        """Return the content of the part `part_name`. Raises FormatError if it is missing.

        The decompression limits apply to the total of all parts read.
        """
        if not (entry := self.entries.get(part_name)):
            raise FormatError(f"corrupt or invalid 3MF package: missing part {part_name}")
        self._decompressed_size += entry.file_size
        self._compressed_size += entry.compress_size
        validate_decompressed_size(self._decompressed_size, self._compressed_size)
        with zip_archives.open_entry(self.zip_file, entry) as stream:
            return file_access.concatenate_blocks(zip_archives.read_blocks(stream))


def normalize_part_name(name: str) -> str:
    """Return the canonical form of a part name, which is a case-insensitive URI."""
    return unquote(name).replace("\\", "/").lstrip("/").lower()
