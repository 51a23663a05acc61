"""The horizontal and vertical units of a LAS file's coordinate reference system (CRS)."""

import math
from typing import Any, NamedTuple

# GeoTIFF keys, whose values are EPSG codes.
_MODEL_TYPE_KEY, _GEOGRAPHIC_MODEL_TYPE = 1024, 2
_GEODETIC_CRS_KEY, _PROJECTED_CRS_KEY, _VERTICAL_CRS_KEY = 2048, 3072, 4096
_ANGULAR_UNIT_KEY, _LINEAR_UNIT_KEY, _VERTICAL_UNIT_KEY = 2054, 3076, 4099


class CrsUnits(NamedTuple):
    """The size of each declared unit, or None. At most one of the first two is set."""

    horizontal_meters: float | None = None
    horizontal_degrees: float | None = None
    vertical_meters: float | None = None


def parse_units(header: Any) -> CrsUnits:
    """Return the units in the laspy `header`: from its WKT, or else from its GeoTIFF keys."""
    from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr

    wkt_units = key_units = CrsUnits()
    for record in [*header.vlrs, *(header.evlrs or ())]:
        if isinstance(record, WktCoordinateSystemVlr):
            wkt_units = _parse_crs(record.string)
        elif isinstance(record, GeoKeyDirectoryVlr):
            key_units = _parse_geo_keys({key.id: key.value_offset for key in record.geo_keys})
    units = wkt_units if any(wkt_units[:2]) else key_units
    return units._replace(vertical_meters=wkt_units.vertical_meters or key_units.vertical_meters)


def _parse_geo_keys(codes: dict[int, int]) -> CrsUnits:
    """Return the units in the GeoTIFF key `codes`. A unit key overrides the unit of the CRS."""
    from pyproj.database import get_units_map

    def get_unit_size(key: int, category: str) -> float | None:
        units = get_units_map("EPSG", category).values()
        return next((unit.conv_factor for unit in units if unit.code == str(codes.get(key))), None)

    def parse_crs_key(key: int) -> CrsUnits:
        return _parse_crs(f"EPSG:{codes[key]}") if key in codes else CrsUnits()

    vertical_meters = (
        get_unit_size(_VERTICAL_UNIT_KEY, "linear")
        or parse_crs_key(_VERTICAL_CRS_KEY).vertical_meters
    )
    if codes.get(_MODEL_TYPE_KEY) == _GEOGRAPHIC_MODEL_TYPE:
        radians = get_unit_size(_ANGULAR_UNIT_KEY, "angular")
        degrees = parse_crs_key(_GEODETIC_CRS_KEY).horizontal_degrees
        return CrsUnits(None, math.degrees(radians) if radians else degrees or 1, vertical_meters)
    horizontal_meters = (
        get_unit_size(_LINEAR_UNIT_KEY, "linear")
        or parse_crs_key(_PROJECTED_CRS_KEY).horizontal_meters
        or parse_crs_key(_GEODETIC_CRS_KEY).horizontal_meters  # geocentric
    )
    return CrsUnits(horizontal_meters, None, vertical_meters)


def _parse_crs(definition: str) -> CrsUnits:
    """Return the units of the CRS `definition`, WKT or an EPSG code; all None if it is invalid."""
    import pyproj

    try:
        crs = pyproj.CRS(definition)
    except pyproj.exceptions.CRSError:
        return CrsUnits()
    sizes = {
        axis.direction in ("up", "down"): axis.unit_conversion_factor for axis in crs.axis_info
    }
    horizontal_size, vertical_size = sizes.get(False), sizes.get(True)
    if crs.is_geographic and horizontal_size:
        return CrsUnits(None, math.degrees(horizontal_size), vertical_size)
    return CrsUnits(horizontal_size, None, vertical_size)
