"""Freeable files, keeper choices, export units, and recovery of the comparison cache."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gluon_car import compare, duplicates
from gluon_car.library.duplicates import DuplicateFlag, find_duplicates
from gluon_car.library.duplicates.comparison_cache import CACHE_FILE_NAME
from gluon_car.library.duplicates.reviews import KeeperChoices, find_reviewed_groups
from gluon_car.shapes.structures import make_mesh
from tests.library.test_duplicates import (
    get_members_by_name,
    index_library,
    list_file_names,
    make_part,
    write_3mf,
)
from tests.support import parts
from tests.support.mesh_variants import write_mesh


@pytest.fixture
def library(tmp_path):
    (path := tmp_path.resolve() / "library").mkdir()
    return path


@pytest.fixture(scope="module")
def mixed_index(tmp_path_factory):
    """Two sizes of one part, each with copies, and another part whose group sorts between them."""
    meshes = {
        **dict.fromkeys(["a.stl", "y.ply", "z.stl"], make_part(segment_count=20)),
        **dict.fromkeys(["m.stl", "n.stl", "o.stl"], make_part(parts.make_cube)),
        **dict.fromkeys(["big.stl", "big copy.stl"], make_part(segment_count=20, scale=2)),
    }
    return index_library(tmp_path_factory.mktemp("mixed").resolve() / "library", meshes)


@pytest.mark.parametrize(
    ("flipped_faces", "is_defect"), [(np.s_[:], False), (np.s_[3:4], True)], ids=["all", "one"]
)
def test_repaired_winding_is_retained_and_never_freeable(library, flipped_faces, is_defect):
    vertices, faces = make_part(parts.make_cube)
    flipped = faces.copy()
    flipped[flipped_faces] = faces[flipped_faces, ::-1]
    index = index_library(
        library, {"a.stl": (vertices, flipped), "repaired.stl": (vertices, faces)}
    )
    ((keeper, copy),) = duplicates(index).groups
    assert (keeper.path.name, bool(copy.freeable)) == ("repaired.stl", is_defect)
    ((_, repaired),) = find_duplicates(index, keep=[copy.id]).groups
    assert (repaired.marks, repaired.freeable) == ((DuplicateFlag.WINDING,), 0)


def test_referenced_layer_is_not_freeable(library):
    pytest.importorskip("pxr")
    vertices, faces = make_part(parts.make_cube)
    (library / "geometry.usda").write_text(
        f'#usda 1.0\n(defaultPrim = "part")\ndef Mesh "part" {{\n'
        f"point3f[] points = {list(map(tuple, vertices.tolist()))}\n"
        f"int[] faceVertexCounts = {[3] * len(faces)}\n"
        f"int[] faceVertexIndices = {faces.ravel().tolist()}\n}}\n"
    )
    shutil.copy(library / "geometry.usda", library / "b.usda")
    shutil.copy(library / "geometry.usda", library / "unused.usda")
    (library / "asset.usda").write_text('#usda 1.0\ndef "a" (payload = @geometry.usda@) {}\n')
    index = index_library(library)
    ids = {entry.name: entry.id for entry in index.list_entries()}
    for _ in range(2):  # the second run reads the references from the cache
        members = get_members_by_name(*find_duplicates(index, keep=[ids["b.usda"]]).groups)
        assert members["geometry.usda"].marks == (DuplicateFlag.REFERENCED,)
        assert members["unused.usda"].freeable


def test_unrecognized_content_is_not_freeable_under_any_keeper(library):
    points = np.random.default_rng(0).normal(size=(200, 3)).round(4)
    np.savetxt(library / "bare.xyz", points, "%.4f")
    table = np.c_[points, np.arange(200) % 7]
    np.savetxt(library / "labeled.csv", table, "%.4f", ",", header="x,y,z,label", comments="")
    index = index_library(library)
    ((keeper, copy),) = duplicates(index).groups
    assert (keeper.path.name, copy.freeable) == ("labeled.csv", copy.bytes)
    ((_, labeled),) = find_duplicates(index, keep=[copy.id]).groups
    assert (labeled.marks, labeled.freeable) == ((DuplicateFlag.UNVERIFIED,), 0)


@pytest.mark.parametrize(
    ("source_unit", "millimeters_per_export_unit", "expected_scale"),
    [(0.01, 1000, 1), (0.01, 10, 1), (1, 1000, 1), (1, 500, 2), (0.01, 1, 1), (0.001, 1000, 0.001)],
)
def test_relation_does_not_depend_on_conversion_to_millimeters(
    source_unit, millimeters_per_export_unit, expected_scale
):
    vertices, faces = make_part(parts.make_cube)
    converted = replace(make_mesh(vertices, faces), unit=0.001, source_unit=source_unit)
    export = make_mesh(vertices / millimeters_per_export_unit, faces)
    assert compare(converted, export).scale == pytest.approx(expected_scale)
    assert compare(export, converted).scale == pytest.approx(1 / expected_scale)


def test_export_with_no_unit_is_grouped_with_its_converted_source(library):
    mesh = make_part(parts.make_cube, scale=0.001)
    write_3mf(library / "a.3mf", mesh, "meter")
    write_mesh(library / "a.glb", mesh)
    write_mesh(library / "a.obj", mesh)
    index = index_library(library)
    for entry in index.list_entries():
        (group,) = find_duplicates(index, keep=[entry.id], size_within=0.01).groups
        assert [member.relation for member in group] == [None, "identical", "identical"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data(), related=st.booleans())
def test_keepers_change_neither_the_groups_nor_their_order(mixed_index, data, related):
    entry_ids = [entry.id for entry in mixed_index.list_entries()]
    keep = data.draw(st.lists(st.sampled_from(entry_ids), unique=True))
    suggested = find_duplicates(mixed_index, related=related).groups
    groups = find_duplicates(mixed_index, related=related, keep=keep).groups
    for group, suggested_group in zip(groups, suggested, strict=True):
        member_ids = {member.id for member in suggested_group}
        assert {member.id for member in group} == member_ids
        assert group[0].id == next((i for i in keep if i in member_ids), suggested_group[0].id)
        for member in group:
            is_copy = ("big" in member.path.name) == ("big" in group[0].path.name)
            is_spare = is_copy and member is not group[0] and member.id not in keep
            assert member.freeable == member.bytes * is_spare


def test_choice_among_related_files_replaces_only_the_choice_of_a_copy(mixed_index):
    entries, records = mixed_index.list_entries(), {}
    file_ids = {entry.id: entry.name for entry in entries}
    for name, related in (("big copy.stl", False), ("y.ply", False), ("z.stl", True)):
        keep = [entry.id for entry in entries if entry.name == name]
        groups = find_duplicates(mixed_index, related=related, keep=keep).groups
        members = next(group for group in groups if group[0].is_chosen)
        changes = KeeperChoices(entries, records, file_ids).create_keeper_changes(members)
        records |= {file_id: record for (_, file_id), record in changes.items()}
    groups = find_reviewed_groups(mixed_index, records, file_ids)
    assert [(group.keeper.path.name, group.is_reviewed) for group in groups] == [
        ("z.stl", True),
        ("m.stl", False),
        ("big copy.stl", True),
    ]


def test_group_is_unreviewed_unless_valid_records_cover_every_copy(mixed_index):
    entries = mixed_index.list_entries()
    file_ids = {entry.id: entry.name for entry in entries}
    changes = KeeperChoices(entries, {}, file_ids).create_retain_all_changes(
        mixed_index.duplicates()[0]
    )
    records = {file_id: record for (_, file_id), record in changes.items()}
    edited = records | {"z.stl": records["z.stl"] | {"sha256": "before an edit"}}
    migrated = {"a.stl": records["a.stl"] | {"members": None}}
    groups = [
        find_reviewed_groups(mixed_index, r, file_ids)[0] for r in (records, edited, migrated)
    ]
    assert [group.is_reviewed for group in groups] == [True, False, False]
    assert all(group.keeper.is_chosen for group in groups)


def test_original_directory_is_retained_before_its_copies(library):
    for directory in ("kit", "kit copy", "kit (1)"):
        write_mesh(library / directory / "a.stl", make_part(parts.make_cube))
    assert index_library(library).duplicates()[0][0].path == library / "kit/a.stl"


def test_missing_entry_is_in_no_group(mixed_index, monkeypatch):
    entries = [
        entry._replace(is_missing=entry.name == "a.stl") for entry in mixed_index.list_entries()
    ]
    monkeypatch.setattr(mixed_index, "list_entries", lambda: entries)
    report = find_duplicates(mixed_index, keep=[entry.id for entry in entries if entry.is_missing])
    assert ["y.ply", "z.stl"] in list_file_names(report.groups)
    assert report.unchecked == []


def test_corrupt_cache_page_does_not_change_the_result(mixed_index):
    path, expected = mixed_index.folder / CACHE_FILE_NAME, mixed_index.duplicates()
    content, rng = path.read_bytes(), np.random.default_rng(0)
    variants = [content.replace(b"identical", b"different"), content.replace(b"[", b"\xff")]
    for offset in range(100, len(content), 4096):
        start = max(offset - 100, 100)  # the file header stays valid
        variants.append(content[:start] + rng.bytes(3900) + content[start + 3900 :])
    for variant in variants:
        path.write_bytes(variant)
        assert mixed_index.duplicates() == mixed_index.duplicates() == expected
