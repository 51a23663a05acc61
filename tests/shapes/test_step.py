"""STEP reading: units, assemblies and invalid files."""

import numpy as np
import pytest

from gluon_car.base.errors import BadFileError
from gluon_car.shapes import ExtraAttribute
from tests.support.prism import assert_same_triangles, write_and_read

pytest.importorskip("cascadio")

VERTICES = np.array([[0, 0, 0], [20, 0, 0], [0, 30, 0], [0, 0, 10.0]])
FACES = [[0, 2, 1], [0, 1, 3], [1, 2, 3], [0, 3, 2]]
MILLIMETERS_PER_UNIT = {"mm": 1, "m": 1000, "inch": 25.4}


class StepBuilder:
    """Builds a STEP file. Each `add_` method returns entity IDs such as `#7`."""

    def __init__(self):
        self.lines = []

    def add_entity(self, text):
        self.lines.append(f"#{len(self.lines) + 1}={text};")
        return f"#{len(self.lines)}"

    def add_vector(self, entity_type, values):
        return self.add_entity(
            f"{entity_type}('',({','.join(f'{value:.6f}' for value in values)}))"
        )

    def add_frame(self, origin=(0, 0, 0), z=(0, 0, 1), x=(1, 0, 0)):
        axes = ",".join(self.add_vector("DIRECTION", axis) for axis in (z, x))
        return self.add_entity(
            f"AXIS2_PLACEMENT_3D('',{self.add_vector('CARTESIAN_POINT', origin)},{axes})"
        )

    def add_product(self, entity_type, items, unit, name="assembly"):
        """Add the product `name`, whose shape is an `entity_type` of `items` in `unit`.

        Returns the entity IDs of its definition, shape and origin frame.
        """
        add_entity, origin = self.add_entity, self.add_frame()
        length_unit = add_entity(
            f"(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT({'$' if unit == 'm' else '.MILLI.'},.METRE.))"
        )
        if unit == "inch":
            measure = add_entity(f"LENGTH_MEASURE_WITH_UNIT(LENGTH_MEASURE(25.4),{length_unit})")
            exponents = add_entity("DIMENSIONAL_EXPONENTS(1.,0.,0.,0.,0.,0.,0.)")
            length_unit = add_entity(
                f"(CONVERSION_BASED_UNIT('INCH',{measure})LENGTH_UNIT()NAMED_UNIT({exponents}))"
            )
        geometric_context = add_entity(
            f"(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT(({length_unit}))"
            "REPRESENTATION_CONTEXT('',''))"
        )
        shape = add_entity(f"{entity_type}('',({','.join([origin, *items])}),{geometric_context})")
        application = add_entity("APPLICATION_CONTEXT('')")
        context = add_entity(f"PRODUCT_CONTEXT('',{application},'')")
        product = add_entity(f"PRODUCT('{name}','{name}','',({context}))")
        formation = add_entity(f"PRODUCT_DEFINITION_FORMATION('','',{product})")
        design = add_entity(f"PRODUCT_DEFINITION_CONTEXT('',{application},'design')")
        definition = add_entity(f"PRODUCT_DEFINITION('','',{formation},{design})")
        definition_shape = add_entity(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
        add_entity(f"SHAPE_DEFINITION_REPRESENTATION({definition_shape},{shape})")
        return definition, shape, origin

    def add_solid(self, unit="mm", name="part"):
        add_entity, faces = self.add_entity, []
        points = [self.add_vector("CARTESIAN_POINT", vertex) for vertex in VERTICES]
        for face in FACES:
            a, b, c = VERTICES[face]
            plane = add_entity(f"PLANE('',{self.add_frame(a, np.cross(b - a, c - a), b - a)})")
            loop = add_entity(f"POLY_LOOP('',({','.join(points[i] for i in face)}))")
            bound = add_entity(f"FACE_OUTER_BOUND('',{loop},.T.)")
            faces.append(add_entity(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
        shell = add_entity(f"CLOSED_SHELL('',({','.join(faces)}))")
        solid = add_entity(f"FACETED_BREP('',{shell})")
        return self.add_product("FACETED_BREP_SHAPE_REPRESENTATION", [solid], unit, name)

    def add_assembly(self, part, frames, unit="mm"):
        add_entity, assembly = (
            self.add_entity,
            self.add_product("SHAPE_REPRESENTATION", frames, unit),
        )
        for frame in frames:
            occurrence = add_entity(
                f"NEXT_ASSEMBLY_USAGE_OCCURRENCE('{frame[1:]}','it''s','',{assembly[0]},{part[0]},$)"
            )
            transform = add_entity(f"ITEM_DEFINED_TRANSFORMATION('','',{part[2]},{frame})")
            relation = add_entity(
                f"(REPRESENTATION_RELATIONSHIP('','',{part[1]},{assembly[1]})"
                f"REPRESENTATION_RELATIONSHIP_WITH_TRANSFORMATION({transform})"
                "SHAPE_REPRESENTATION_RELATIONSHIP())"
            )
            occurrence_shape = add_entity(f"PRODUCT_DEFINITION_SHAPE('','',{occurrence})")
            add_entity(f"CONTEXT_DEPENDENT_SHAPE_REPRESENTATION({relation},{occurrence_shape})")
        return assembly

    def format_file(self):
        return (
            "ISO-10303-21;\nHEADER;\nFILE_DESCRIPTION((''),'2;1');\n"
            "FILE_NAME('','',(''),(''),'','','');\nFILE_SCHEMA(('AUTOMOTIVE_DESIGN'));\nENDSEC;\n"
            f"DATA;\n{'\n'.join(self.lines)}\nENDSEC;\nEND-ISO-10303-21;\n"
        )


@pytest.mark.parametrize("unit", MILLIMETERS_PER_UNIT)
def test_units_are_converted_to_millimeters(tmp_path, unit):
    builder = StepBuilder()
    builder.add_solid(unit)
    shape, scale = (
        write_and_read(tmp_path, "a.step", builder.format_file()),
        MILLIMETERS_PER_UNIT[unit],
    )
    assert_same_triangles(shape, scale * VERTICES[FACES], 1e-4 * scale)
    assert (shape.unit, shape.up, shape.extras) == (0.001, "z", {ExtraAttribute.EXACT_SURFACES})
    assert shape.source_unit == pytest.approx(scale / 1000)
    assert not shape.parts
    assert not shape.is_geometry_only


def test_nested_assembly_with_mixed_units_is_flattened(tmp_path):
    builder = StepBuilder()
    subassembly = builder.add_assembly(
        builder.add_solid(),
        [builder.add_frame(), builder.add_frame([2, 0, 0], x=[0, 1, 0])],
        "inch",
    )
    builder.add_assembly(subassembly, [builder.add_frame(), builder.add_frame([0, 0, 40])])
    rotated_vertices = VERTICES[:, [1, 0, 2]] * [-1, 1, 1] + [50.8, 0, 0]
    expected = [
        np.add(part, [0, 0, z])[FACES] for part in (VERTICES, rotated_vertices) for z in (0, 40)
    ]
    assert_same_triangles(
        write_and_read(tmp_path, "a.stp", builder.format_file()), np.concatenate(expected)
    )


def test_assembly_lists_each_product_once_with_its_name(tmp_path):
    builder = StepBuilder()
    frames = [builder.add_frame([0, 0, 400 * index]) for index in range(5)]
    builder.add_assembly(builder.add_solid("mm", "clip"), frames[:3])
    builder.add_assembly(builder.add_solid("inch", r"B\X2\00FC\X0\chse"), frames[3:])
    parts = write_and_read(tmp_path, "a.step", builder.format_file()).parts
    assert [(part.name, part.mesh.unit) for part in parts] == [("clip", 0.001), ("Büchse", 0.001)]
    assert_same_triangles(parts[0].mesh, VERTICES[FACES])
    assert_same_triangles(parts[1].mesh, 25.4 * VERTICES[FACES], 1e-2)


def test_invalid_step_files_are_rejected_without_stdout_output(tmp_path, capfd):
    builder = StepBuilder()
    part = builder.add_solid()
    valid_text = builder.format_file()
    for _ in range(30):
        part = builder.add_assembly(part, [builder.add_frame(), builder.add_frame([0, 0, 40])])
    for text, expected_message in [
        (valid_text[:900], "truncated"),
        (valid_text[:400] + valid_text[-30:], "corrupt"),
        (valid_text.replace("DATA;", "DATA;#999=DOCUMENT_FILE('b.stp','',$,#1,'',$);"), "b.stp"),
        (builder.format_file(), "exceeds the limit"),
    ]:
        with pytest.raises(BadFileError, match=expected_message):
            write_and_read(tmp_path, "a.step", text)
    assert not capfd.readouterr().out
