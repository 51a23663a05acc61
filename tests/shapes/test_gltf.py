"""glTF reading: accessors, scenes, skins, compression, external buffers and invalid files."""

import json
import struct

import DracoPy
import meshopt
import numpy as np
import pytest

from gluon_car.base.errors import BadFileError
from gluon_car.shapes import ExtraAttribute, file_access
from tests.support.prism import (
    TRIANGLES,
    VERTICES,
    assert_same_triangles,
    make_prism_triangles,
    make_transform,
    write_and_read,
)
from tests.support.writers import encode_zip

COMPONENT_TYPES = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "u4": 5125, "f4": 5126}
ACCESSOR_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
ROTATION = [0.1, 0.7, 0.1, 0.7]


class GlbBuilder:
    """A mutable GLB file that starts with the test prism as mesh 0 of node 0."""

    def __init__(self):
        self.binary = b""
        self.json = {"asset": {"version": "2.0"}, "bufferViews": [], "accessors": []}
        self.primitive = {
            "attributes": {"POSITION": self.add_accessor(VERTICES)},
            "indices": self.add_accessor(np.reshape(TRIANGLES, (-1, 1)), "u2"),
        }
        self.attributes, self.nodes = self.primitive["attributes"], [{"mesh": 0}]
        self.json |= {"meshes": [{"primitives": [self.primitive]}], "nodes": self.nodes}
        self.json["scenes"] = [{"nodes": [0]}]

    def add_buffer_view(self, data):
        view = {"buffer": 0, "byteOffset": len(self.binary), "byteLength": len(data)}
        self.binary += data + bytes(-len(data) % 4)
        self.json["bufferViews"].append(view)
        return len(self.json["bufferViews"]) - 1

    def add_accessor(self, values, dtype="f4", **overrides):
        values = np.asarray(values).astype(dtype)
        accessor = {
            "bufferView": self.add_buffer_view(values.tobytes()),
            "componentType": COMPONENT_TYPES[dtype],
        }
        accessor |= {"count": len(values), "type": ACCESSOR_TYPES[values.shape[1]]}
        self.json["accessors"].append(accessor | overrides)
        return len(self.json["accessors"]) - 1

    def encode_json(self, **buffer):
        return json.dumps(self.json | {"buffers": [{"byteLength": len(self.binary), **buffer}]})

    def write_and_read(self, directory):
        text = self.encode_json().encode()
        text += b" " * (-len(text) % 4)
        chunks = struct.pack("<I4s", len(text), b"JSON") + text
        chunks += struct.pack("<I4s", len(self.binary), b"BIN") + self.binary
        header = struct.pack("<4sII", b"glTF", 2, 12 + len(chunks))
        return write_and_read(directory, "a.glb", header + chunks)


@pytest.fixture
def glb():
    return GlbBuilder()


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
def test_quantized_interleaved_positions_are_decoded(glb, tmp_path, dtype):
    padded = np.pad(VERTICES * 40, [(0, 0), (0, 1)])
    glb.attributes["POSITION"] = glb.add_accessor(padded, dtype, type="VEC3", normalized=True)
    glb.json["bufferViews"][-1]["byteStride"] = 4 * int(dtype[1])
    glb.nodes[0]["scale"] = [np.iinfo(dtype).max / 40] * 3
    glb.json["extensionsRequired"] = ["KHR_mesh_quantization", "KHR_texture_basisu"]
    assert_same_triangles(glb.write_and_read(tmp_path))


def test_sparse_morph_target_uses_node_weight_over_mesh_weight(glb, tmp_path):
    sparse = {
        "count": 6,
        "indices": {"bufferView": glb.add_buffer_view(bytes(range(6, 12))), "componentType": 5121},
        "values": {"bufferView": glb.add_buffer_view(struct.pack("<3f", 0, 0, 4) * 6)},
    }
    glb.json["accessors"].append(
        {"componentType": 5126, "count": 12, "type": "VEC3", "sparse": sparse}
    )
    glb.primitive["targets"] = [{"POSITION": 2}]
    glb.json["meshes"][0]["weights"] = [0.5]
    assert_same_triangles(
        glb.write_and_read(tmp_path), make_prism_triangles(make_transform(scale=[1, 1, 3]))
    )
    glb.nodes[0]["weights"] = [1]
    assert_same_triangles(
        glb.write_and_read(tmp_path), make_prism_triangles(make_transform(scale=[1, 1, 5]))
    )


