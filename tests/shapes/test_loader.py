"""OFF, OBJ, PLY, STL, NPY and HDF5 reading, and the errors and limits common to all formats."""

import codecs
import gzip
import itertools
import os
import re
import struct
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import trimesh

from gluon_car import ViewSettings, render
from gluon_car.base import subprocess_pool
from gluon_car.base.errors import BadFileError, FormatError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.data.samples import collect_samples
from gluon_car.shapes import ExtraAttribute, synthetic
from gluon_car.shapes.formats.tokenizer import tokenize_lines
from gluon_car.shapes.structures import make_cloud, make_mesh, sample_points
from tests.support import writers
from tests.support.helpers import REPOSITORY_ROOT, start_cli_process, wait_for_process
from tests.support.prism import POLYGONS, TRIANGLES, VERTICES, assert_same_triangles, write_and_read

VIEW_SETTINGS = ViewSettings(6, 48, "geometry", up="z")
REFERENCE_VIEWS = render(make_mesh(VERTICES, np.array(TRIANGLES)), VIEW_SETTINGS)
POINTS = np.random.default_rng(0).integers(1, 999, (40, 3)) / 8


@pytest.fixture
def load_bytes(tmp_path):
    return partial(write_and_read, tmp_path)


def assert_same_views(shape, expected=REFERENCE_VIEWS):
    # Rounding may move a sample across an edge, or a depth to the next level.
    assert (np.abs(render(shape, VIEW_SETTINGS) - expected.astype(int)) > 1).mean() < 5e-4


@pytest.mark.parametrize("name", writers.MESH_WRITERS)
@pytest.mark.parametrize("seed", range(4))
def test_mesh_views_are_invariant_to_format_translation_and_scale(load_bytes, name, seed):
    rng = np.random.default_rng(seed)
    mesh = synthetic.generate_shape(*synthetic.SUBCATEGORIES[rng.integers(16)], seed)
    max_offset = 10 if name in writers.FLOAT32_FILE_NAMES else 1e6
    vertices = (mesh.vertices + rng.uniform(-max_offset, max_offset, 3)) * 10 ** rng.uniform(-9, 6)
    faces = [rng.permutation(face).tolist() for face in rng.permutation(mesh.faces)]
    assert_same_views(
        load_bytes(name, writers.MESH_WRITERS[name](vertices, faces)), render(mesh, VIEW_SETTINGS)
    )


@pytest.mark.parametrize("name", writers.CLOUD_WRITERS)
@pytest.mark.parametrize("seed", range(3))
def test_cloud_views_are_invariant_to_format_translation_and_scale(load_bytes, name, seed):
    rng = np.random.default_rng(seed)
    cloud = sample_points(
        synthetic.generate_shape(*synthetic.SUBCATEGORIES[rng.integers(16)], seed), 300
    )
    points = (rng.permutation(cloud.vertices) + rng.uniform(-1e6, 1e6, 3)) * 10 ** rng.uniform(
        -9, 6
    )
    assert_same_views(
        load_bytes(name, writers.CLOUD_WRITERS[name](points)), render(cloud, VIEW_SETTINGS)
    )


TEXT_VARIANTS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "tabs": lambda data: data.replace(b" ", b"\t"),
    "padding": lambda data: data.replace(b" ", b"   ").replace(b"\n", b" \n\n  "),
    "upper case": bytes.upper,
    "lower case": bytes.lower,
    "utf-8 bom": lambda data: codecs.BOM_UTF8 + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "no final newline": bytes.rstrip,
    "decimal commas": lambda data: data.replace(b".", b","),
    "exponents": lambda data: re.sub(rb"(\d)\.0\b(?!\ncomment)", rb"+\g<1>00.0E-002", data),
    "fortran": lambda data: re.sub(rb"(\d)\.0\b(?!\ncomment)", rb"0.\1D+01", data),
    "trailing null bytes": lambda data: data + b"\0\0\0",
}


@pytest.mark.parametrize("name", writers.TEXT_WRITERS)
@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_formats_accept_whitespace_encoding_and_number_variants(load_bytes, name, variant):
    assert_same_views(
        load_bytes(
            name.upper(), TEXT_VARIANTS[variant](writers.TEXT_WRITERS[name](VERTICES, TRIANGLES))
        )
    )


