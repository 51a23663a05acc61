"""Index updates after renames, deletions and unavailable directories."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gluon_car import Index, UserError, build_index
from gluon_car.base.messages import Option
from gluon_car.library.indexing import reconciliation, shape_features
from gluon_car.library.types import SourceFile
from gluon_car.shapes import read_colored_shape, read_shape
from tests.support.helpers import (
    invoke_cli,
    write_shape,
)


def test_different_library_raises_and_preserves_entries(
    indexed_library_copy, tmp_path, monkeypatch
):
    library, index_directory = indexed_library_copy
    entries = Index(index_directory).list_entries()
    (tmp_path / "empty").mkdir()
    for wrong_library in (tmp_path / "nonexistent", tmp_path / "empty"):
        with pytest.raises(UserError, match="check that it is mounted"):
            build_index(wrong_library, index_directory)
    monkeypatch.setattr(reconciliation, "_MAX_UNCONFIRMED_REMOVALS", 0)
    with pytest.raises(UserError, match="11 of the index's 14 files are not in") as raised:
        build_index(library / "chair", index_directory)
    assert raised.value.remediation.references == [Option("prune", True)]
    with pytest.raises(UserError, match="inside the library"):
        build_index(library, library / "index")
    assert Index(index_directory).list_entries() == entries


@pytest.mark.parametrize("failure", ["empty directory", "broken link", "empty library"])
def test_unavailable_files_are_missing_until_pruned(indexed_library_copy, tmp_path, failure):
    library, index_directory = indexed_library_copy
    index = Index(index_directory)
    entries = index.list_entries()
    mount, missing_count = (library, 14) if failure == "empty library" else (library / "lamp", 3)

    def unmount_directory():
        mount.rename(tmp_path / "drive")
        mount.symlink_to(tmp_path / "nonexistent") if failure == "broken link" else mount.mkdir()

    unmount_directory()
    report = invoke_cli("index", library, "--out", index_directory, "--json")
    assert (report["shapes"], report["missing"], report["removed"]) == (14, missing_count, 0)
    assert sum(entry.is_missing for entry in index.list_entries()) == missing_count
    mount.unlink() if mount.is_symlink() else mount.rmdir()
    (tmp_path / "drive").rename(mount)
    assert build_index(library, index_directory).described == 0
    assert index.list_entries() == entries

    unmount_directory()
    write_shape(library / "new.off", ("sofa", "corner"))
    result = build_index(library, index_directory)
    if failure != "empty library":  # a library with a new file is no longer empty
        assert (result.described, result.missing) == (1, missing_count)
    result = build_index(library, index_directory, prune=True)
    assert (result.shapes, result.missing) == (15 - missing_count, 0)


def test_entry_id_is_stable_across_renames_and_edits(indexed_library_copy, monkeypatch):
    library, index_directory = indexed_library_copy
    monkeypatch.setattr(reconciliation, "_MAX_UNCONFIRMED_REMOVALS", 0)
    index = Index(index_directory)

    def update_and_get_ids():
        build_index(library, index_directory)
        return {entry.name: entry.id for entry in index.list_entries()}

    original_ids = update_and_get_ids()
    (library / "moved").mkdir()
    for directory in {name.partition("/")[0] for name in original_ids if "/" in name}:
        (library / directory).rename(library / "moved" / directory)
    shutil.copy(library / "nut.off", library / "backup.off")
    write_shape(library / "nut.off", ("sofa", "corner"))
    cube_bytes = (library / "cube.off").read_bytes()
    (library / "cube.off").write_bytes(cube_bytes[:30])  # a save in progress
    assert "cube.off" not in update_and_get_ids()
    (library / "cube.off").write_bytes(cube_bytes)
    entry_ids = update_and_get_ids()
    assert entry_ids.pop("backup.off") not in original_ids.values()
    assert {name.removeprefix("moved/"): id_ for name, id_ in entry_ids.items()} == original_ids

    (library / "cube.off").unlink()
    update_and_get_ids()
    shutil.copy(library / "nut.off", library / "cube.off")
    assert update_and_get_ids()["cube.off"] not in original_ids.values()


@given(
    st.dictionaries(
        st.sampled_from(["x", "y", "a/x", "b/x", "a/b/x", "a/y"]), st.sampled_from("12")
    )
)
@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
def test_identical_files_keep_entry_ids_after_directory_rename(hashes):
    old, new = (
        [SourceFile(f"{directory}/{name}", sha256, [], None) for name, sha256 in hashes.items()]
        for directory in ("old", "new")
    )
    assert reconciliation.match_renames(old, new) == {f"old/{n}": f"new/{n}" for n in hashes}


@pytest.mark.parametrize("moment", ["before", "after"])
def test_file_replaced_during_update_gets_its_own_features(
    indexed_library_copy, monkeypatch, moment
):
    library, index_directory = indexed_library_copy
    path = write_shape(library / "new.off", ("sofa", "corner"))
    expected_face_count = len(read_shape(path).faces)

    def replace_file(at_moment):
        if at_moment == moment and not (library / "renamed.off").exists():
            path.rename(library / "renamed.off")
            shutil.copy(library / "cube.off", path)

    def read_during_replacement(*arguments):
        replace_file("before")
        shape = read_colored_shape(*arguments)
        replace_file("after")
        return shape

    monkeypatch.setattr(shape_features, "read_colored_shape", read_during_replacement)
    assert not build_index(library, index_directory).skipped
    face_counts = {entry.name: entry.face_count for entry in Index(index_directory).list_entries()}
    assert (face_counts["renamed.off"], face_counts["new.off"]) == (expected_face_count, 12)


@pytest.mark.parametrize("corruption", ["zeros", "broken symlinks"])
def test_unreadable_library_raises_and_preserves_entries(indexed_library_copy, corruption):
    library, index_directory = indexed_library_copy
    for path in sorted(library.rglob("*.off"))[1:]:
        path.unlink()
        if corruption == "zeros":
            path.write_bytes(bytes(99))
        else:
            path.symlink_to(library / "nonexistent")
    with pytest.raises(UserError, match=r"13 of the index's 14 files .* cannot be read"):
        build_index(library, index_directory)
    assert len(Index(index_directory)) == 14
    assert build_index(library, index_directory, prune=True).shapes == 1
