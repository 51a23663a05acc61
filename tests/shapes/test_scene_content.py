"""Scene formats: node filtering, the geometry-only flag, referenced files and colors."""

import base64
import struct

import numpy as np
import pytest

from gluon_car.base.errors import BadFileError
from gluon_car.shapes import file_access, read_colored_shape
from gluon_car.shapes.formats.assimp.node_filter import NodeInfo, find_excluded_meshes
from tests.shapes.test_exchange_formats import (
    TWO_PRISMS,
    assert_upright,
    encode_collada,
    encode_fbx,
    encode_usda,
    format_numbers,
    format_usd_mesh,
)
from tests.shapes.test_gltf import GlbBuilder
from tests.support.prism import POLYGONS, TRIANGLES, VERTICES, write_and_read
from tests.support.textured_gltf import BLUE, RED, write_texture

pytest.importorskip("assimp_py")
pytest.importorskip("pxr")

PRISM = VERTICES[TRIANGLES]
FBX, COLLADA = encode_fbx("y", 0.1), encode_collada("z", 0.001)


def replace_once(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def add_fbx_objects(objects, connections=""):
    text = replace_once(FBX, "Objects: {\n", f"Objects: {{\n{objects}\n")
    return replace_once(text, "Connections: {\n", f"Connections: {{\n{connections}\n")


def encode_binary_fbx(records, offset=27):
    """Encode `records`, each a name, values and child records, for FBX version 7.4."""

    def encode_value(value):
        if isinstance(value, np.ndarray):
            type_code = b"d" if value.dtype == float else b"i"
            return type_code + struct.pack("<3I", value.size, 0, value.nbytes) + value.tobytes()
        if isinstance(value, str):
            return b"S" + struct.pack("<I", len(value)) + value.encode()
        if isinstance(value, np.int32):
            return b"I" + value.tobytes()
        return b"L" + struct.pack("<q", value)

    data = b""
    for name, values, *children in records:
        content = b"".join(map(encode_value, values))
        children_offset = offset + len(data) + 13 + len(name) + len(content)
        nested = encode_binary_fbx(children, children_offset) if children else b""
        header = struct.pack(
            "<3IB", children_offset + len(nested), len(values), len(content), len(name)
        )
        data += header + name.encode() + content + nested
    return data + bytes(13)


@pytest.mark.parametrize(
    ("names", "expected_excluded"),
    [
        (
            "Rock UCX_Rock_00 UBX_Rock ns:UCP_Rock_01 USP_Rock Rock-colonly Rock_Collider",
            slice(1, None),
        ),
        ("Tree_LOD0 Bush_LOD2 Tree_LOD1 Tree_lod2_leaves Bush_LOD3.001", slice(2, None)),
        ("USP_45 USP_slide Melody1 Melody2 LOD3sp collision_sensor", slice(0)),
        ("UCX_Rock_00 UCX_Rock_01", slice(0)),
    ],
)
def test_names_identify_colliders_and_coarse_lods(names, expected_excluded):
    nodes = {name: NodeInfo(name, [], has_mesh=True) for name in names.split()}
    assert find_excluded_meshes(nodes) == set(names.split()[expected_excluded])


def test_hidden_parent_hides_meshes_unless_none_would_remain():
    nodes = {0: NodeInfo("rig", [1], False, is_hidden=True), 1: NodeInfo("body", [], True)}
    nodes[2] = NodeInfo("UCX_body", [], True)
    assert find_excluded_meshes(nodes) == {2}
    assert find_excluded_meshes(nodes | {3: NodeInfo("hat", [], True)}) == {1, 2}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.fbx", replace_once(FBX, "Model::b", "Model::UCX_a_00")),
        (
            "a.fbx",
            replace_once(FBX, 'P: "Lcl T', 'P: "Visibility", "Visibility", "", "A",0\nP: "Lcl T'),
        ),
        (
            "a.fbx",
            add_fbx_objects('Model: 9, "Model::g", "LodGroup" {\nVersion: 232\n}', 'C: "OO",9,0')
            .replace('"OO",2,0', '"OO",2,9')
            .replace('"OO",3,0', '"OO",3,9'),
        ),
        ("a.dae", replace_once(COLLADA, "<node><translate>", '<node name="UBX_a"><translate>')),
        (
            "a.dae",
            replace_once(
                COLLADA,
                "</translate>",
                "</translate><extra><technique><visibility>0</visibility></technique></extra>",
            ),
        ),
    ],
    ids=["fbx collider", "fbx hidden", "fbx lod group", "dae collider", "dae hidden"],
)
def test_auxiliary_mesh_is_not_drawn(tmp_path, name, text):
    shape = write_and_read(tmp_path, name, text)
    assert_upright(shape, PRISM)
    assert not shape.is_geometry_only