@pytest.mark.parametrize("name", writers.POLYGON_WRITERS)
@pytest.mark.parametrize("has_colors", [False, True])
def test_concave_polygons_with_colors_and_unreferenced_vertices_are_read(
    load_bytes, name, has_colors
):
    vertices = np.concatenate([VERTICES, [[1e9, 0, 0], [np.nan, np.inf, 0]]])
    polygons = [*POLYGONS, [3, 4], [0, 1, 13], [12, 12, 0]][: None if has_colors else 8]
    assert_same_views(
        load_bytes(name, writers.POLYGON_WRITERS[name](vertices, polygons, has_colors))
    )


def test_off_accepts_header_variants(load_bytes):
    data = writers.encode_off(VERTICES, TRIANGLES)
    for header in (b"OFF", b"OFF ", b"", b"# by hand\nOFF # here\n\n# counts\n"):
        assert_same_views(load_bytes("a.off", data.replace(b"OFF\n", header)))


def test_obj_accepts_relative_indices_and_continued_lines(load_bytes):
    parts = ["mtllib missing.mtl\n"]
    for polygon in POLYGONS:
        indices = " \\\n ".join(f"{i}//1" for i in range(-len(polygon), 0))
        vertices = "".join(f"v {x} {y} {z} # a corner\n" for x, y, z in VERTICES[polygon])
        parts.append(f"o pièce 1\nusemtl C:\\steel\\\n{vertices}f {indices}\nl 1 2\n")
    assert_same_views(load_bytes("a.obj", "".join(parts).encode("latin-1")))


def test_stl_accepts_multiple_solids_trailing_bytes_and_unset_count(load_bytes):
    solids = writers.encode_ascii_stl(VERTICES, TRIANGLES[:7]) + writers.encode_ascii_stl(
        VERTICES, TRIANGLES[7:]
    )
    binary = writers.encode_binary_stl(VERTICES, TRIANGLES)
    zero_or_max_count_files = [binary[:80] + 4 * byte + binary[84:] for byte in (b"\0", b"\xff")]
    for data in (
        solids,
        solids.replace(b"endsolid", b"end solid"),
        binary + b"\r\n",
        *zero_or_max_count_files,
    ):
        assert_same_views(load_bytes("a.stl", data))


def test_binary_stl_reads_facets_past_declared_count_and_ignores_padding(load_bytes):
    complete = writers.encode_binary_stl(VERTICES, TRIANGLES)
    understated_count = complete[:80] + struct.pack("<I", 7) + complete[84:]
    concatenated = writers.encode_binary_stl(VERTICES, TRIANGLES[:7]) + writers.encode_binary_stl(
        VERTICES, TRIANGLES[7:]
    )
    paddings = [bytes(500), b"endsolid 1234 5678\n" * 20, np.random.default_rng(0).bytes(500)]
    for data in (
        understated_count,
        understated_count + b"\n",
        concatenated,
        *(complete + padding for padding in paddings),
    ):
        assert_same_triangles(load_bytes("a.stl", data))


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 7, 999])
def test_off_accepts_arbitrary_line_breaks(load_bytes, width):
    colored = writers.encode_off(np.hstack([VERTICES, np.ones((12, 4))]), TRIANGLES)
    for data in (writers.encode_off(VERTICES, TRIANGLES), b"C" + colored):
        lines = [
            b" ".join(tokens) for tokens in itertools.batched(data.split(), width, strict=False)
        ]
        assert_same_triangles(load_bytes("a.off", b"\n".join(lines)))
        with pytest.raises(BadFileError):
            load_bytes("truncated.off", b"\n".join(lines)[:-6])


@pytest.mark.parametrize("name", ["a.ply", "le.ply"])
def test_ply_triangle_strips_are_triangulated(load_bytes, name):
    strips = [[0, 6, 1, 7, 2, 8, -1, 3, 9, 4, 10], [5, 11, 0]]
    data = writers.POLYGON_WRITERS[name](VERTICES, strips).replace(b"face", b"tristrips")
    mesh = load_bytes(name, data.replace(b" -1 ", b" -1\n"))  # an ASCII strip may wrap across lines
    expected = [[0, 6, 1], [6, 7, 1], [1, 7, 2], [7, 8, 2], [3, 9, 4], [9, 10, 4], [5, 11, 0]]
    np.testing.assert_array_equal(mesh.vertices[mesh.faces], VERTICES[expected])