def test_gpu_instances_inherit_transforms_and_hidden_nodes_are_omitted(glb, tmp_path):
    translations, scales = [[0, 0, 0], [5, 0, 1]], [[1, 2, 1], [1, 1, 3]]
    instance_attributes = {
        "TRANSLATION": glb.add_accessor(translations),
        "SCALE": glb.add_accessor(scales),
    }
    instance_attributes["ROTATION"] = glb.add_accessor(
        np.multiply([ROTATION, ROTATION], 100), "i1", normalized=True
    )
    glb.nodes[0] |= {"translation": [1, 2, 3], "rotation": ROTATION}
    glb.nodes[0]["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": instance_attributes}}
    parent_transform = make_transform([0, 9, 0], ROTATION, [2, 1, 1])
    glb.nodes.append(
        {"camera": 0, "matrix": parent_transform.T.ravel().tolist(), "children": [0, 2]}
    )
    glb.nodes.append({"mesh": 0, "extensions": {"KHR_node_visibility": {"visible": False}}})
    glb.json |= {"scene": 1, "scenes": [{"nodes": [2]}, {"nodes": [1]}]}
    node = parent_transform @ make_transform([1, 2, 3], ROTATION)
    instances = zip(translations, scales, strict=True)
    expected = make_prism_triangles(
        *(node @ make_transform(translation, ROTATION, scale) for translation, scale in instances)
    )
    assert_same_triangles(glb.write_and_read(tmp_path), expected)
    del glb.json["scenes"], glb.json["scene"]
    assert_same_triangles(glb.write_and_read(tmp_path), expected)


def test_reflected_instance_keeps_outward_normals(glb, tmp_path):
    normals = glb.write_and_read(tmp_path).surface.normals
    glb.nodes[0]["scale"] = [-1, 1, 1]
    np.testing.assert_allclose(glb.write_and_read(tmp_path).surface.normals, normals * [-1, 1, 1])


@pytest.mark.parametrize(
    ("mode", "faces"),
    [(5, [[0, 6, 1], [6, 7, 1], [1, 7, 2]]), (6, [[6, 1, 0], [1, 7, 0], [7, 2, 0]])],
)
def test_strips_and_fans_are_read_without_nodes(glb, tmp_path, mode, faces):
    glb.attributes["POSITION"] = glb.add_accessor(VERTICES[[0, 6, 1, 7, 2]] ** 2 + VERTICES[:5])
    glb.primitive["mode"] = mode
    del glb.primitive["indices"], glb.json["scenes"], glb.json["nodes"]
    vertices = np.zeros((12, 3))
    vertices[[0, 6, 1, 7, 2]] = VERTICES[[0, 6, 1, 7, 2]] ** 2 + VERTICES[:5]
    mesh = glb.write_and_read(tmp_path)
    np.testing.assert_array_equal(mesh.vertices[mesh.faces], vertices[faces])


def test_skinned_mesh_uses_joint_transforms_and_ignores_node_transform(glb, tmp_path):
    glb.attributes["JOINTS_0"] = glb.add_accessor([[1, 0, 0, 0]] * 12, "u1")
    glb.attributes["WEIGHTS_0"] = glb.add_accessor([[51, 204, 0, 0]] * 12, "u1", normalized=True)
    inverse_binds = [make_transform([0, -1, 0]), make_transform([-2, 0, 0])]
    glb.json["skins"] = [
        {
            "joints": [1, 2],
            "inverseBindMatrices": glb.add_accessor([matrix.T.ravel() for matrix in inverse_binds]),
        }
    ]
    glb.nodes[0] |= {"skin": 0, "scale": [100, 1, 1]}
    glb.nodes += [{"rotation": ROTATION, "children": [2]}, {"scale": [1, 3, 1]}]
    root_joint = make_transform(rotation=ROTATION)
    blend = (
        0.8 * root_joint @ inverse_binds[0]
        + 0.2 * root_joint @ make_transform(scale=[1, 3, 1]) @ inverse_binds[1]
    )
    mesh = glb.write_and_read(tmp_path)
    assert_same_triangles(mesh, make_prism_triangles(blend))
    assert (mesh.extras, mesh.up, mesh.up_stated, mesh.unit) == ({ExtraAttribute.RIG}, "y", True, 1)


