"""Writers for a textured square in glTF format and for its texture image."""

import base64
import json

import numpy as np
from PIL import Image

RED, GREEN, BLUE, YELLOW = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)


def write_texture(path, pixel_rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.array(pixel_rows, np.uint8)).save(path)
    return path


def write_textured_gltf(path, image_uri, **texture_info):
    """Write to `path` a square in the XY plane, textured with `image_uri`, upright from +Z."""
    positions = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], "<f4")
    uv = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], "<f4")
    data = base64.b64encode(positions.tobytes() + uv.tobytes()).decode()
    accessor = {"bufferView": 0, "componentType": 5126, "count": 4}
    primitive = {"attributes": {"POSITION": 0, "TEXCOORD_0": 1}, "mode": 6, "material": 0}
    document = {
        "asset": {"version": "2.0"},
        "buffers": [{"byteLength": 80, "uri": f"data:application/gltf-buffer;base64,{data}"}],
        "bufferViews": [{"buffer": 0, "byteLength": 80}],
        "accessors": [accessor | {"type": "VEC3"}, accessor | {"type": "VEC2", "byteOffset": 48}],
        "meshes": [{"primitives": [primitive]}],
        "materials": [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0, **texture_info}}}],
        "textures": [{"source": 0}],
        "images": [{"uri": image_uri}],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path
