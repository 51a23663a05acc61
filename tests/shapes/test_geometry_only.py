"""The `is_geometry_only` flag of each reader, which decides whether a duplicate is freeable."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gluon_car.base.errors import BadFileError
from tests.support import writers
from tests.support.prism import TRIANGLES, VERTICES, write_and_read

PCD_HEADER = b"# .PCD\nFIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nPOINTS 12\nDATA %s\n"
XYZ = writers.CLOUD_WRITERS["a.xyz"](VERTICES)
PLAIN_FILES = {
    **{
        name: encode(VERTICES, TRIANGLES)
        for name, encode in writers.MESH_WRITERS.items()
        if name != "a.glb"
    },
    **{
        f"cloud_{name}": writers.CLOUD_WRITERS[name](VERTICES)
        for name in ("a.xyz", "a.csv", "a.pts", "a.npy", "a.off", "a.ply")
    },
    "a.pcd": PCD_HEADER % b"ascii" + XYZ,
    "binary.pcd": PCD_HEADER % b"binary" + VERTICES.tobytes(),
}
PLAIN_FILES["a.obj"] = b"# Exporter\nmtllib a.mtl\no a\ng a\ns off\n" + PLAIN_FILES[
    "a.obj"
].replace(b"vt 0 0\n", b"")


def edit_file(name, old, new):
    assert old in PLAIN_FILES[name]
    return name, PLAIN_FILES[name].replace(old, new, 1)


FILES_WITH_OTHER_CONTENT = {
    "one STL facet color": ("binary.stl", PLAIN_FILES["binary.stl"][:-2] + b"\1\0"),
    "STL header color": edit_file("binary.stl", b"binary", b"COLOR="),
    "ASCII STL color": edit_file("a.stl", b"facet", b"color 1 0 0\nfacet"),
    "two STL solids": ("a.stl", PLAIN_FILES["a.stl"] * 2),
    "OFF face color": edit_file("a.off", b"3 1 2 3\n", b"3 1 2 3 255 0 0\n"),
    "OFF unused vertex": ("a.off", writers.encode_off([*VERTICES, [0, 1, 0.5]], TRIANGLES)),
    "OFF edge": ("a.off", writers.encode_off(VERTICES, [*TRIANGLES, [0, 8]])),
    "OBJ material": edit_file("a.obj", b"\nf ", b"\nusemtl a\nf "),
    "OBJ texture coordinates": edit_file("a.obj", b"\nf ", b"\nvt 0 0\nf "),
    "OBJ polyline": edit_file("a.obj", b"\nf ", b"\nl 1 9\nf "),
    "OBJ color of the last vertex": edit_file("a.obj", b"\nvn", b" 1 0 0\nvn"),
    "OBJ text after a vertex": edit_file("a.obj", b"\nvn", b" datum\nvn"),
    "OBJ polypaint": edit_file("a.obj", b"\nf ", b"\n#MRGB ff102030\nf "),
    "OBJ long comments": edit_file("a.obj", b"\nf ", b"\n# note" * 900 + b"\nf "),
    "OBJ groups": edit_file("a.obj", b"f 2 4 5", b"g lid\nf 2 4 5"),
    "PLY properties": ("a.ply", writers.encode_binary_ply(VERTICES, TRIANGLES, has_colors=True)),
    "PLY unknown property": (
        "a.ply",
        writers.encode_ascii_ply(VERTICES, [], has_colors=True).replace(b"red", b"quality"),
    ),
    "PLY element": edit_file(
        "a.ply", b"\nend_header", b"\nelement a 1\nproperty int b\nend_header"
    ),
    "PLY texture": edit_file("le.ply", b"comment", b"comment TextureFile"),
    "table label": ("a.csv", b"x,y,z,label\n" + XYZ.replace(b" ", b",").replace(b"\n", b",wall\n")),
    "table normals": ("a.txt", writers.CLOUD_WRITERS["a.txt"](VERTICES)),
    "table cell in a late row": ("a.xyz", XYZ * 40 + b"1 2 1 7\n"),
    "table comment": ("a.xyz", XYZ + b"1 2 1#datum\n"),
    "table outlier": ("a.xyz", XYZ * 9 + b"9999 9999 9999\n"),
    "NPY column": ("a.npy", writers.encode_npy(np.column_stack([VERTICES, np.ones(12)]))),
    "PCD viewpoint": edit_file("a.pcd", b"POINTS", b"VIEWPOINT 1 0 0 1 0 0 0\nPOINTS"),
}


@pytest.mark.parametrize("name", PLAIN_FILES)
def test_plain_export_is_geometry_only(tmp_path, name):
    assert write_and_read(tmp_path, name, PLAIN_FILES[name]).is_geometry_only


@pytest.mark.parametrize("case", FILES_WITH_OTHER_CONTENT)
def test_file_with_other_content_is_not_geometry_only(tmp_path, case):
    assert not write_and_read(tmp_path, *FILES_WITH_OTHER_CONTENT[case]).is_geometry_only


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(list(PLAIN_FILES)), st.from_regex(rb"[a-z]{3}_[ -~]{0,90}", fullmatch=True))
def test_appended_text_is_never_geometry_only(tmp_path, name, text):
    try:
        shape = write_and_read(tmp_path, name, PLAIN_FILES[name] + text)
    except BadFileError:
        return
    assert not shape.is_geometry_only
