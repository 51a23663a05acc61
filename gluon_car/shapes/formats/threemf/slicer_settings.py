"""The objects and volumes in the settings of Bambu Studio, OrcaSlicer, PrusaSlicer and Cura."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from xml.etree.ElementTree import Element

from gluon_car.shapes.formats.threemf.package import Package

_XML_PARTS = ("metadata/model_settings.config", "metadata/slic3r_pe_model.config")
_PRUSA_3_PART = "metadata/prusaslicer3_project.json"


class Role(Enum):
    """The role of a mesh in a printed object: solid, negative or auxiliary."""

    SOLID = auto()
    NEGATIVE = auto()  # subtracted from the solids of its object
    AUXILIARY = auto()  # a support, a modifier, a support blocker or an enforcer


_NEGATIVE_TYPES = {"negative_part", "NegativeVolume"}
_AUXILIARY_TYPES = {
    "support", "solidsupport", "other",  # object types of the 3MF core specification
    "modifier_part", "support_enforcer", "support_blocker",  # Bambu and Orca
    "ParameterModifier", "SupportEnforcer", "SupportBlocker",  # Prusa
    "cura:anti_overhang_mesh", "cura:support_mesh", "cura:infill_mesh", "cura:cutting_mesh",
}  # fmt: skip


@dataclass(frozen=True)
class Volume:
    """A slicer's volume: a component of its object, or a range of the object's own triangles."""

    role: Role | None  # None: use the role of the component's object
    component_id: int | None = None
    face_range: slice | None = None
    name: str = ""
    extruder: int = 0  # one-based; 0 for that of the object


@dataclass(frozen=True)
class ObjectSettings:
    """A slicer's settings for one object of the root model part."""

    volumes: list[Volume] = field(default_factory=list)
    name: str = ""
    extruder: int = 0


def read_object_settings(package: Package) -> dict[int, ObjectSettings]:
    """Return the slicer settings in `package`, by object ID."""
    settings = {
        int(element.attrib["id"]): ObjectSettings(
            [_parse_volume(child) for child in element if child.tag in ("part", "volume")],
            _get_setting(element, "name"),
            _get_extruder(element),
        )
        for part_name in _XML_PARTS
        for element in package.read_optional_xml(part_name).iterfind("object")
    }
    if _PRUSA_3_PART in package.entries:
        for entry in json.loads(package.read_part(_PRUSA_3_PART)[:]).get("objects") or ():
            volumes = [
                Volume(_get_role_from_type_names({volume.get("type")}), int(volume["id"]))
                for volume in entry.get("volumes") or ()
            ]
            settings[int(entry["id"])] = ObjectSettings(volumes)
    return settings


def has_slicer_settings(package: Package) -> bool:
    """Return whether `package` has a part in which a known slicer keeps its settings."""
    return any(
        name.endswith(".config") or name.startswith(("cura/", "metadata/prusa", "metadata/slic3r"))
        for name in package.entries
    )


def find_role(element: Element) -> Role:
    """Return the role that the object or volume `element` declares, by default solid."""
    return _get_role_from_type_names(set(_find_types(element)))


def _parse_volume(element: Element) -> Volume:
    name, extruder = _get_setting(element, "name"), _get_extruder(element)
    if "firstid" in element.attrib:
        face_range = slice(int(element.attrib["firstid"]), int(element.attrib["lastid"]) + 1)
        return Volume(find_role(element), None, face_range, name, extruder)
    role = find_role(element) if element.get("subtype") else None
    return Volume(role, int(element.get("id", -1)), None, name, extruder)


def _get_setting(element: Element, key: str) -> str:
    setting = element.find(f"metadata[@key='{key}']")
    return "" if setting is None else setting.get("value", "")


def _get_extruder(element: Element) -> int:
    value = _get_setting(element, "extruder")
    return int(value) if re.fullmatch(r"[0-9]{1,2}", value) else 0


def _get_role_from_type_names(type_names: set[str | None]) -> Role:
    if type_names & _NEGATIVE_TYPES:
        return Role.NEGATIVE
    return Role.AUXILIARY if type_names & _AUXILIARY_TYPES else Role.SOLID


def _find_types(element: Element) -> Iterator[str | None]:
    yield from (element.get("type"), element.get("subtype"))
    for setting in element.iterfind(".//{*}metadata"):
        key, value = setting.get("key"), setting.get("value")
        if key == "volume_type":
            yield value
        elif (key, value) == ("modifier", "1"):
            yield "ParameterModifier"
        elif (setting.text or "").strip().lower() == "true":
            yield setting.get("name")
