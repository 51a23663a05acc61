"""Duplicate detection: grouping, retention, flags, caching and reports."""

import csv
import lzma
import os
import shutil
import sqlite3
import threading
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import trimesh

from gluon_car import Index, UserError, duplicates
from gluon_car.base.messages import Interface
from gluon_car.base.progress import Stage
from gluon_car.geometry.moments import compute_moment_tolerance
from gluon_car.library.duplicates import (
    DuplicateFlag,
    comparison_cache,
    files,
    find_duplicates,
    grouping,
)
from gluon_car.library.duplicates.candidates import (
    CANDIDATE_RADIUS,
    CandidateIndex,
    compute_search_coordinates,
)
from gluon_car.library.duplicates.comparison_cache import CACHE_FILE_NAME, compute_cache_version
from tests.support import parts
from tests.support.helpers import REPOSITORY_ROOT, invoke_cli
from tests.support.mesh_variants import subdivide, transform_randomly, write_mesh
from tests.support.quick_index import build_point_pair_index

VERSION_1_INDEXES = REPOSITORY_ROOT / "tests/compatibility/stored/1-indexes"


@pytest.fixture
def library(tmp_path):
    return tmp_path.resolve() / "library"


def make_part(family=parts.make_bracket, segment_count=32, scale=1, **variant):
    vertices, faces = parts.make_part(family, segment_count, **variant)
    return vertices * scale, faces


def index_library(library, meshes=None):
    """Write each of `meshes` (by file name) in a random pose, and return the updated index."""
    rng = np.random.default_rng(0)
    for name, mesh in (meshes or {}).items():
        write_mesh(library / name, transform_randomly(mesh, rng))
    build_point_pair_index(library, library.with_name("index"))
    return Index(library.with_name("index"))


def list_file_names(groups):
    return [[member.path.name for member in group] for group in groups]


def get_members_by_name(group):
    return {member.path.name: member for member in group}


def write_textured_obj(path, mesh, texture_name="wood.png"):
    write_mesh(path, mesh)
    path.write_text(f"mtllib {texture_name}.mtl\nusemtl skin\nvt 0 0\n{path.read_text()}")
    path.with_name(f"{texture_name}.mtl").write_text(f"newmtl skin\nmap_Kd {texture_name}\n")
    path.with_name(texture_name).write_text(f"the texture in {path.parent.name}")


def write_3mf(path, mesh, unit):
    vertices = "".join('<vertex x="{}" y="{}" z="{}"/>'.format(*row) for row in mesh[0].tolist())
    faces = "".join('<triangle v1="{}" v2="{}" v3="{}"/>'.format(*row) for row in mesh[1].tolist())
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as package:
        package.writestr(
            "3D/3dmodel.model",
            f'<model unit="{unit}"><resources><object id="1"><mesh><vertices>{vertices}</vertices>'
            f"<triangles>{faces}</triangles></mesh></object></resources>"
            '<build><item objectid="1"/></build></model>',
        )


def record_file_reads(monkeypatch):
    """Return a list that receives the path of every shape that duplicate detection reads."""
    read_paths, read_shape = [], files.read_shape
    monkeypatch.setattr(
        files, "read_shape", lambda path: read_paths.append(path) or read_shape(path)
    )
    return read_paths


