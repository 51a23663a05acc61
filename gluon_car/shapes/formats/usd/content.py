"""Detection of a USD file's non-geometry content."""

import zipfile
from collections.abc import Iterator
from typing import Any

from gluon_car.shapes.structures import ExtraAttribute

_EXTRAS_BY_PRIM_TYPE = {
    "Material": ExtraAttribute.MATERIALS,
    "Skeleton": ExtraAttribute.RIG,
    "SkelAnimation": ExtraAttribute.ANIMATION,
}
# The allow-lists of a layer that contains only geometry. Composition arcs are prim metadata.
_LAYER_METADATA = {"defaultPrim", "upAxis", "metersPerUnit", "documentation"}
_PRIM_METADATA = {"specifier", "typeName", "kind"}
_ATTRIBUTE_METADATA = {"default", "typeName", "custom", "variability", "interpolation"}
_GROUP_TYPES = {"", "Xform", "Scope"}
_ATTRIBUTE_NAMES = {
    *("points", "faceVertexCounts", "faceVertexIndices", "normals", "primvars:normals", "extent"),
    *("orientation", "doubleSided", "xformOpOrder"),
}


def find_extras(prim: Any) -> Iterator[ExtraAttribute]:
    """Yield the recognized kinds of non-geometry content in the composed `prim`."""
    if prim.GetTypeName() in _EXTRAS_BY_PRIM_TYPE:
        yield _EXTRAS_BY_PRIM_TYPE[prim.GetTypeName()]
    if prim.GetTypeName() == "Shader" and prim.HasAttribute("inputs:file"):
        yield ExtraAttribute.TEXTURES
    if (colors := prim.GetAttribute("primvars:displayColor")) and colors.HasAuthoredValue():
        yield ExtraAttribute.COLORS


def is_geometry_only(layer: Any) -> bool:
    """Return whether each spec of the uncomposed `layer` is on an allow-list, and is drawn."""
    from pxr import Sdf

    if not _LAYER_METADATA.issuperset(layer.pseudoRoot.ListInfoKeys()) or layer.subLayerPaths:
        return False
    if zipfile.is_zipfile(layer.realPath):
        with zipfile.ZipFile(layer.realPath) as package:
            if len(package.namelist()) > 1:
                return False
    prims, type_names = list(layer.rootPrims), set()
    for prim in prims:
        prims += prim.nameChildren
        type_names.add(prim.typeName)
        has_faces = "faceVertexIndices" in prim.attributes
        if not (
            prim.specifier == Sdf.SpecifierDef
            and _PRIM_METADATA.issuperset(prim.ListInfoKeys())
            and not (prim.variantSets or prim.relationships)
            and has_faces == (prim.typeName == "Mesh")
            and all(map(_is_allowed_attribute, prim.attributes))
        ):
            return False
    return type_names - _GROUP_TYPES in ({"Mesh"}, {"Points"})


def _is_allowed_attribute(attribute: Any) -> bool:
    is_allowed_name = (
        attribute.name in _ATTRIBUTE_NAMES
        or attribute.name.startswith("xformOp:")
        or (attribute.name == "subdivisionScheme" and attribute.default == "none")
    )
    return is_allowed_name and _ATTRIBUTE_METADATA.issuperset(attribute.ListInfoKeys())