def test_collider_in_binary_fbx_is_not_drawn(tmp_path):
    indices = np.int32([[a, b, ~c] for a, b, c in TRIANGLES])
    arrays = ("Vertices", [VERTICES]), ("PolygonVertexIndex", [indices])
    version = ("Version", [np.int32(232)])
    records = [
        ("FBXHeaderExtension", [], ("FBXVersion", [np.int32(7400)])),
        (
            "Objects",
            [],
            ("Geometry", [1, "a\0\1Geometry", "Mesh"], *arrays),
            ("Model", [2, "a\0\1Model", "Mesh"], version),
            ("Model", [3, "UCX_a\0\1Model", "Mesh"], version),
        ),
        ("Connections", [], *[("C", ["OO", *ids]) for ids in [(2, 0), (3, 0), (1, 2), (1, 3)]]),
    ]
    data = b"Kaydara FBX Binary  \0\x1a\0" + struct.pack("<I", 7400) + encode_binary_fbx(records)
    assert len(write_and_read(tmp_path, "a.fbx", data).faces) == len(TRIANGLES)
    with pytest.raises(BadFileError, match="truncated"):
        write_and_read(tmp_path, "a.fbx", data[:300])


def test_skeleton_has_no_mesh_even_after_another_file_failed(tmp_path):
    with pytest.raises(BadFileError, match="obsolete"):
        write_and_read(tmp_path, "a.fbx", replace_once(FBX, "FBXVersion: 7400", "FBXVersion: 6100"))
    skeleton = FBX.replace('C: "OO",1,2\nC: "OO",1,3\n', "").replace('"Mesh"', '"LimbNode"')
    with pytest.raises(BadFileError, match=r"b\.fbx: file has no mesh"):
        write_and_read(tmp_path, "b.fbx", skeleton)


def test_assimp_receives_relative_ascii_path(tmp_path, monkeypatch):
    import assimp_py

    from gluon_car.shapes.formats.assimp import importer

    names, import_file = [], assimp_py.import_file
    monkeypatch.setattr(importer, "run_in_subprocess", lambda function, *args, **_: function(*args))
    monkeypatch.setattr(
        assimp_py, "import_file", lambda name, flags: names.append(name) or import_file(name, flags)
    )
    assert_upright(write_and_read(tmp_path, "pièce.dae", COLLADA), TWO_PRISMS)
    assert names[-1] == "scene.dae"


def test_collada_polygon_with_hole_is_triangulated(tmp_path):
    outline = np.array([[0, 0, 0], [4, 0, 0], [4, 4, 0], [0, 4, 0]])
    vertices = np.concatenate([outline, outline / 4 + [0.5, 1, 0], outline / 4 + [2.5, 1, 0]])
    text = replace_once(COLLADA, format_numbers(VERTICES), format_numbers(vertices))
    rings = "<ph><p>0 9 1 9 2 9 3 9</p><h>4 9 5 9 6 9 7 9</h><h>11 9 10 9 9 9 8 9</h></ph>"
    normal_input = '<input semantic="NORMAL" source="#s" offset="1"/>'
    text = replace_once(text, f"<p>{format_numbers(TRIANGLES)}</p>", normal_input + rings)
    mesh = write_and_read(tmp_path, "a.dae", text.replace("triangles", "polygons"))
    assert mesh.surface.areas.sum() == pytest.approx(2 * 14)
    np.testing.assert_allclose(mesh.surface.normals[:, 1], 1)


@pytest.mark.parametrize(
    ("method", "weight", "scale"),
    [("NORMALIZED", 0, 1), ("NORMALIZED", 0.5, 2), ("RELATIVE", 1, 4)],
)
def test_collada_morph_has_default_weights_applied(tmp_path, method, weight, scale):
    base = COLLADA[COLLADA.index("<geometry") : COLLADA.index("</library_geometries>")]
    target = replace_once(base, format_numbers(VERTICES), format_numbers(3 * VERTICES))
    for identifier in "gsfv":
        target = target.replace(f'{identifier}">', f'{identifier}2">')
        target = target.replace(f'{identifier}" count', f'{identifier}2" count')
    target = target.replace('"#s"', '"#s2"').replace('"#v"', '"#v2"')
    controllers = f"""{target}</library_geometries><library_controllers><controller id="m">
<morph source="#g" method="{method}"><source id="t"><IDREF_array count="1">g2</IDREF_array></source>
<source id="w"><float_array count="1">{weight}</float_array></source><targets>
<input semantic="MORPH_TARGET" source="#t"/><input semantic="MORPH_WEIGHT" source="#w"/></targets>
</morph></controller></library_controllers>"""
    text = replace_once(COLLADA, "</library_geometries>", controllers).replace(
        "5 0 0</tr", "0 0 0</tr"
    )
    text = replace_once(text, 'instance_geometry url="#g"', 'instance_controller url="#m"')
    assert_upright(write_and_read(tmp_path, "a.dae", text), np.concatenate([scale * PRISM] * 2))


