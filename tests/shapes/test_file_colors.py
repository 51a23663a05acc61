"""Colors of OBJ and PLY meshes, and of point clouds."""

import io
import struct

import laspy
import numpy as np
import pytest
from PIL import Image

from gluon_car import read_shape
from gluon_car.shapes import read_colored_shape
from gluon_car.shapes.file_access import list_referenced_files
from tests.support.writers import encode_npy

RED, GREEN, BLUE, WHITE = [255, 0, 0], [0, 255, 0], [0, 0, 255], [255] * 3
SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
OBJ_VERTICES = "".join(f"v {x} {y} {z}\n" for x, y, z in SQUARE)
RNG = np.random.default_rng(0)
POINTS = np.vstack([[np.nan] * 3, RNG.random((40, 3)).round(3) + 0.0005])  # the first is dropped
COLORS = RNG.integers(0, 256, (41, 3))
PACKED_COLORS = (COLORS @ [1 << 16, 1 << 8, 1]).astype("<u4")


def encode_png(color):
    buffer = io.BytesIO()
    Image.new("RGB", (2, 2), tuple(color)).save(buffer, "PNG")
    return buffer.getvalue()


def read_files(directory, data_by_name):
    """Write `data_by_name` to `directory`, and return the first file's colored shape.

    Asserts that reading the colors does not change the vertices.
    """
    for name, data in data_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)
    path = directory / next(iter(data_by_name))
    shape, plain_shape = read_colored_shape(path), read_shape(path)
    assert plain_shape.appearance is None
    np.testing.assert_array_equal(shape.vertices, plain_shape.vertices)
    return shape


def test_obj_faces_take_their_material_color(tmp_path):
    obj = (
        f"mtllib my parts.mtl b.mtl\n{OBJ_VERTICES}f 1 2 3\n# usemtl green\nusemtl dark red\n"
        "f 1 1 2\nf 1 2 3 4\n  usemtl green\nf 2 3 4\nusemtl undefined\nf 1 3 4\n"
    )
    files = {"my parts.mtl": "newmtl dark red\r\n\tKd 1 0 0\r\n", "b.mtl": "newmtl green\nKd 0 1 0"}
    colors = read_files(tmp_path, {"a.obj": obj} | files).appearance.colors
    assert colors[:, 0].tolist() == [WHITE, RED, RED, GREEN, WHITE]


def test_obj_texture_coordinates_are_assigned_per_corner(tmp_path):
    coordinates = "".join(f"vt {x} {y}\n" for x, y, _ in SQUARE[::-1])
    obj = (
        f"mtllib m/a.mtl\n{OBJ_VERTICES}{coordinates}vn 0 0 1\nusemtl wood\n"
        "f 1/4/1 2/3/1 3/-3 4/-4/1\nf 1//1 2//1 4//1\n"
    )
    mtl = "newmtl wood\nKd 0 0 1\nmap_Kd -s 2 3 1 -o .5 0 -clamp on C:\\art\\oak 1.png\nbump b.png"
    files = {"a.obj": obj, "m/a.mtl": mtl, "m/oak 1.png": encode_png(GREEN)}
    mesh = read_files(tmp_path, files)
    appearance, expected_uv = mesh.appearance, mesh.vertices[mesh.faces[:2], :2] * [2, 3] + [0.5, 0]
    np.testing.assert_allclose(appearance.uv[:2], expected_uv)
    assert appearance.texture_indices.tolist() == [0, 0, -1]
    assert appearance.colors[:, 0].tolist() == [WHITE, WHITE, BLUE]
    assert appearance.textures[0][0, 0].tolist() == GREEN
    expected_names = ["m/a.mtl", "m/oak 1.png", "m/b.png"]
    assert list_referenced_files(tmp_path / "a.obj") == [tmp_path / name for name in expected_names]


@pytest.mark.parametrize("texture_name", ["../outside.png", "corrupt.png", "missing.png"])
def test_unavailable_obj_texture_falls_back_to_material_color(tmp_path, texture_name):
    files = {
        "library/a.obj": f"mtllib a.mtl\n{OBJ_VERTICES}vt 0 0\nusemtl a\nf 1/1 2/1 3/1\n",
        "library/a.mtl": f"newmtl a\nKd 1 0 0\nmap_Kd {texture_name}\n",
        "library/corrupt.png": encode_png(GREEN)[:30],
        "outside.png": encode_png(GREEN),
    }
    appearance = read_files(tmp_path, files).appearance
    assert (appearance.textures, appearance.colors[0, 0].tolist()) == ((), RED)


def encode_ply(encoding, elements, comment=""):
    """Return a PLY file of `elements` in `encoding`, with `comment` in its header.

    Each element is (name, property declarations, struct codes of a record, records).
    """
    header, body = f"ply\nformat {encoding} 1.0\n{comment}", b""
    for name, properties, codes, records in elements:
        header += f"element {name} {len(records)}\n"
        header += "".join(f"property {declaration}\n" for declaration in properties)
        for record in records:
            text = " ".join(map(str, record)).encode() + b"\n"
            body += text if encoding == "ascii" else struct.pack(f">{codes}", *record)
    return f"{header}end_header\n".encode() + body