def test_scaled_and_mirrored_copies_are_grouped_only_with_related(library):
    meshes = {
        "a.stl": make_part(),
        "a copy.obj": make_part(),
        "a coarse.ply": make_part(segment_count=20),
        "left.stl": make_part(handedness=-1),
        "inches.stl": make_part(scale=1 / 25.4),
        "other hole.stl": make_part(hole=15.2),
        "solid.stl": make_part(parts.make_cube),
        "hollow.stl": make_part(parts.make_cube, cavity=1),
    }
    index = index_library(library, meshes)
    (group,) = invoke_cli("duplicates", "--index", index.folder, "--json")
    assert [(member["path"], member["relation"]) for member in group] == [
        (str(library / "a.stl"), None),
        (str(library / "a copy.obj"), "identical"),
        (str(library / "a coarse.ply"), "remeshed"),
    ]
    assert {"distance", "size", "deviation"} < group[1].keys()
    file_sizes = [(library / name).stat().st_size for name in ("a copy.obj", "a coarse.ply")]
    assert [member["freeable"] for member in group] == [0, file_sizes[0], 0]
    assert [member["remeshed"] for member in group] == [0, 0, file_sizes[1]]

    report = duplicates(index, related=True)
    members = get_members_by_name(*report.groups)
    assert len(members) == 5
    assert members["left.stl"].relation == "mirrored"
    assert members["inches.stl"].relation == "scaled"
    assert members["inches.stl"].units == "millimetres to inches"
    assert [report.freeable, report.remeshed] == file_sizes
    assert list_file_names(index.duplicates()) == [["a.stl", "a copy.obj", "a coarse.ply"]]
    assert "inches.stl" not in get_members_by_name(*index.duplicates(2, 0.2, related=True))
    assert index.duplicates(within=1e-9) == []


def test_grouping_is_not_transitive(library):
    """Consecutive boxes are within the tolerance, but the first and the last are not."""
    box = trimesh.creation.box([100, 60, 40])
    for step in range(3):
        vertices = box.vertices.copy()
        vertices[vertices[:, 0] > 0, 0] += 0.0035 * step
        write_mesh(library / f"{step}.ply", (vertices, box.faces))
    assert list_file_names(index_library(library).duplicates()) == [["0.ply", "1.ply"]]
    (library / "0.ply").unlink()
    assert list_file_names(index_library(library).duplicates()) == [["1.ply", "2.ply"]]


def test_retention_prefers_lower_chord_error_to_more_faces(library):
    fine, coarse = make_part(parts.make_shaft, 48), subdivide(make_part(parts.make_shaft, 24))
    assert len(fine[1]) < len(coarse[1])
    index = index_library(library, {"a.stl": coarse, "fine mesh.stl": fine})
    assert list_file_names(index.duplicates()) == [["fine mesh.stl", "a.stl"]]
    preferred_ids = [entry.id for entry in index.list_entries() if entry.name == "a.stl"]
    ((retained, duplicate),) = find_duplicates(index, keep=preferred_ids).groups
    assert retained.path.name == "a.stl"
    assert (duplicate.marks, duplicate.freeable) == ((DuplicateFlag.FINER,), 0)


def test_textured_file_is_retained_and_other_textures_are_not_freeable(library):
    write_textured_obj(library / "wooden.obj", make_part())
    write_textured_obj(library / "of metal.obj", make_part(), "steel.png")
    shutil.copy(library / "wooden.obj", library / "wooden (1).obj")
    write_textured_obj(library / "subdirectory/relocated.obj", make_part())
    shutil.copytree(library, library / "backup", ignore=shutil.ignore_patterns("*.obj", "sub*"))
    shutil.copy(library / "wooden.obj", library / "backup/same texture.obj")
    (group,) = index_library(library, {"a.stl": make_part()}).duplicates()
    assert group[0].path.name == "wooden.obj"
    freeable_names = {member.path.name for member in group if member.freeable}
    assert freeable_names == {"a.stl", "wooden (1).obj", "same texture.obj"}
    assert {path.name for path in group[0].dependencies} == {"wood.png.mtl", "wood.png"}
    for name in ("of metal.obj", "relocated.obj"):
        assert get_members_by_name(group)[name].notes == ["holds its own: materials, textures"]


def test_links_and_archive_members_are_flagged_and_not_freeable(library):
    for name in ("real/target.stl", "hard linked.stl", "plain copy.stl"):
        write_mesh(library / name, make_part())
    (library / "a.stl").symlink_to("real/target.stl")
    (library / "link").symlink_to("real")
    os.link(library / "hard linked.stl", library.with_name("backup.stl"))
    with zipfile.ZipFile(library / "kit.zip", "w") as archive:
        archive.write(library / "plain copy.stl", "b.stl")
    report = duplicates(index_library(library))
    (group,) = report.groups
    assert group[0].path == library / "real/target.stl"
    members = {member.path.relative_to(library).as_posix(): member for member in group}
    assert {name: member.marks for name, member in members.items()} == {
        "real/target.stl": (DuplicateFlag.LINKED_TO,),
        "a.stl": (DuplicateFlag.LINK,),
        "link/target.stl": (DuplicateFlag.LINK,),
        "hard linked.stl": (DuplicateFlag.LINKED_TO,),
        "kit.zip/b.stl": (DuplicateFlag.IN_ARCHIVE,),
        "plain copy.stl": (),
    }
    assert {name for name in members if members[name].is_link} == {"a.stl", "link/target.stl"}
    assert report.freeable == (library / "plain copy.stl").stat().st_size


