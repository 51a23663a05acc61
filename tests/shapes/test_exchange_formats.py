"""FBX, COLLADA, 3DS and USD reading: each format gives the same upright prism in millimeters."""

import struct

import numpy as np
import pytest

from gluon_car import read_shape
from gluon_car.base.errors import BadFileError, FormatError
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from gluon_car.shapes import file_access
from gluon_car.shapes.formats.registry import import_optional_module
from gluon_car.shapes.structures import replace_vertices
from tests.support.prism import (
    POLYGONS,
    TRIANGLES,
    VERTICES,
    assert_same_triangles,
    make_prism_triangles,
    make_transform,
    write_and_read,
)
from tests.support.writers import encode_zip

TWO_PRISMS = make_prism_triangles(np.eye(4), make_transform([5, 0, 0]))


@pytest.fixture
def assimp():
    pytest.importorskip("assimp_py")


@pytest.fixture
def pxr():
    return pytest.importorskip("pxr")


def assert_upright(shape, expected, unit=0.001):
    assert (shape.up_stated, shape.unit) == (True, unit)
    upright = replace_vertices(shape, shape.vertices @ ROTATIONS_TO_Z_UP[shape.up].T)
    assert_same_triangles(upright, expected, 1e-5 * np.abs(expected).max())


def format_numbers(values, delimiter=" "):
    return delimiter.join(map(str, np.ravel(values)))


def encode_fbx(up, centimeters):
    axes = (
        {"UpAxis": 1, "FrontAxis": 2}
        if up == "y"
        else {"UpAxis": 2, "FrontAxis": 1, "FrontAxisSign": -1}
    )
    settings = "".join(
        f'P: "{name}", "int", "Integer", "",{value}\n' for name, value in axes.items()
    )
    polygon_indices = [[a, b, ~c] for a, b, c in TRIANGLES]
    return f"""; FBX 7.4.0 project file
FBXHeaderExtension: {{
FBXHeaderVersion: 1003
FBXVersion: 7400
}}
GlobalSettings: {{
Properties70: {{
{settings}P: "UnitScaleFactor", "double", "Number", "",{centimeters}
}}
}}
Objects: {{
Geometry: 1, "Geometry::a", "Mesh" {{
Vertices: *36 {{
a: {format_numbers(VERTICES @ ROTATIONS_TO_Z_UP[up], ",")}
}}
PolygonVertexIndex: *60 {{
a: {format_numbers(polygon_indices, ",")}
}}
}}
Model: 2, "Model::a", "Mesh" {{
Version: 232
}}
Model: 3, "Model::b", "Mesh" {{
Version: 232
Properties70: {{
P: "Lcl Translation", "Lcl Translation", "", "A",5,0,0
}}
}}
}}
Connections: {{
C: "OO",2,0
C: "OO",3,0
C: "OO",1,2
C: "OO",1,3
}}
"""


@pytest.mark.parametrize(("up", "centimeters"), [("y", 1), ("z", 2.54), ("y", 100)])
def test_fbx_applies_axes_unit_and_instances(assimp, tmp_path, up, centimeters):
    assert_upright(
        write_and_read(tmp_path, "a.fbx", encode_fbx(up, centimeters)),
        TWO_PRISMS * 10 * centimeters,
    )


def test_fbx_with_repeated_axis_is_rejected(assimp, tmp_path):
    lines = [line for line in encode_fbx("z", 0.1).splitlines() if "FrontAxis" not in line]
    with pytest.raises(BadFileError, match="axes must be distinct"):
        write_and_read(tmp_path, "a.fbx", "\n".join(lines))


def encode_collada(up="z", meters=1, part='<node id="n0"><instance_geometry url="#g"/></node>'):
    axes = "".join(f'<param name="{axis}" type="float"/>' for axis in "XYZ")
    return f"""<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><unit meter="{meters}"/><up_axis>{up.upper()}_UP</up_axis></asset>
<library_geometries><geometry id="g"><mesh><source id="s">
<float_array id="f" count="36">{format_numbers(VERTICES @ ROTATIONS_TO_Z_UP[up])}</float_array>
<technique_common><accessor source="#f" count="12" stride="3">{axes}</accessor></technique_common>
</source><vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
<triangles count="20"><input semantic="VERTEX" source="#v" offset="0"/>
<p>{format_numbers(TRIANGLES)}</p>
</triangles></mesh></geometry></library_geometries><library_nodes>{part}</library_nodes>
<library_visual_scenes><visual_scene id="all"><node><instance_node url="#n0"/></node>
<node><translate>5 0 0</translate><instance_node url="#n0"/></node></visual_scene>
</library_visual_scenes><scene><instance_visual_scene url="#all"/></scene></COLLADA>"""