XYZ = ["float x", "float y", "float z"]
RGB = ["uchar red", "uchar green", "uchar blue"]
INDICES = "list uchar int vertex_indices"


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_ply_vertex_colors_face_colors_and_textures_are_read(tmp_path, encoding):
    plain_vertices = ("vertex", XYZ, "3f", SQUARE.tolist())
    colored_vertices = ("vertex", XYZ + RGB, "3f3B", np.hstack([SQUARE, 255 * SQUARE]).tolist())
    quad = [4, 0, 1, 2, 3]
    content = encode_ply(encoding, [colored_vertices, ("face", [INDICES], "B4i", [quad])])
    mesh = read_files(tmp_path, {"a.ply": content})
    np.testing.assert_array_equal(mesh.appearance.colors, 255 * mesh.vertices[mesh.faces])

    faces = ("face", [INDICES, *RGB], "B4i3B", [quad + RED, quad + BLUE])
    mesh = read_files(tmp_path, {"a.ply": encode_ply(encoding, [plain_vertices, faces])})
    assert mesh.appearance.colors[:, 1].tolist() == [RED, RED, BLUE, BLUE]

    properties = [INDICES, "list uchar float texcoord", "int texnumber"]
    faces = ("face", properties, "B4iB8fi", [[*quad, 8, *SQUARE[:, :2].ravel().tolist(), 1]])
    comments = "comment TextureFile 0.png\ncomment TextureFile Skin.png\n"
    content = encode_ply(encoding, [plain_vertices, faces], comments)
    mesh = read_files(tmp_path, {"a.ply": content, "Skin.png": encode_png(GREEN)})
    np.testing.assert_array_equal(mesh.appearance.uv, mesh.vertices[mesh.faces, :2])
    assert [texture[0, 0].tolist() for texture in mesh.appearance.textures] == [GREEN]
    assert list_referenced_files(tmp_path / "a.ply") == [tmp_path / "0.png", tmp_path / "Skin.png"]


def format_rows(*columns, delimiter=" ", prefix=""):
    rows = zip(*(np.reshape(column, (41, -1)).tolist() for column in columns), strict=True)
    return "".join(
        prefix + delimiter.join(str(cell) for part in row for cell in part) + "\n" for row in rows
    )


def encode_pcd(encoding, color_type, body):
    header = (
        f"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F {color_type}\nPOINTS 41\nDATA {encoding}\n"
    )
    return header.encode() + body


def encode_splat():
    names = ["f_dc_0", "f_dc_1", "f_dc_2", "opacity"]
    opacity = np.where(np.arange(41), 1, -9)
    records = np.column_stack([np.nan_to_num(POINTS), (COLORS / 255 - 0.5) / 0.28209479, opacity])
    properties = XYZ + [f"float {name}" for name in names]
    return encode_ply("binary_big_endian", [("vertex", properties, "7f", records.tolist())])


def encode_las(color_scale):
    las_data, buffer = laspy.create(point_format=7), io.BytesIO()
    las_data.x, las_data.y, las_data.z = np.nan_to_num(POINTS).T
    las_data.red, las_data.green, las_data.blue = COLORS.T * color_scale
    las_data.classification[0] = 7
    las_data.write(buffer)
    return buffer.getvalue()


NORMALS = np.tile([0, 0.6, 0.8], (41, 1))
BINARY_RECORDS = np.column_stack([POINTS.astype("<f4").view("<u4"), PACKED_COLORS | 0xFF000000])
COLORED_CLOUDS = {
    "named.csv": "Blue,x,y,z,R,G\n"
    + format_rows(COLORS[:, 2], POINTS, COLORS[:, :2], delimiter=","),
    "bytes.xyz": format_rows(POINTS, COLORS, NORMALS),
    "alpha.xyz": format_rows(POINTS, COLORS, [255] * 41),
    "fractions.xyz": format_rows(POINTS, COLORS / 255),
    "intensity.pts": "41\n" + format_rows(POINTS, np.arange(41), COLORS),
    "colmap.txt": format_rows(np.arange(41), POINTS, COLORS, [0.5] * 41),
    "a.obj": format_rows(POINTS, COLORS / 255, prefix="v "),
    "integer.pcd": encode_pcd("ascii", "U", format_rows(POINTS, PACKED_COLORS).encode()),
    "float.pcd": encode_pcd("ascii", "F", format_rows(POINTS, PACKED_COLORS.view("<f4")).encode()),
    "binary.pcd": encode_pcd("binary", "F", BINARY_RECORDS.tobytes()),
    "array.npy": encode_npy(np.hstack([POINTS, COLORS])),
    "records.npy": encode_npy(np.rec.fromarrays([*POINTS.T, *COLORS.T], names="x,y,z,r,g,b")),
    "splat.ply": encode_splat(),
    "8-bit.las": encode_las(1),
    "16-bit.las": encode_las(257),
}


@pytest.mark.parametrize("name", COLORED_CLOUDS)
def test_each_remaining_point_keeps_its_color(tmp_path, name):
    cloud = read_files(tmp_path, {name: COLORED_CLOUDS[name]})
    np.testing.assert_array_equal(cloud.appearance.colors, COLORS[1:])


UNCOLORED_CLOUDS = {
    "normals.xyz": format_rows(POINTS, NORMALS),
    "named.csv": "x,y,z,ring,class,return\n" + format_rows(POINTS, COLORS, delimiter=","),
    "corrupt.csv": "x,y,z,r,g,b\n" + format_rows(POINTS, COLORS, delimiter=",") + "1,1,1,a,b,c\n",
    "unused.las": encode_las(0),
}


@pytest.mark.parametrize("name", UNCOLORED_CLOUDS)
def test_other_columns_and_corrupt_colors_give_no_appearance(tmp_path, name):
    assert read_files(tmp_path, {name: UNCOLORED_CLOUDS[name]}).appearance is None