def test_declared_units_are_converted_before_comparison(library):
    write_3mf(library / "mm.3mf", make_part(), "millimeter")
    write_3mf(library / "in inches.3mf", make_part(scale=1 / 25.4), "inch")
    write_3mf(library / "very large.3mf", make_part(), "inch")
    write_mesh(library / "in meters.glb", make_part(scale=0.001))
    write_mesh(library / "same coordinates.glb", make_part())
    (group,) = list_file_names(index_library(library).duplicates())
    assert set(group) == {"mm.3mf", "in inches.3mf", "in meters.glb"}
    write_textured_obj(library / "no unit.obj", make_part())
    for group in list_file_names(index_library(library).duplicates()):
        assert not {"mm.3mf", "same coordinates.glb"} <= set(group)


def test_version_1_index_is_supported_without_modification(library):
    shutil.copytree(VERSION_1_INDEXES / "library", library)
    shutil.copy(library / "chair.off", library / "chair copy.off")
    database_path = library.with_name("index") / "index.sqlite"
    database_path.parent.mkdir()
    compressed = (VERSION_1_INDEXES / "default/index.sqlite.xz").read_bytes()
    database_path.write_bytes(lzma.decompress(compressed))
    with closing(sqlite3.connect(database_path)) as connection, connection:
        for table in ("files", "outlines", "codes"):
            query = f"SELECT * FROM {table} WHERE id = (SELECT id FROM files WHERE path = ?)"
            _, *values = connection.execute(query, [b"chair.off"]).fetchone()
            row = [99, *(b"chair copy.off" if value == b"chair.off" else value for value in values)]
            connection.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)
    original_bytes = database_path.read_bytes()
    report = duplicates(Index(database_path.parent))
    assert list_file_names(report.groups) == [["chair.off", "chair copy.off"]]
    assert report.unchecked == []
    assert database_path.read_bytes() == original_bytes


def test_missing_or_changed_file_is_excluded_despite_cached_results(library):
    index = index_library(library, {f"{name}.stl": make_part() for name in "abcd"})
    assert list_file_names(index.duplicates()) == [["a.stl", "b.stl", "c.stl", "d.stl"]]
    (library / "a.stl").unlink()
    status = (library / "b.stl").stat()
    write_mesh(library / "b.stl", make_part(handedness=-1))
    os.utime(library / "b.stl", ns=(status.st_atime_ns, status.st_mtime_ns))
    (library / "c.stl").touch()
    report = duplicates(index)
    assert list_file_names(report.groups) == [["c.stl", "d.stl"]]
    assert [error.cause for error in report.unchecked] == [
        "file is missing",
        "file has changed since it was indexed",
    ]

    def truncate_file_during_comparison(event):
        if event.stage == Stage.COMPARING:
            (library / "c.stl").write_bytes(b"")

    assert find_duplicates(index, progress=truncate_file_during_comparison).groups == []