@pytest.mark.parametrize("is_instanced", [False, True])
def test_skinned_usd_mesh_is_transformed_by_its_joint(tmp_path, is_instanced):
    matrix = "((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), ({}, 0, 0, 1))"
    binding = """int[] primvars:skel:jointIndices = [0] (interpolation = "constant")
        float[] primvars:skel:jointWeights = [1] (interpolation = "constant")
        rel skel:skeleton = </rig/skeleton>"""
    skinned_mesh = format_usd_mesh("b", extra_attributes=binding)
    body = f"""class SkelRoot "rig" {{
        def Skeleton "skeleton" {{
            uniform token[] joints = ["joint"]
            uniform matrix4d[] bindTransforms = [{matrix.format(1)}]
            uniform matrix4d[] restTransforms = [{matrix.format(6)}]
        }}
        {format_usd_mesh()}{skinned_mesh.replace("{", '(apiSchemas = ["SkelBindingAPI"]) {', 1)}
    }}
    def "root" (references = </rig>; instanceable = {int(is_instanced)}) {{\n}}"""
    assert_upright(write_and_read(tmp_path, "a.usda", encode_usda(body)), TWO_PRISMS)


@pytest.mark.parametrize(
    ("name", "text", "source_unit"),
    [
        ("a.fbx", encode_fbx("y", 2.54), 0.0254),
        ("a.dae", encode_collada("y", 0.01), 0.01),
        ("a.usda", encode_usda(format_usd_mesh(), meters=2), 2),
    ],
    ids=["fbx", "dae", "usd"],
)
def test_plain_file_is_geometry_only_and_keeps_its_unit(tmp_path, name, text, source_unit):
    shape = write_and_read(tmp_path, name, text)
    assert shape.is_geometry_only and shape.source_unit == pytest.approx(source_unit)
    assert np.ptp(shape.vertices[:, 2]) * shape.unit / shape.source_unit == pytest.approx(
        1 if name == "a.usda" else 3
    )


def test_other_content_is_not_geometry_only(tmp_path):
    user_property = 'P: "Part", "KString", "", "U", "A-7"\nP: "Lcl T'
    variants = 'variantSet "size" = {\n"large" {\n}\n}'
    files = [
        ("fbx", add_fbx_objects('Geometry: 7, "Geometry::unused", "Mesh" {\n}')),
        (
            "fbx",
            add_fbx_objects('NodeAttribute: 7, "NodeAttribute::c", "Light" {\n}', 'C: "OO",7,2'),
        ),
        ("fbx", replace_once(FBX, 'P: "Lcl T', user_property)),
        (
            "dae",
            replace_once(
                COLLADA, "</library_geometries>", '<geometry id="u"/></library_geometries>'
            ),
        ),
        ("dae", replace_once(COLLADA, "</visual_scene>", '</visual_scene><visual_scene id="b"/>')),
        ("dae", replace_once(COLLADA, "</COLLADA>", "<extra/></COLLADA>")),
        ("usda", encode_usda(format_usd_mesh() + 'def Camera "c" {\n}')),
        ("usda", encode_usda(format_usd_mesh() + format_usd_mesh("b").replace("def", "class"))),
        ("usda", encode_usda(format_usd_mesh(extra_attributes=variants))),
        ("usda", encode_usda(format_usd_mesh(extra_attributes="custom int part = 7"))),
        (
            "usda",
            encode_usda(
                format_usd_mesh(extra_attributes="point3f[] normals.timeSamples = {1: []}")
            ),
        ),
    ]
    for index, (suffix, text) in enumerate(files):
        assert not write_and_read(tmp_path, f"{index}.{suffix}", text).is_geometry_only, index