def test_draco_primitive_is_decoded_and_truncation_is_rejected(glb, tmp_path):
    compressed = DracoPy.encode(VERTICES, np.array(TRIANGLES), quantization_bits=20)
    draco = {"bufferView": glb.add_buffer_view(compressed), "attributes": {"POSITION": 0}}
    glb.primitive["extensions"] = {"KHR_draco_mesh_compression": draco}
    for accessor in glb.json["accessors"]:
        del accessor["bufferView"]
    assert_same_triangles(glb.write_and_read(tmp_path))
    glb.json["bufferViews"][-1]["byteLength"] = 30
    with pytest.raises(BadFileError, match="Draco"):
        glb.write_and_read(tmp_path)


@pytest.mark.parametrize(("prefix", "version"), [("EXT", 0), ("KHR", 1)])
def test_meshopt_buffer_views_are_decoded(glb, tmp_path, prefix, version):
    views = [
        (meshopt.encode_filter_exp(VERTICES, 16), "ATTRIBUTES", "EXPONENTIAL", 12, 12),
        (np.array(TRIANGLES, np.uint16), "TRIANGLES", "NONE", 60, 2),
    ]
    for index, (values, mode, filter_name, count, stride) in enumerate(views):
        compressed = glb.json["bufferViews"][
            glb.add_buffer_view(meshopt.encode_gltf_buffer(values, mode, version))
        ]
        compressed |= {"mode": mode, "filter": filter_name, "count": count, "byteStride": stride}
        extensions = {f"{prefix}_meshopt_compression": compressed}
        glb.json["bufferViews"][index] |= {"buffer": 1, "extensions": extensions}
    assert_same_triangles(glb.write_and_read(tmp_path))


def test_buffer_file_is_an_external_dependency(glb, tmp_path):
    text, buffer = glb.encode_json(uri="pi%C3%A8ce%201.bin"), tmp_path / "pièce 1.bin"
    with pytest.raises(BadFileError, match=r"missing glTF buffer file pièce 1\.bin"):
        write_and_read(tmp_path, "a.gltf", text)
    buffer.write_bytes(glb.binary)
    assert_same_triangles(write_and_read(tmp_path, "a.gltf", text))
    archive = encode_zip({"in/a.gltf": text, f"in/{buffer.name}": glb.binary})
    assert_same_triangles(write_and_read(tmp_path, "a.zip", archive))

    old_keys = (
        file_access.get_stat_signature(tmp_path / "a.gltf"),
        file_access.compute_content_hash(tmp_path / "a.gltf"),
    )
    assert file_access.compute_content_hash(tmp_path / "a.zip/in/a.gltf") == old_keys[1]
    buffer.write_bytes(glb.binary + bytes(4))
    assert file_access.get_stat_signature(tmp_path / "a.gltf") != old_keys[0]
    assert file_access.compute_content_hash(tmp_path / "a.gltf") != old_keys[1]
    for uri in (str(buffer), "../notes.txt", "https://example.invalid/a.bin"):
        with pytest.raises(BadFileError, match="outside the file's directory"):
            write_and_read(tmp_path, "a.gltf", glb.encode_json(uri=uri))


DOUBLING_NODES = [{"children": [i + 1, i + 1]} for i in range(60)]
OVERRIDES_BY_ERROR = {
    "unsupported required glTF extension ACME_surfaces": {"extensionsRequired": ["ACME_surfaces"]},
    "instance count.*exceeds the limit": {"nodes": [*DOUBLING_NODES, {"mesh": 0}]},
    "no points or faces": {"nodes": [*DOUBLING_NODES, {}]},
    "has a cycle": {"nodes": [{"mesh": 0, "children": [0]}]},
    "face count.*exceeds the limit": {"accessors": [{"count": 3}, {"count": 10**9}]},
    r"meshes\[-1\] is out of range": {"nodes": [{"mesh": -1}]},
    "do not fit in the 100 bytes of buffer view 0": {
        "bufferViews": [{"buffer": 0, "byteLength": 100}] * 2
    },
    "glTF version 1": {"meshes": {}},
}


@pytest.mark.parametrize("expected_message", OVERRIDES_BY_ERROR)
def test_invalid_gltf_error_has_cause(glb, tmp_path, expected_message):
    glb.json |= OVERRIDES_BY_ERROR[expected_message]
    with pytest.raises(BadFileError, match=expected_message):
        glb.write_and_read(tmp_path)