def test_polygon_formats_report_colors_in_extras(load_bytes):
    for name, encode in writers.POLYGON_WRITERS.items():
        plain, colored = (
            load_bytes(name, encode(VERTICES, POLYGONS, has_colors)) for has_colors in (False, True)
        )
        assert (plain.extras, plain.unit, plain.up_stated) == (set(), None, False)
        assert ExtraAttribute.COLORS in colored.extras


def test_binary_ply_accepts_crlf_header(load_bytes):
    header, body = writers.encode_binary_ply(VERTICES, POLYGONS).split(b"\nend_header\n")
    assert_same_views(
        load_bytes("a.ply", header.replace(b"\n", b"\r\n") + b"\r\nend_header\r\n" + body)
    )


@pytest.mark.parametrize("name", ["a.glb", "a.3mf"])
def test_scene_instances_are_transformed(load_bytes, name):
    scene, transform = (
        trimesh.Scene(),
        trimesh.transformations.rotation_matrix(1, [1, 2, 3], [4, 0, 0]),
    )
    scene.add_geometry(
        trimesh.Trimesh(VERTICES, TRIANGLES, process=False), geom_name="part", node_name="one"
    )
    scene.graph.update("two", matrix=transform, geometry="part")
    shape = load_bytes(name, scene.export(file_type=name[2:]))
    all_vertices = np.concatenate([VERTICES, trimesh.transform_points(VERTICES, transform)])
    assert_same_views(
        shape,
        render(
            make_mesh(all_vertices, np.concatenate([TRIANGLES, np.add(TRIANGLES, 12)])),
            VIEW_SETTINGS,
        ),
    )
    assert shape.up == ("y" if name == "a.glb" else "z")