@pytest.mark.parametrize(
    "add_content",
    [
        lambda builder: builder.json["scenes"].append({"nodes": [0]}),
        lambda builder: builder.json["meshes"].append(builder.json["meshes"][0]),
        lambda builder: builder.nodes.append({"mesh": 0}),
        lambda builder: builder.nodes[0].update(extensions={"VENDOR_physics": {"mass": 1}}),
        lambda builder: builder.nodes[0].update(extras={"part": 7}),
        lambda builder: builder.attributes.update(_TEMPERATURE=0),
        lambda builder: builder.json["meshes"][0]["primitives"].append(
            builder.primitive | {"mode": 1}
        ),
        lambda builder: builder.json.update(materials=[{}]),
        lambda builder: builder.add_accessor(VERTICES),
        lambda builder: setattr(builder, "binary", builder.binary + bytes(400)),
    ],
)
def test_other_gltf_content_is_not_geometry_only(tmp_path, add_content):
    builder = GlbBuilder()
    assert builder.write_and_read(tmp_path).is_geometry_only
    add_content(builder)
    assert not builder.write_and_read(tmp_path).is_geometry_only


def test_glb_hash_includes_external_buffer(tmp_path):
    builder = GlbBuilder()
    text = builder.encode_json(uri="a.bin").encode()
    header = struct.pack("<4s3I4s", b"glTF", 2, 20 + len(text), len(text), b"JSON")
    (tmp_path / "a.glb").write_bytes(header + text)
    hashes = set()
    for data in (builder.binary, builder.binary[::-1]):
        (tmp_path / "a.bin").write_bytes(data)
        hashes.add(file_access.compute_content_hash(tmp_path / "a.glb"))
    assert len(hashes) == 2


def test_3ds_with_latin_1_names_has_material_color_and_references(tmp_path):
    def encode_chunk(chunk_id, *parts):
        return struct.pack("<HI", chunk_id, 6 + sum(map(len, parts))) + b"".join(parts)

    def write_3ds(face_chunks, *materials):
        points = encode_chunk(0x4110, struct.pack("<H36f", 12, *VERTICES.ravel()))
        indices = struct.pack("<H80H", 20, *np.pad(TRIANGLES, [(0, 0), (0, 1)]).ravel())
        mesh = encode_chunk(0x4100, points, encode_chunk(0x4120, indices, face_chunks))
        editor = encode_chunk(0x3D3D, *materials, encode_chunk(0x4000, b"W\xfcrfel\0", mesh))
        (tmp_path / "a.3ds").write_bytes(encode_chunk(0x4D4D, editor))
        return read_colored_shape(tmp_path / "a.3ds")

    shape = write_3ds(b"")
    assert shape.is_geometry_only and shape.appearance is None
    material = encode_chunk(
        0xAFFF,
        encode_chunk(0xA000, b"gr\xfcn\0"),
        encode_chunk(0xA020, encode_chunk(0x0011, bytes([0, 200, 0]))),
        encode_chunk(0xA230, encode_chunk(0xA300, b"h\xf6he.png\0")),
    )
    shape = write_3ds(
        encode_chunk(0x4130, b"gr\xfcn\0", struct.pack("<21H", 20, *range(20))), material
    )
    assert not shape.is_geometry_only and (shape.appearance.colors == [0, 200, 0]).all()
    texture_path = write_texture(tmp_path / "höhe.png", [[RED]])
    assert file_access.list_referenced_files(tmp_path / "a.3ds") == [texture_path]


@pytest.mark.parametrize("is_embedded", [False, True])
def test_fbx_texture_is_external_or_embedded(tmp_path, is_embedded):
    texture_path = write_texture(tmp_path / "t.png", [[BLUE]])
    content = f'Content: ,\n"{base64.b64encode(texture_path.read_bytes()).decode()}"'
    if is_embedded:
        texture_path.unlink()
    names = 'FileName: "C:\\art\\t.png"\nRelativeFilename: "..\\art\\t.png"'
    text = add_fbx_objects(
        f'Material: 5, "Material::m", "" {{\nShadingModel: "phong"\n}}\n'
        f'Texture: 6, "Texture::t", "" {{\n{names}\n}}\n'
        f'Video: 7, "Video::t", "Clip" {{\n{names}\n{content if is_embedded else ""}\n}}',
        'C: "OO",5,2\nC: "OP",6,5,"DiffuseColor"\nC: "OO",7,6',
    )
    layers = f"""LayerElementUV: 0 {{\nMappingInformationType: "ByVertice"
ReferenceInformationType: "Direct"\nUV: *24 {{\na: {format_numbers(VERTICES[:, :2], ",")}\n}}\n}}
LayerElementMaterial: 0 {{\nMappingInformationType: "AllSame"
ReferenceInformationType: "IndexToDirect"\nMaterials: *1 {{\na: 0\n}}\n}}\nLayer: 0 {{"""
    for layer_type in ("UV", "Material"):
        layers += f'\nLayerElement: {{\nType: "LayerElement{layer_type}"\nTypedIndex: 0\n}}'
    path = tmp_path / "a.fbx"
    path.write_text(replace_once(text, "PolygonVertexIndex:", f"{layers}\n}}\nPolygonVertexIndex:"))
    np.testing.assert_array_equal(read_colored_shape(path).appearance.textures, [[[BLUE]]])
    assert file_access.list_referenced_files(path) == ([] if is_embedded else [texture_path])