@pytest.mark.parametrize(("up", "meters"), [("y", 0.01), ("z", 0.0254)])
def test_collada_applies_up_axis_unit_and_instances(assimp, tmp_path, up, meters):
    assert_upright(
        write_and_read(tmp_path, "a.dae", encode_collada(up, meters)), TWO_PRISMS * 1000 * meters
    )


def test_collada_accepts_malformed_xml_and_rejects_truncation(assimp, tmp_path):
    text = encode_collada().replace("<asset>", "<!-- <node> --><asset><title>nuts & bolts</title>")
    assert_upright(
        write_and_read(tmp_path, "a.dae", f'\n<?xml version="1.0"?>{text}'), TWO_PRISMS * 1000
    )
    with pytest.raises(BadFileError, match="truncated"):
        write_and_read(tmp_path, "a.dae", text[:-200])


def test_oversized_or_empty_collada_scene_is_rejected(tmp_path):
    doubling_nodes = "".join(
        f'<node id="n{i}">{f'<instance_node url="#n{i + 1}"/>' * 2}</node>' for i in range(40)
    )
    with pytest.raises(BadFileError, match="exceeds the limit"):
        leaf_node = '<node id="n40"><instance_geometry url="#g"/></node>'
        write_and_read(tmp_path, "a.dae", encode_collada(part=doubling_nodes + leaf_node))
    with pytest.raises(BadFileError, match="has no mesh"):
        write_and_read(tmp_path, "a.dae", encode_collada(part='<node id="n0"/>'))


@pytest.mark.parametrize(("inches", "unit", "scale"), [(1, None, 1), (10 / 25.4, 0.001, 10)])
def test_3ds_applies_master_scale(assimp, tmp_path, inches, unit, scale):
    def encode_chunk(chunk_id, *parts):
        return struct.pack("<HI", chunk_id, 6 + sum(map(len, parts))) + b"".join(parts)

    points = encode_chunk(0x4110, struct.pack("<H36f", 12, *VERTICES.ravel()))
    faces = encode_chunk(
        0x4120, struct.pack("<H80H", 20, *np.pad(TRIANGLES, [(0, 0), (0, 1)]).ravel())
    )
    part = encode_chunk(0x4000, b"a\0", encode_chunk(0x4100, points, faces))
    data = encode_chunk(
        0x4D4D, encode_chunk(0x3D3D, encode_chunk(0x0100, struct.pack("<f", inches)), part)
    )
    assert_upright(write_and_read(tmp_path, "a.3ds", data), scale * VERTICES[TRIANGLES], unit)


def format_usd_mesh(name="a", up="z", extra_attributes="", polygons=TRIANGLES):
    return f"""def Mesh "{name}" {{
        point3f[] points = {list(map(tuple, (VERTICES @ ROTATIONS_TO_Z_UP[up]).tolist()))}
        int[] faceVertexCounts = {list(map(len, polygons))}
        int[] faceVertexIndices = {[i for polygon in polygons for i in polygon]}
        {extra_attributes}
    }}
    """


def encode_usda(body, up="z", meters=0.001):
    return f'#usda 1.0\n(\nupAxis = "{up.upper()}"\nmetersPerUnit = {meters}\n)\n{body}'


ANIMATED_TRANSLATION = """double3 xformOp:translate.timeSamples = {1: (5, 0, 0), 9: (50, 0, 0)}
uniform token[] xformOpOrder = ["xformOp:translate"]"""


@pytest.mark.parametrize(("up", "meters"), [("y", 0.01), ("z", 1)])
def test_usd_applies_instances_in_each_encoding(pxr, tmp_path, up, meters):
    from pxr import Sdf

    hidden_meshes = format_usd_mesh("b", up, 'token visibility = "invisible"')
    hidden_meshes += format_usd_mesh("c", up, 'uniform token purpose = "proxy"')
    body = f'class Xform "part" {{\n{format_usd_mesh("a", up)}{hidden_meshes}}}\n'
    for name, extra_attributes in (("one", ""), ("two", ANIMATED_TRANSLATION)):
        body += f'def Xform "{name}" (\ninstanceable = true\nreferences = </part>\n) '
        body += f"{{\n{extra_attributes}\n}}\n"
    expected = TWO_PRISMS * 1000 * meters
    assert_upright(write_and_read(tmp_path, "a.usda", encode_usda(body, up, meters)), expected)
    Sdf.Layer.FindOrOpen(str(tmp_path / "a.usda")).Export(str(tmp_path / "a.usdc"))
    with Sdf.ZipFileWriter.CreateNew(str(tmp_path / "a.usdz")) as package:
        package.AddFile(str(tmp_path / "a.usdc"), "a.usdc")
    for name in ("a.usdc", "a.usdz"):
        assert_upright(read_shape(tmp_path / name), expected)