def test_hdf5_yields_one_y_up_cloud_per_row(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = np.stack([POINTS, 2 * POINTS])
    clouds = [sample.read_shape() for sample in collect_samples([tmp_path / "a.h5"])]
    np.testing.assert_array_equal([cloud.vertices for cloud in clouds], [POINTS, 2 * POINTS])
    assert clouds[0].up == "y"


@pytest.mark.parametrize("size", [(40_000_000, 1, 3), (900, 9_000_000, 3)])
def test_oversized_hdf5_array_is_rejected(tmp_path, size):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", size, "f4", chunks=True)
    [sample] = collect_samples([tmp_path / "a.h5"])
    with pytest.raises(BadFileError, match="exceeds the limit"):
        sample.read_shape()


def test_npy_accepts_transposed_batched_wide_and_record_arrays(load_bytes):
    records = np.rec.fromarrays([*POINTS.T, POINTS[:, 0]], names="x,y,z,red")
    for array in (POINTS.T, POINTS[None], np.hstack([POINTS, POINTS]).astype(">f4"), records):
        np.testing.assert_array_equal(
            load_bytes("a.npy", writers.encode_npy(array)).vertices, POINTS
        )


def test_number_parser_matches_python_float():
    rng = np.random.default_rng(0)
    values = rng.normal(size=3000) * 10.0 ** rng.integers(-30, 30, 3000)
    tokens = [
        template.format(value)
        for template, value in zip(
            ["{!r}", "{:+.7E}", "{:.25f}"] * 1000, values.tolist(), strict=True
        )
    ]
    lines = tokenize_lines(" ".join(tokens).encode())
    np.testing.assert_allclose(
        lines.values[: lines.value_counts[0]], list(map(float, tokens)), rtol=1e-15
    )


@pytest.mark.parametrize("name", [name for name in writers.MESH_WRITERS if name != "a.obj"])
def test_truncated_file_is_rejected_at_any_offset(load_bytes, name):
    data = writers.MESH_WRITERS[name](VERTICES, TRIANGLES)
    for end in np.linspace(1, len(data) - 16, 25).astype(int):
        with pytest.raises(BadFileError, match=name):
            load_bytes(name, data[:end])


@pytest.mark.parametrize("name", [*writers.POLYGON_WRITERS, "a.stl", "binary.stl"])
def test_corrupt_file_gives_finite_shape_or_bad_file_error(load_bytes, name):
    rng = np.random.default_rng(0)
    for _ in range(150):
        data = np.frombuffer(writers.MESH_WRITERS[name](VERTICES, TRIANGLES), np.uint8).copy()
        data[rng.integers(len(data), size=3)] = rng.choice([*b" \n-9e#/\\.", 0, 255], 3)
        try:
            assert np.isfinite(load_bytes(name, data.tobytes()).vertices).all()
        except BadFileError as error:
            assert name in str(error)


INVALID_FILES = {
    "page.obj": (b"<!DOCTYPE html><html>404</html>", "HTML page"),
    "pointer.stl": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "gzipped.stl": (gzip.compress(b"solid"), "add .gz"),
    "empty.ply": (b"", "empty"),
    "no_facets.stl": (b"solid a\nendsolid a\n", "no facets"),
    "index.off": (
        writers.encode_off(VERTICES, [[0, 1, 12]]),
        r"index 12 \(zero-based\) is out of range for 12 vertices",
    ),
    "negative_size.off": (b"OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n-3 0 1 2\n", "vertex count, got -3"),
    "fractional.off": (writers.encode_off(VERTICES, [[0, 1, 2.5]]), "integer, got 2.5"),
    "zero.obj": (writers.encode_obj(VERTICES, [[-1, 1, 2]]), "vertex index -1"),
    "truncated.obj": (
        writers.encode_obj(VERTICES, TRIANGLES).rsplit(b" ", 1)[0],
        "truncated face on line 34: expected at least 3 numbers, got 2",
    ),
    "degenerate.off": (writers.encode_off(VERTICES, [[0, 0, 1]]), "faces are degenerate"),
    "truncated.npy": (writers.encode_npy(POINTS)[:-9], "truncated or invalid NPY"),
    "pickle.npy": (writers.encode_npy(np.array([{}])), "expected a numeric array"),
    "one.xyz": (b"1 2 3\n1 2 3\n", "at least 2 distinct points"),
    "a.fbx": (b"Kaydara", "invalid FBX"),
    "a.doc": (b"words", "unknown format '.doc'"),
    "a.sldprt": (b"words", "export STEP"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_has_file_name_and_cause(load_bytes, name):
    with pytest.raises(BadFileError, match=f"{name}: .*{INVALID_FILES[name][1]}"):
        load_bytes(name, INVALID_FILES[name][0])


def test_oversized_inputs_are_rejected_within_2_gib_of_memory(tmp_path):
    import resource

    (tmp_path / "a.off").write_bytes(b"OFF\n2000000000 0 0\n0 0 0\n")
    (tmp_path / "b.ply").write_bytes(
        writers.encode_binary_ply(VERTICES, TRIANGLES).replace(b"face 20", b"face 900000000")
    )
    (tmp_path / "c.stl").write_bytes(bytes(80) + struct.pack("<I", 30_000_000) + bytes(100))
    (tmp_path / "d.obj").write_bytes(b"v 0 0 0\n" + b"f 1 1 1\n" * 20_000_001)
    np.lib.format.open_memmap(tmp_path / "e.npy", "w+", np.int8, (50_000_001, 3))
    with (tmp_path / "f.obj").open("wb") as file:
        file.truncate(3 << 30)

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    exit_code, _, stderr = wait_for_process(
        start_cli_process("render", tmp_path, "--out", tmp_path / "out", preexec_fn=limit_memory)
    )
    assert exit_code == 1
    assert stderr.count("exceeds the limit") == 6, stderr


def test_subprocess_pool_recovers_from_reader_crash():
    with pytest.raises(FormatError, match="crashed"):
        run_in_subprocess(os.abort)
    assert run_in_subprocess(abs, -2) == 2


def test_reader_is_terminated_at_memory_and_cpu_limits(monkeypatch):
    monkeypatch.setattr(subprocess_pool, "compute_reader_limits", lambda size: (1 << 25, 0.3))
    with pytest.raises(FormatError, match="limit of 32 MiB"):
        run_in_subprocess(list, range(1 << 24), input_bytes=0)
    with pytest.raises(FormatError, match="limit of 0 s"):
        run_in_subprocess(sum, range(1 << 34), input_bytes=0)


def test_subprocess_works_in_script_without_main_guard(tmp_path):
    (tmp_path / "a.py").write_text(
        "from gluon_car.base.subprocess_pool import run_in_subprocess\n"
        "print(run_in_subprocess(abs, -2))"
    )
    result = subprocess.run(
        [sys.executable, tmp_path / "a.py"],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)},
        capture_output=True,
        text=True,
    )
    assert (result.stdout, result.stderr) == ("2\n", "")


def test_make_cloud_drops_non_finite_points():
    assert len(make_cloud(np.array([[0, 0, 0], [np.nan, 1, 1], [1, 1, 1]])).vertices) == 2
