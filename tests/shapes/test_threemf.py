"""3MF reading: model parts, components, units, slicer volumes and invalid files."""

import numpy as np
import pytest

from gluon_car.base.errors import BadFileError
from gluon_car.shapes import ExtraAttribute
from tests.support.prism import (
    TRIANGLES,
    VERTICES,
    assert_same_triangles,
    make_prism_triangles,
    make_transform,
    write_and_read,
)
from tests.support.writers import encode_zip

SCHEMA_PREFIX = "http://schemas.microsoft.com/3dmanufacturing"
TRANSFORM = make_transform([4, 0, 1], [0.1, 0.7, 0.1, 0.7])
BUILD_ITEM = '<item objectid="1"/>'


def format_mesh(object_id=1, attributes="", vertices=VERTICES, faces=TRIANGLES, extra_elements=""):
    points = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in vertices)
    triangles = "".join(f'<triangle v1="{a}" v2="{b}" v3="{c}"/>' for a, b, c in faces)
    lists = f"<vertices>{points}</vertices><triangles>{triangles}</triangles>"
    return f'<object id="{object_id}" {attributes}><mesh>{lists}{extra_elements}</mesh></object>'


def format_reference(tag, object_id, matrix=TRANSFORM, attributes=""):
    values = " ".join(map(str, matrix[:3].T.ravel()))
    return f'<{tag} objectid="{object_id}" transform="{values}" {attributes}/>'


def format_assembly(object_id, *components):
    return f'<object id="{object_id}"><components>{"".join(components)}</components></object>'


def format_model(objects, items=BUILD_ITEM, unit="millimeter"):
    return (
        f'<model unit="{unit}" xmlns="{SCHEMA_PREFIX}/core/2015/02" '
        f'xmlns:b="{SCHEMA_PREFIX}/beamlattice/2017/02" '
        f'xmlns:p="{SCHEMA_PREFIX}/production/2015/06"><resources>{objects}</resources>'
        f"<build>{items}</build></model>"
    )


@pytest.fixture
def read_package(tmp_path):
    def read_package(root, other_parts=()):
        relationship = (
            f'<Relationship Target="/3D/My%20Root.model" Type="{SCHEMA_PREFIX}/2013/01/3dmodel"/>'
        )
        parts = {
            "_rels/.rels": f"<Relationships>{relationship}</Relationships>",
            "3D/my root.model": root,
        }
        return write_and_read(tmp_path, "a.3mf", encode_zip(parts | dict(other_parts)))

    return read_package


def test_build_includes_external_parts_instances_units_and_unprintable_items(read_package):
    path_attributes = 'p:path="/3D/other.model" partnumber="7"'
    items = (
        BUILD_ITEM
        + format_reference("item", 2, attributes='printable="0"')
        + format_reference("item", 1, attributes=path_attributes)
    )
    root = format_model(
        format_mesh()
        + format_assembly(2, format_reference("component", 1, attributes=path_attributes)),
        items,
        "inch",
    )
    shape = read_package(
        root,
        {"3D/other.model": format_model(format_mesh(vertices=5.08 * VERTICES), "", "centimeter")},
    )
    scale_by_two = make_transform(scale=[2] * 3)
    assert_same_triangles(
        shape,
        25.4
        * make_prism_triangles(
            np.eye(4), TRANSFORM @ TRANSFORM @ scale_by_two, TRANSFORM @ scale_by_two
        ),
    )
    assert (shape.unit, shape.up, shape.up_stated, shape.extras) == (0.001, "z", True, set())


def test_model_parser_accepts_xml_variants(read_package):
    text = format_model(format_mesh(faces=[*TRIANGLES, [0, 0, 1]]))
    for old, new in [
        ('"', "'"),
        ('x="2.0" y="1.0"', '\n y = " 1e0 " x="+2."'),
        ("<triangle ", '<triangle paint="4>1" p1="9" '),
        ("<vertices>", '<!-- <vertices> --><vertices ><!-- <vertex x="9"/> -->'),
        ('z="1.0"/>', 'z="1.0"></vertex>'),
        (BUILD_ITEM, ""),
    ]:
        assert_same_triangles(read_package(text.replace(old, new)))


@pytest.mark.parametrize("object_type", ["support", "solidsupport"])
def test_supports_are_omitted_unless_they_are_the_only_objects(read_package, object_type):
    assert_same_triangles(
        read_package(
            format_model(
                format_mesh() + format_mesh(2, f'type="{object_type}"'),
                BUILD_ITEM + format_reference("item", 2),
            )
        )
    )
    assert_same_triangles(read_package(format_model(format_mesh(1, f'type="{object_type}"'))))


@pytest.mark.parametrize("role", ["modifier_part", "support_blocker", "support_enforcer"])
def test_bambu_auxiliary_volume_sharing_a_mesh_is_omitted(read_package, role):
    root = format_model(
        format_mesh(2)
        + format_assembly(
            1, format_reference("component", 2), format_reference("component", 2, np.eye(4))
        )
    )
    parts = f'<part id="2" subtype="{role}"/><part id="2" subtype="normal_part"/>'
    settings = f'<config><object id="1">{parts}</object></config>'
    shape = read_package(root, {"Metadata/model_settings.config": settings})
    assert_same_triangles(shape)
    assert shape.extras == {ExtraAttribute.SLICER_SETTINGS}


@pytest.mark.parametrize("role", ["ParameterModifier", "SupportBlocker", "SupportEnforcer", "1"])
def test_prusa_auxiliary_face_range_is_omitted(read_package, role):
    faces = [[0, 0, 1], *np.add(TRIANGLES, 12), *TRIANGLES]
    root = format_model(format_mesh(vertices=np.vstack([VERTICES, VERTICES + 2]), faces=faces))
    metadata = f'<metadata key="{"modifier" if role == "1" else "volume_type"}" value="{role}"/>'
    volumes = (
        f'<volume firstid="0" lastid="20">{metadata}</volume><volume firstid="21" lastid="40"/>'
    )
    settings = f'<config><object id="1">{volumes}</object></config>'
    assert_same_triangles(read_package(root, {"Metadata/Slic3r_PE_model.config": settings}))


DOUBLING_OBJECTS = "".join(
    format_assembly(i, *[f'<component objectid="{i + 1}"/>'] * 2) for i in range(1, 60)
)
MODELS_BY_ERROR = {
    "beam lattice": format_model(
        format_mesh(extra_elements="<b:beamlattice><b:beams><b:beam/></b:beams></b:beamlattice>")
    ),
    "unsupported required 3MF extension urn:lace": format_model(format_mesh()).replace(
        "<model", '<model xmlns:q="urn:lace" requiredextensions="p q"'
    ),
    "exceeds the limit": format_model(DOUBLING_OBJECTS + format_mesh(60)),
    "has a cycle": format_model(format_assembly(1, format_reference("component", 1))),
    "object 1 is not defined": format_model(format_mesh(2)),
    "expected a number in attribute `y` of item 0": format_model(
        format_mesh().replace('y="1.0"', 'y="one"')
    ),
    "vertex index 12": format_model(format_mesh(faces=[[0, 1, 12]])),
    "missing part 3d/absent": format_model(
        "", format_reference("item", 1, attributes='p:path="/3D/absent"')
    ),
}


@pytest.mark.parametrize("expected_message", MODELS_BY_ERROR)
def test_invalid_3mf_error_has_cause(read_package, expected_message):
    with pytest.raises(BadFileError, match=expected_message):
        read_package(MODELS_BY_ERROR[expected_message])