def test_usd_point_instancer_omits_invisible_ids(pxr, tmp_path):
    body = f"""def PointInstancer "all" {{
        {ANIMATED_TRANSLATION}
        rel prototypes = [</all/kept/a>]
        int[] protoIndices = [0, 0, 0]
        int64[] invisibleIds = [2]
        point3f[] positions = [(-10, 0, 0), (-5, 0, 0), (0, 9, 0)]
        over "kept" {{\n{format_usd_mesh(extra_attributes=ANIMATED_TRANSLATION)}}}
    }}"""
    assert_upright(write_and_read(tmp_path, "a.usda", encode_usda(body)), TWO_PRISMS)


@pytest.mark.parametrize("arc", ["references", "inherits"])
def test_exponential_usd_references_are_rejected(pxr, tmp_path, arc):
    body = 'def "top" (references = </n0>) {\n}\nclass "n40" {\n}\n'
    for i in range(40):
        arc_declaration = f"({arc} = </n{i + 1}>) {{\n}}\n"
        body += f'class "n{i}" {{\ndef "a" {arc_declaration}def "b" {arc_declaration}}}\n'
    for name, text in (
        ("a.usda", encode_usda(body)),
        ("b.usda", "#usda 1.0\n(subLayers = [@a.usda@])"),
    ):
        with pytest.raises(BadFileError, match=r"instance count.*exceeds the limit"):
            write_and_read(tmp_path, name, text)


def test_usd_referenced_layers_are_external_dependencies(pxr, tmp_path):
    root = encode_usda('def "a" (references = @./parts/b.usda@</a>) {\n}')
    with pytest.raises(BadFileError, match=r"missing.*b\.usda"):
        write_and_read(tmp_path, "a.usda", root)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/b.usda").write_text(encode_usda(format_usd_mesh()))
    assert file_access.get_external_dependencies(tmp_path / "a.usda") == [tmp_path / "parts/b.usda"]
    (tmp_path / "kit.zip").write_bytes(
        encode_zip({"a.usda": root, "parts/b.usda": encode_usda(format_usd_mesh())})
    )
    for name in ("a.usda", "kit.zip/a.usda"):
        assert_upright(read_shape(tmp_path / name), VERTICES[TRIANGLES])


@pytest.mark.parametrize(
    ("body", "size", "area"),
    [
        (
            format_usd_mesh(polygons=POLYGONS, extra_attributes="int[] holeIndices = [0]"),
            [2, 3, 1],
            14,
        ),
        ('def Cube "a" {\ndouble size = 3\n}', [3, 3, 3], 54),
        ('def Sphere "a" {\n}', [2, 2, 2], 4 * np.pi),
        (
            'def Cylinder "a" {\ndouble height = 5\nuniform token axis = "X"\n}',
            [5, 2, 2],
            12 * np.pi,
        ),
        ('def Cone "a" {\n}', [2, 2, 2], np.pi * (1 + 5**0.5)),
        ('def Capsule "a" {\nuniform token axis = "Y"\n}', [1, 2, 1], 2 * np.pi),
        ('def Plane "a" {\ndouble width = 3\nuniform token axis = "X"\n}', [0, 2, 3], 6),
    ],
    ids=range(7),
)
def test_usd_solids_have_expected_extent_and_area(pxr, tmp_path, body, size, area):
    mesh = write_and_read(tmp_path, "a.usda", encode_usda(body))
    np.testing.assert_allclose(np.ptp(mesh.vertices, axis=0), size, rtol=0.01)
    assert mesh.surface.areas.sum() == pytest.approx(area, 0.01)


def test_missing_optional_package_error_has_package_name():
    with pytest.raises(FormatError, match=r"USD requires the package no_such.*Python 3\.14"):
        import_optional_module("no_such", "USD")
