"""3MF projects: negative volumes, PrusaSlicer 3, parts, colors, other content and sliced files."""

import json

import numpy as np
import pytest
import trimesh

from gluon_car.base.errors import BadFileError
from gluon_car.shapes import ExtraAttribute, list_shapes, read_colored_shape
from gluon_car.shapes.formats import scene_parts
from tests.shapes.test_file_colors import BLUE, GREEN, RED, WHITE, encode_png
from tests.shapes.test_threemf import (
    BUILD_ITEM,
    TRANSFORM,
    format_assembly,
    format_mesh,
    format_model,
    format_reference,
)
from tests.support.prism import VERTICES, assert_same_triangles, make_transform, write_and_read
from tests.support.writers import encode_zip

BOX = trimesh.creation.box([10, 10, 10])
DRILL = make_transform(scale=[0.2, 0.3, 2])  # removes a volume of 2 * 3 * 10 from BOX
PLAIN_MODEL = format_model(format_mesh())
BAMBU_SETTINGS = "Metadata/model_settings.config"


def encode_package(model, other_parts=()):
    return encode_zip({"3D/3dmodel.model": model} | dict(other_parts))


def read_project(directory, model, other_parts=()):
    (directory / "a.3mf").write_bytes(encode_package(model, other_parts))
    return read_colored_shape(directory / "a.3mf")


def compute_volume(mesh):
    return np.linalg.det(mesh.vertices[mesh.faces]).sum() / 6


def format_box(object_id, vertices=BOX.vertices, faces=BOX.faces, attributes=""):
    return format_mesh(object_id, attributes, vertices, faces)


def make_bambu_project(solid, transform=DRILL):
    components = (
        format_reference("component", 2, np.eye(4)),
        format_reference("component", 3, transform),
    )
    model = format_model(solid + format_box(3) + format_assembly(1, *components))
    parts = '<part id="2" subtype="normal_part"/><part id="3" subtype="negative_part"/>'
    return model, {BAMBU_SETTINGS: f'<config><object id="1">{parts}</object></config>'}


@pytest.mark.parametrize(
    "solid",
    [
        format_box(2),
        format_box(2, faces=BOX.faces[:, ::-1]),
        format_box(2, faces=BOX.faces[1:]),
        format_box(2, faces=[BOX.faces[0, ::-1], *BOX.faces[1:]]),
        format_box(2, BOX.triangles.reshape(-1, 3), np.arange(36).reshape(-1, 3)),
    ],
    ids=["closed", "inside out", "open", "flipped face", "unwelded"],
)
def test_bambu_negative_volume_is_subtracted(tmp_path, solid):
    assert compute_volume(read_project(tmp_path, *make_bambu_project(solid))) == pytest.approx(940)


def test_disjoint_negative_volume_is_ignored_and_enclosing_one_is_rejected(tmp_path):
    distant, enclosing = make_transform([20, 0, 0]), make_transform(scale=[2] * 3)
    mesh = read_project(tmp_path, *make_bambu_project(format_box(2), distant))
    assert_same_triangles(mesh, BOX.triangles)
    with pytest.raises(BadFileError, match="negative volumes remove all"):
        read_project(tmp_path, *make_bambu_project(format_box(2), enclosing))


def test_prusa_negative_face_range_cuts_only_its_own_object(tmp_path):
    vertices = np.vstack([BOX.vertices, BOX.vertices @ DRILL[:3, :3]])
    objects = format_box(1, vertices, np.vstack([BOX.faces, BOX.faces + 8])) + format_box(2)
    model = format_model(objects, BUILD_ITEM + '<item objectid="2"/>')
    negative = '<metadata key="volume_type" value="NegativeVolume"/>'
    volumes = (
        f'<volume firstid="0" lastid="11"/><volume firstid="12" lastid="23">{negative}</volume>'
    )
    settings = f'<config><object id="1">{volumes}</object></config>'
    mesh = read_project(tmp_path, model, {"Metadata/Slic3r_PE_model.config": settings})
    assert [compute_volume(part.mesh) for part in mesh.parts] == pytest.approx([940, 1000])


