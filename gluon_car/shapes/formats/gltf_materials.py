"""The base color of a glTF primitive: its material's factor and texture, and its vertex colors."""

from collections.abc import Callable

import numpy as np

from gluon_car.shapes.appearance import quantize_colors
from gluon_car.shapes.formats.gltf_buffers import GltfAsset, JsonObject
from gluon_car.shapes.formats.scene_graph import PrimitiveAppearance


def read_primitive_appearance(
    asset: GltfAsset, primitive: JsonObject, read_attribute: Callable[[str], np.ndarray]
) -> PrimitiveAppearance:
    """Return the appearance of `primitive`, whose vertex attributes `read_attribute` decodes."""
    material = (
        asset.get_object("materials", primitive["material"]) if "material" in primitive else {}
    )
    if diffuse := material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness"):
        factor, texture_info = diffuse.get("diffuseFactor"), diffuse.get("diffuseTexture")
    else:
        metallic = material.get("pbrMetallicRoughness", {})
        factor, texture_info = metallic.get("baseColorFactor"), metallic.get("baseColorTexture")
    linear_colors = np.array(factor or [1, 1, 1], np.float32)[:3]
    if "COLOR_0" in primitive["attributes"]:
        vertex_colors = read_attribute("COLOR_0")[:, :3]
        if vertex_colors.dtype.kind == "u":  # an exporter omitted `normalized`
            vertex_colors = vertex_colors / np.iinfo(vertex_colors.dtype).max
        linear_colors = linear_colors * vertex_colors
    colors = quantize_colors(linear_colors, is_linear=True)

    if texture_info:
        transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
        uv_name = f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}"
        source = asset.read_texture_source(texture_info.get("index", -1))
        if source and uv_name in primitive["attributes"]:
            uv = _transform_uv(read_attribute(uv_name), transform)
            return PrimitiveAppearance(colors, uv, 0, (source,), is_per_vertex=True)
    return PrimitiveAppearance(colors, is_per_vertex=True)


def _transform_uv(uv: np.ndarray, transform: JsonObject) -> np.ndarray:
    """Apply a KHR_texture_transform to `uv` (V, 2), and move the origin to the bottom left."""
    cosine, sine = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
    uv = uv * transform.get("scale", 1) @ np.array([[cosine, -sine], [sine, cosine]])
    return (uv + transform.get("offset", 0)) * [1, -1] + [0, 1]