def test_results_are_cached_by_content_and_version(library, monkeypatch):
    meshes = {"a.stl": make_part(), "b.ply": make_part(), "left.stl": make_part(handedness=-1)}
    index = index_library(library, meshes)
    groups, revision = index.duplicates(), index.get_revision()
    read_paths = record_file_reads(monkeypatch)
    assert (index.duplicates(), read_paths, index.get_revision()) == (groups, [], revision)
    assert len(index.duplicates(related=True)[0]) == 3

    def change_version(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA user_version = {compute_cache_version() + 1}")

    for invalidate in (change_version, lambda path: path.write_bytes(b"not a database" * 99)):
        invalidate(index.folder / CACHE_FILE_NAME)
        read_paths.clear()
        assert index.duplicates() == groups
        assert read_paths

    read_paths.clear()
    (library / "b.ply").rename(library / "renamed.ply")
    (library / "left.stl").unlink()
    assert list_file_names(index_library(library).duplicates()) == [["a.stl", "renamed.ply"]]
    assert read_paths == []
    with closing(sqlite3.connect(index.folder / CACHE_FILE_NAME)) as connection:
        assert connection.execute("SELECT count(*) FROM verdicts").fetchone() == (1,)


def test_changed_tolerances_invalidate_the_cache(library, monkeypatch):
    index = index_library(library, {"a.stl": make_part(), "b.ply": make_part()})
    groups = index.duplicates()
    read_paths = record_file_reads(monkeypatch)
    monkeypatch.setattr(comparison_cache, "compute_tolerances_fingerprint", lambda: "changed")
    assert index.duplicates() == groups
    assert read_paths


def test_stopped_run_caches_completed_comparisons(library, monkeypatch):
    index = index_library(library, {f"{name}.stl": make_part() for name in "abc"})
    stop, compared_pairs, find_relation = threading.Event(), [], grouping.find_relation

    def compare_and_stop(*surfaces, related):
        stop.set()
        compared_pairs.append(surfaces)
        return find_relation(*surfaces, related=related)

    monkeypatch.setattr(grouping, "find_relation", compare_and_stop)
    report = find_duplicates(index, stop=stop)
    assert (list_file_names(report.groups), report.stopped) == ([["a.stl", "b.stl"]], True)
    assert list_file_names(index.duplicates()) == [["a.stl", "b.stl", "c.stl"]]
    assert len(compared_pairs) == 2


def test_html_and_csv_reports_and_their_overwrite_protection(library, tmp_path):
    meshes = {"a.stl": make_part(), "b & 'c'.ply": make_part(segment_count=20)}
    index = index_library(library, meshes)
    command = "duplicates", "--index", index.folder
    html_path, csv_path = tmp_path / "page.html", tmp_path / "table.csv"
    for _ in range(2):  # the second run overwrites the generated reports
        output = invoke_cli(*command, "--html", html_path, "--csv", csv_path)
    retained, duplicate = csv.DictReader(csv_path.read_text().splitlines())
    assert (retained["relation"], retained["freeable"]) == ("keep", "0")
    assert duplicate["relation"] == "remeshed"
    assert (duplicate["freeable"], "can hide" in duplicate["notes"]) == ("0", True)
    assert 0.01 < float(duplicate["deviation"]) < 2.5 * (1 - np.cos(np.pi / 20)) * 1.05
    assert "Redundant copies: 0" in output and "Remeshed copies" in output
    assert "b &amp; &#39;c&#39;.ply" in html_path.read_text()
    assert "remeshed, deviation 0.0" in html_path.read_text()

    edited_path = tmp_path / "edited.csv"
    edited_path.write_bytes(csv_path.read_bytes().replace(b"notes", b"notes,my decision"))
    for flags, expected_text in (
        (["--csv", edited_path], "--force"),
        (["--html", library / "a.stl", "--force"], "is an input"),
        (["--csv", index.folder / "index.sqlite", "--force"], "is an input"),
        (["--csv", tmp_path / "report", "--html", tmp_path / "report"], "must differ"),
        (["--size-within", -1], "--size-within must be non-negative"),
    ):
        with pytest.raises(UserError) as raised:
            invoke_cli(*command, *flags)
        assert expected_text in raised.value.format(Interface.CLI)
    invoke_cli(*command, "--csv", edited_path, "--force")
    assert edited_path.read_bytes() == csv_path.read_bytes()


def test_plates_with_different_text_are_not_registered_in_pairs(library, monkeypatch):
    meshes = {f"{number}.stl": parts.make_name_plate(f"No {number}") for number in range(60, 74)}
    meshes["61 moved.ply"], meshes["66 coarse.stl"] = (
        meshes["61.stl"],
        parts.make_name_plate("No 66", 3),
    )
    meshes["69 mirrored.stl"] = meshes["69.stl"][0] * [-2, 2, 2], meshes["69.stl"][1]
    index = index_library(library, meshes)
    compared_pairs, find_relation = [], grouping.find_relation
    monkeypatch.setattr(
        grouping,
        "find_relation",
        lambda *pair, related: compared_pairs.append(pair) or find_relation(*pair, related=related),
    )
    groups = index.duplicates(related=True)
    assert [{member.path.name[:2] for member in g} for g in groups] == [{"61"}, {"66"}, {"69"}]
    assert len(compared_pairs) < len(meshes) / 2  # of 136 pairs
    read_paths = record_file_reads(monkeypatch)
    assert (index.duplicates(related=True), read_paths) == (groups, [])


def test_similar_groups_revisions_newest_first_and_none_is_freeable(library):
    meshes = {
        "v1.stl": make_part(parts.make_plate, hole_count=4),
        "v1 copy.stl": make_part(parts.make_plate, hole_count=4),
        "v2.stl": make_part(parts.make_plate, bore=6.4),
        "v2 copy.stl": make_part(parts.make_plate, bore=6.4),
        "v0.stl": make_part(parts.make_plate, hole_count=2),
        "bracket.stl": make_part(),
    }
    index = index_library(library, meshes)
    os.utime(library / "v2.stl", (2**32, 2**32))
    (group,) = invoke_cli("duplicates", "--index", index.folder, "--similar", "--json")
    summaries = {Path(m["path"]).stem: (m["relation"], m["freeable"] > 0) for m in group}
    assert summaries == {
        "v2": (None, False),
        "v2 copy": ("identical", True),
        **dict.fromkeys(["v0", "v1", "v1 copy"], ("similar", False)),
    }
    assert all(0.9 < member["overlap"] < 1 and member["deviation"] > 1.9 for member in group[2:])
    assert [len(group) for group in duplicates(index, similar=True, within=1e-9).groups] == []


def test_library_without_duplicates_has_no_groups(library):
    index = index_library(library, {"a.stl": make_part()})
    assert invoke_cli("duplicates", "--index", index.folder, "--json") == []


@pytest.mark.parametrize("any_size", [False, True])
def test_candidate_index_matches_brute_force_search(any_size):
    rng = np.random.default_rng(0)
    invariants = rng.lognormal(0, 0.035, (400, 9))
    invariants[:, :4] *= rng.choice([1, 25.4], (400, 1))
    units = rng.choice([np.nan, 0.001, 0.0254], 400)
    relative_errors = rng.random((400, 2)) * [0.05, 0.0005]
    points = compute_search_coordinates(invariants)
    differences = np.abs(points[:, None] - points)
    size_differences = points[:, None, 0] - points[:, 0]
    differences[..., 0] = np.abs(size_differences + np.nan_to_num(np.log(units[:, None] / units)))
    # A file that was read in millimeters also matches a file with no unit that is in inches.
    may_be_export = (units == 0.001)[:, None] & np.isnan(units)
    export_differences = np.where(may_be_export, np.abs(size_differences - np.log(25.4)), np.inf)
    differences[..., 0] = np.min([differences[..., 0], export_differences, export_differences.T], 0)
    distances = differences[..., int(any_size) :].max(axis=2) + np.eye(400)
    tolerances = compute_moment_tolerance(relative_errors[:, None], relative_errors)
    expected = distances <= np.minimum(CANDIDATE_RADIUS, tolerances)
    assert 100 < expected.sum() < 10_000

    candidate_index = CandidateIndex(invariants, units, any_size=any_size)
    rows_with_candidates = candidate_index.find_rows_with_candidates()
    assert set(rows_with_candidates) >= set(np.flatnonzero(expected.any(axis=1)))
    assert len(rows_with_candidates) < 400
    for row in range(400):
        actual_rows = candidate_index.find_candidates(row, relative_errors)
        assert actual_rows.tolist() == np.flatnonzero(expected[row]).tolist()