@pytest.mark.parametrize(
    ("volume_type", "expected_volume"),
    [
        ("ModelPart", 1120),
        ("NegativeVolume", 940),
        *((name, 1000) for name in ("ParameterModifier", "SupportBlocker", "SupportEnforcer")),
    ],
)
def test_prusa_3_volume_type_determines_role(tmp_path, volume_type, expected_volume):
    mesh_reference = format_reference("component", 2, np.eye(4))
    objects = (
        format_box(2) + format_assembly(3, mesh_reference) + format_assembly(4, mesh_reference)
    )
    objects += format_assembly(
        1, format_reference("component", 3, np.eye(4)), format_reference("component", 4, DRILL)
    )
    project = {"objects": [{"id": 1, "volumes": [{"id": 3}, {"id": 4, "type": volume_type}]}]}
    settings = {"Metadata/PrusaSlicer3_project.json": json.dumps(project)}
    mesh = read_project(tmp_path, format_model(objects), settings)
    assert compute_volume(mesh) == pytest.approx(expected_volume)
    assert mesh.extras == {ExtraAttribute.SLICER_SETTINGS}


def test_parts_are_distinct_up_to_rigid_motion(tmp_path, monkeypatch):
    objects = format_mesh(1, 'name="bracket"') + format_mesh(2, vertices=VERTICES + 9)
    objects += format_box(3) + format_assembly(4, format_reference("component", 3))
    mirror = make_transform(scale=[-1, 1, 1])
    items = [(1, np.eye(4)), (1, TRANSFORM), (1, mirror), (2, np.eye(4)), (4, np.eye(4))]
    model = format_model(
        objects, "".join(format_reference("item", *item) for item in items), "inch"
    )
    name = '<metadata key="name" value="lid"/>'
    settings = {BAMBU_SETTINGS: f'<config><object id="4">{name}</object></config>'}
    mesh = read_project(tmp_path, model, settings)
    assert [part.name for part in mesh.parts] == ["bracket", "bracket", "lid"]
    assert compute_volume(mesh.parts[2].mesh) == pytest.approx(254**3)
    assert (mesh.parts[0].mesh.unit, mesh.source_unit) == (0.001, pytest.approx(0.0254))
    assert not read_project(tmp_path, PLAIN_MODEL).parts
    monkeypatch.setattr(scene_parts, "MAX_PART_COUNT", 2)
    assert len(read_project(tmp_path, model).parts) == 2


def test_materials_extension_colors_and_textures_are_read(tmp_path):
    resources = (
        '<basematerials id="5"><base/><base displaycolor="#FF0000"/></basematerials>'
        '<colorgroup id="6"><color color="#00ff00FF"/><color color="#0000FF"/></colorgroup>'
        '<texture2d id="7" path="/3D/Skin.png"/><texture2dgroup id="8" texid="7">'
        '<tex2coord u="0" v="1"/><tex2coord u=".5" v=".25"/></texture2dgroup>'
        '<multiproperties id="9" pids="5 6"><multi pindices="0 1"/></multiproperties>'
    )
    mesh_xml = format_box(1, attributes='pid="5" pindex="1"')
    properties = ['pid="6" p1="0" p2="1" p3="0"', 'pid="8" p1="0" p2="1" p3="1"', 'pid="9" p1="0"']
    for attributes in [*properties, 'pid="6" p1="7"']:
        mesh_xml = mesh_xml.replace("<triangle v1", f"<triangle {attributes} v1", 1)
    model = format_model(resources + mesh_xml)
    appearance = read_project(tmp_path, model, {"3D/skin.png": encode_png(GREEN)}).appearance
    expected = [[GREEN, BLUE, GREEN], [WHITE] * 3, [BLUE] * 3, [WHITE] * 3, [RED] * 3]
    assert appearance.colors[:5].tolist() == expected
    assert appearance.texture_indices[:3].tolist() == [-1, 0, -1]
    assert appearance.uv[1].tolist() == [[0, 1], [0.5, 0.25], [0.5, 0.25]]


@pytest.mark.parametrize(
    ("attribute", "settings"),
    [
        (
            "paint_color",
            {
                "Metadata/project_settings.config": json.dumps(
                    {"filament_colour": ["#FF0000", "#00FF00", "#0000FF"]}
                )
            },
        ),
        (
            'xmlns:s="a" s:mmu_segmentation',
            {
                "Metadata/Slic3r_PE.config": '; extruder_colour = "";#00FF00\n'
                "; filament_colour = #FF0000;#FF0000;#0000FF"
            },
        ),
    ],
)
def test_painted_triangles_take_their_filament_color(tmp_path, attribute, settings):
    model = PLAIN_MODEL
    assert read_project(tmp_path, model, settings).appearance is None  # only one filament is used
    for code in ("8", "0C", "0C0C80C3"):  # the last is split in four
        model = model.replace("<triangle v1", f'<triangle {attribute}="{code}" v1', 1)
    mesh = read_project(tmp_path, model, settings)
    assert mesh.appearance.colors[:4, 0].tolist() == [GREEN, BLUE, BLUE, RED]
    assert ExtraAttribute.COLORS in mesh.extras