def test_collada_has_diffuse_color_and_references(tmp_path):
    libraries = """<library_images><image id="i"><init_from>a%20b.png</init_from></image>
</library_images><library_effects><effect id="e"><profile_COMMON><technique sid="t"><lambert>
<diffuse><color>1 0 0 1</color></diffuse></lambert></technique></profile_COMMON></effect>
</library_effects><library_materials><material id="m"><instance_effect url="#e"/></material>
</library_materials><library_geometries>"""
    binding = """url="#g"><bind_material><technique_common>
<instance_material symbol="m" target="#m"/>
</technique_common></bind_material></instance_geometry>"""
    text = replace_once(COLLADA, "<library_geometries>", libraries).replace('url="#g"/>', binding)
    (tmp_path / "a.dae").write_text(text.replace("<triangles", '<triangles material="m"'))
    assert (read_colored_shape(tmp_path / "a.dae").appearance.colors == RED).all()
    texture_path = write_texture(tmp_path / "a b.png", [[RED]])
    assert file_access.list_referenced_files(tmp_path / "a.dae") == [texture_path]


def test_usd_has_display_color_subset_texture_and_references(tmp_path):
    from pxr import Sdf, UsdUtils

    uv = [tuple(VERTICES[index, :2].tolist()) for polygon in POLYGONS for index in polygon]
    attributes = f"""color3f[] primvars:displayColor = [(1, 0, 0)]
        texCoord2f[] primvars:st = {uv} (interpolation = "faceVarying")
        int[] holeIndices = [0]
        def GeomSubset "top" (apiSchemas = ["MaterialBindingAPI"]) {{
            uniform token familyName = "materialBind"
            int[] indices = [1]
            rel material:binding = </m>
        }}"""
    material = """def Material "m" {
        token outputs:surface.connect = </m/s.outputs:surface>
        def Shader "s" {
            color3f inputs:diffuseColor.connect = </m/t.outputs:rgb>
            token outputs:surface
        }
        def Shader "t" {
            asset inputs:file = @./images/t.png@
            float3 outputs:rgb
        }
    }"""
    texture_path = write_texture(tmp_path / "parts/images/t.png", [[BLUE]])
    mesh = format_usd_mesh(polygons=POLYGONS, extra_attributes=attributes)
    layer = Sdf.Layer.CreateAnonymous()
    layer.ImportFromString(encode_usda(mesh + material))
    layer.Export(str(tmp_path / "parts/b.usdc"))
    (tmp_path / "a.usda").write_text("#usda 1.0\n(subLayers = [@./parts/b.usdc@])")
    UsdUtils.CreateNewUsdzPackage(str(tmp_path / "a.usda"), str(tmp_path / "a.usdz"))
    for name in ("a.usda", "a.usdz"):
        shape = read_colored_shape(tmp_path / name)
        appearance, triangles = shape.appearance, shape.vertices[shape.faces]
        is_top = (triangles[..., 2] == 1).all(axis=1)
        np.testing.assert_array_equal(appearance.texture_indices == 0, is_top)
        np.testing.assert_array_equal(appearance.uv[is_top], triangles[is_top, :, :2])
        np.testing.assert_array_equal(appearance.textures, [[[BLUE]]])
        assert (appearance.colors[~is_top] == RED).all()
    expected_paths = [tmp_path / "parts/b.usdc", texture_path]
    assert file_access.list_referenced_files(tmp_path / "a.usda") == expected_paths


def test_usd_references_include_unselected_variants_and_materialx(tmp_path):
    variants = 'variantSet "size" = {\n"large" (payload = @large.usda@) {\n}\n}'
    body = format_usd_mesh(extra_attributes=variants) + 'def "m" (references = @m.mtlx@</m>) {\n}'
    (tmp_path / "large.usda").write_text(encode_usda(""))
    (tmp_path / "m.mtlx").write_text('<input name="file" type="filename" value="t.<UDIM>.png"/>')
    write_texture(tmp_path / "t.1002.png", [[RED]])
    assert_upright(write_and_read(tmp_path, "a.usda", encode_usda(body)), PRISM)
    names = [path.name for path in file_access.list_referenced_files(tmp_path / "a.usda")]
    assert names == ["large.usda", "m.mtlx", "t.1002.png"]
