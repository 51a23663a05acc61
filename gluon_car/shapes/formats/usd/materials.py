"""The base color of a USD prim: its bound materials, or else its display color."""

import os
import zipfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gluon_car.shapes.appearance import NO_TEXTURE, quantize_colors
from gluon_car.shapes.formats.scene_graph import PrimitiveAppearance
from gluon_car.shapes.formats.usd.prims import PrimGeometry
from gluon_car.shapes.textures import TextureSource

# The base color's input in UsdPreviewSurface, MaterialX and Omniverse's MDL.
_COLOR_INPUTS = ("diffuseColor", "base_color", "diffuse_color_constant")
_RENDER_CONTEXTS = ("", "mtlx", "mdl")
_DISPLAY_COLOR = "displayColor"


class _BaseColor(NamedTuple):
    """A linear color, a color primvar, or a texture with its coordinates' primvar."""

    color: Any = (1, 1, 1)
    primvar_name: str = ""
    texture: TextureSource | None = None
    uv_transform: np.ndarray = np.eye(3, 2)  # acts on row vectors (u, v, 1)


class MaterialReader:
    """Reads appearances at `time_code` from the stage whose root layer is the file `root_path`."""

    def __init__(self, root_path: Path, time_code: Any) -> None:
        self._root_path, self._time_code = root_path, time_code
        self._get_base_color = cache(self._read_base_color)
        self._get_package_member = cache(self._read_package_member)

    def read_appearance(self, prim: Any, geometry: PrimGeometry) -> PrimitiveAppearance:
        """Return the colors and textures of `geometry`, from the materials bound to `prim`."""
        from pxr import UsdShade

        if not len(geometry.faces):
            colors = self._read_primvar(prim, _DISPLAY_COLOR, geometry)
            return PrimitiveAppearance(
                quantize_colors(1 if colors is None else colors, is_linear=True)
            )
        face_count = len(geometry.faces)
        selections: list[tuple[Any, np.ndarray | slice]] = [(prim, slice(None))]
        if geometry.polygons is not None:
            for subset in UsdShade.MaterialBindingAPI(prim).GetMaterialBindSubsets():
                polygons = np.array(subset.GetIndicesAttr().Get(self._time_code) or [])
                selections.append((subset.GetPrim(), np.isin(geometry.polygons, polygons)))

        colors = np.full((face_count, 3, 3), 255, np.uint8)
        uv = np.zeros((face_count, 3, 2), np.float32)
        textures: list[TextureSource] = []
        texture_indices = np.full(face_count, NO_TEXTURE, np.int32)
        read_primvar = cache(lambda name: self._read_primvar(prim, name, geometry))
        for bound_prim, faces in selections:
            material, _ = UsdShade.MaterialBindingAPI(bound_prim).ComputeBoundMaterial("preview")
            base_color = self._get_base_color(material.GetPrim())
            values = read_primvar(base_color.primvar_name) if base_color.primvar_name else None
            color, texture_indices[faces] = base_color.color, NO_TEXTURE
            if base_color.texture:
                matrix = base_color.uv_transform
                coordinates = np.zeros(2) if values is None else values[faces][..., :2]
                uv[faces] = coordinates @ matrix[:2] + matrix[2]
                texture_indices[faces] = len(textures)
                textures.append(base_color.texture)
            elif values is not None:
                color = values[faces][..., :3]
            colors[faces] = quantize_colors(color, is_linear=True)
        return PrimitiveAppearance(colors, uv if textures else None, texture_indices, textures)

    def _read_primvar(self, prim: Any, name: str, geometry: PrimGeometry) -> np.ndarray | None:
        """Return the values of the primvar `name` of `prim`, or None if it has none.

        They have C components for each corner (F, 3, C) of `geometry`, or each point (V, C).
        """
        from pxr import UsdGeom

        primvar = UsdGeom.PrimvarsAPI(prim).FindPrimvarWithInheritance(name)
        if not primvar or not (flattened := primvar.ComputeFlattened(self._time_code)):
            return None
        values, interpolation = np.atleast_2d(np.array(flattened)), primvar.GetInterpolation()
        if not len(geometry.faces):
            return values
        indices = np.zeros(geometry.faces.shape, int)
        if geometry.corners is not None and geometry.polygons is not None:
            indices += {
                "uniform": geometry.polygons[:, None],
                "vertex": geometry.faces,
                "varying": geometry.faces,
                "faceVarying": geometry.corners,
            }.get(interpolation, 0)
        return values[indices]

    def _read_base_color(self, material_prim: Any) -> _BaseColor:
        from pxr import UsdShade

        for context in _RENDER_CONTEXTS if material_prim else ():
            shader = UsdShade.Material(material_prim).ComputeSurfaceSource(context)[0]
            for name in _COLOR_INPUTS if shader else ():
                if source := self._find_source_shader(shader, name):
                    return self._read_color_shader(source)
                if (color := self._read_input(shader, name)) is not None:
                    return _BaseColor(tuple(color)[:3])
        return _BaseColor(primvar_name=_DISPLAY_COLOR)

    def _read_color_shader(self, shader: Any) -> _BaseColor:
        """Return the base color that `shader`, a texture or a primvar reader, produces."""
        if not (file_attribute := _find_attribute(shader, "file")):
            return _BaseColor(primvar_name=str(self._read_input(shader, "varname", _DISPLAY_COLOR)))
        matrix, source = np.eye(3, 2), self._find_source_shader(shader, "st")
        if source and source.GetShaderId() == "UsdTransform2d":
            angle = np.radians(self._read_input(source, "rotation", 0))
            rotation = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
            linear_part = np.diag(np.array(self._read_input(source, "scale", (1, 1)))) @ rotation
            matrix = np.vstack([linear_part, self._read_input(source, "translation", (0, 0))])
            source = self._find_source_shader(source, "in")
        uv_name = self._read_input(source, "varname", "st") if source else "st"
        color = tuple(self._read_input(shader, "scale", (1, 1, 1)))[:3]
        texture = self._find_texture(file_attribute)
        return _BaseColor(color, str(uv_name) if texture else "", texture, matrix)

    def _find_texture(self, attribute: Any) -> TextureSource | None:
        """Return the texture that the asset `attribute` references, or None.

        The result is an encoded image from the root package, or a path relative to the root layer.
        """
        from pxr import Ar

        # `attribute.Get` would resolve the path, which fails for an extracted archive member.
        specs = attribute.GetPropertyStack(self._time_code)
        spec = next((spec for spec in specs if spec.HasDefaultValue()), None)
        if not spec or not spec.default.path:
            return None
        name = spec.default.path.replace("<UDIM>", "1001")
        layer_path, member = Ar.SplitPackageRelativePathOuter(spec.layer.realPath)
        if zipfile.is_zipfile(layer_path):
            is_root_package = self._root_path.samefile(layer_path)
            return self._get_package_member(member, name) if is_root_package else None
        directory = os.path.relpath(Path(layer_path).parent, self._root_path.parent)
        return str(Path(directory, name))

    def _read_package_member(self, layer_member: str, name: str) -> bytes | None:
        with zipfile.ZipFile(self._root_path) as package:
            directory = Path(layer_member or package.namelist()[0]).parent
            for candidate in (directory / name, name):
                member = Path(os.path.normpath(candidate)).as_posix()
                # The format forbids compression, so a member is never larger than the package.
                if (info := package.NameToInfo.get(member)) and not info.compress_type:
                    return package.read(info)
        return None

    def _find_source_shader(self, shader: Any, input_name: str) -> Any:
        """Return the shader whose output drives the input `input_name`, or None."""
        from pxr import UsdShade

        attribute = _find_attribute(shader, input_name)
        is_output = attribute and attribute.GetName().startswith("outputs:")
        return UsdShade.Shader(attribute.GetPrim()) if is_output else None

    def _read_input(self, shader: Any, input_name: str, default: Any = None) -> Any:
        attribute = _find_attribute(shader, input_name)
        value = attribute.Get(self._time_code) if attribute else None
        return default if value is None else value


def _find_attribute(shader: Any, input_name: str) -> Any:
    """Return the attribute that produces the value of `shader`'s input `input_name`, or None."""
    shader_input = shader.GetInput(input_name)
    return next(iter(shader_input.GetValueProducingAttributes()), None) if shader_input else None