def test_cut_solid_keeps_its_color(tmp_path):
    material = '<colorgroup id="9"><color color="#FF0000"/></colorgroup>'
    solid = material + format_box(2, attributes='pid="9" pindex="0"')
    assert (read_project(tmp_path, *make_bambu_project(solid)).appearance.colors == RED).all()


def add_to_model(old, new):
    assert old in PLAIN_MODEL
    return encode_package(PLAIN_MODEL.replace(old, new + old, 1))


PACKAGES_WITH_OTHER_CONTENT = {
    "unbuilt object": add_to_model("</resources>", format_box(2)),
    "unbuilt assembly": add_to_model(
        "</resources>", format_assembly(2, '<component objectid="1"/>')
    ),
    "support": encode_package(format_model(format_mesh(1, 'type="support"'))),
    "triangle attribute": add_to_model("v1=", 'future="1" '),
    "vertex attribute": add_to_model('x="2.0"', 'weight="1" '),
    "unused vertex": add_to_model("</vertices>", '<vertex x="1" y="2" z="3"/>'),
    "unknown element": add_to_model("</mesh>", "<future/>"),
    "unknown attribute": add_to_model('objectid="1"', 'future="1" '),
    "not printable": add_to_model('objectid="1"', 'printable="0" '),
    "license": add_to_model("<resources>", '<metadata name="LicenseTerms">CC0</metadata>'),
    "long comment": add_to_model("<resources>", f"<!--{'a' * 5000}-->"),
    "unknown part": encode_package(PLAIN_MODEL, {"Auxiliaries/manual.pdf": "a"}),
    "unused model part": encode_package(PLAIN_MODEL, {"3D/b.model": PLAIN_MODEL}),
    "trailing bytes": encode_package(PLAIN_MODEL) + b"notes",
    "leading bytes": b"notes" + encode_package(PLAIN_MODEL),
}


@pytest.mark.parametrize("name", PACKAGES_WITH_OTHER_CONTENT)
def test_package_with_other_content_is_not_geometry_only(tmp_path, name):
    mesh = write_and_read(tmp_path, "a.3mf", PACKAGES_WITH_OTHER_CONTENT[name])
    assert_same_triangles(mesh)
    assert not mesh.is_geometry_only


def test_generated_metadata_and_thumbnail_are_geometry_only(tmp_path):
    metadata = '<metadata name="Application">CAD</metadata><metadata name="Designer"/>'
    relationships = '<r><r Target="/Metadata/t.png" Type="http://a/metadata/thumbnail"/></r>'
    parts = {"_rels/.rels": relationships, "Metadata/t.png": "a", "[Content_Types].xml": "<a/>"}
    model = PLAIN_MODEL.replace("<resources>", f"{metadata}<resources>")
    assert read_project(tmp_path, model, parts).is_geometry_only


def test_sliced_file_is_unsupported_regardless_of_name(tmp_path):
    gcode = {"Metadata/plate_1.gcode": "G28"}
    sliced = encode_package(format_model("", ""), gcode)
    (tmp_path / "kit.zip").write_bytes(encode_zip({"a.gcode.3mf": sliced}))
    (tmp_path / "with_mesh.gcode.3mf").write_bytes(encode_package(PLAIN_MODEL, gcode))
    (tmp_path / "project.lys").write_bytes(b"a")
    with pytest.raises(BadFileError, match="sliced G-code has no mesh"):
        write_and_read(tmp_path, "renamed.3mf", sliced)
    listing = list_shapes(tmp_path)
    assert listing.shapes == [tmp_path / "with_mesh.gcode.3mf"]
    assert listing.unsupported_files.counts == {".gcode.3mf": 2, ".lys": 1}
    names = ["kit.zip/a.gcode.3mf", "project.lys", "renamed.3mf"]
    assert listing.unsupported_files.paths == [tmp_path / name for name in names]
    assert (
        "To use .lys: open the project in its slicer" in listing.unsupported_files.format_summary()
    )
