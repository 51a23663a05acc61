"""The cleanup's plan, its application and undo, and their behavior after a failure at any step."""

import errno
import itertools
import json
import os
import shutil
from contextlib import closing, contextmanager, suppress

import pytest
import trimesh
from click.testing import CliRunner

from gluon_car import UserError, cleanup
from gluon_car.cli import gluon_car
from gluon_car.library.cleanup import execution
from gluon_car.library.cleanup.journal import TRASH_DIRECTORY_NAME
from tests.support.labeled_library import LabeledLibrary
from tests.support.serving import snapshot_directory


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_DATA", str(tmp_path / "data"))
    with closing(LabeledLibrary(tmp_path / "library")) as library:
        monkeypatch.setattr(execution, "update_index", lambda *_, **__: library.update_index())
        yield library


def write_files(library, seeds_by_name):
    """Write a mesh or a text file for each item of `seeds_by_name`, and open `library`."""
    for name, seed in seeds_by_name.items():
        library.write(name, seed)
        if name.endswith(".md"):
            (library.directory / name).write_text(f"notes {seed}")
    library.open()


def write_gltf(path, buffer_name):
    """Write a box whose geometry is in the external file `buffer_name`."""
    files = trimesh.exchange.gltf.export_gltf(trimesh.creation.box([1, 2, 3]), merge_buffers=True)
    document = json.loads(files.pop("model.gltf"))
    document["buffers"][0]["uri"] = buffer_name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    path.with_name(buffer_name).write_bytes(*files.values())


def read_contents(directory):
    return {
        path.relative_to(directory).as_posix(): content
        for path, (content, _) in snapshot_directory(directory).items()
    }


def get_reasons(result):
    return {move.path: move.reason for move in result.moves}


def test_plan_selects_same_directory_and_copied_directory_files_without_writing(library, tmp_path):
    kit = {"a.off": 0, "b.off": 1, "readme.md": 0}
    write_files(
        library,
        {
            f"{directory}/{name}": seed
            for directory in ("kit", "kit_copy")
            for name, seed in kit.items()
        }
        | {"kit/a (1).off": 0}
        | {"other kit/a.off": 0, "other kit/e.off": 4, "solo/c.off": 2}  # has a part of its own
        | {"other notes/a.off": 0, "other notes/readme.md": 1}
        | {"other parent/a.off": 0, "other parent/sub/d.off": 3}
        | {"two sources/a.off": 0, "two sources/c.off": 2, "two sources/b.off": 1},
    )
    snapshot = snapshot_directory(library.directory)
    plan = cleanup(library.index_directory)
    assert get_reasons(plan) == {
        "kit/a (1).off": "same directory",
        "kit_copy/a.off": "copied directory",
        "kit_copy/b.off": "copied directory",
    }
    assert "other kit/a.off" in {file.path for file in plan.kept}
    assert snapshot_directory(library.directory) == snapshot


def test_reviewed_group_is_planned_until_a_copy_is_added(library):
    write_files(library, {"x/a.off": 0, "x/b.off": 1, "y/a.off": 0, "y/c.off": 2})
    assert not cleanup(library.index).moves
    entries = library.get_entries()
    file_ids = [library.repository.get_file_id(entries[name]) for name in ("y/a.off", "x/a.off")]
    record = {"sha256": entries["y/a.off"].sha256, "members": file_ids, "time": 1}
    library.repository.annotations.apply_changes({("keeper", file_ids[0]): record})
    assert get_reasons(cleanup(library.index)) == {"x/a.off": "reviewed"}
    write_files(library, {"z/a.off": 0, "z/d.off": 3})
    assert not cleanup(library.index).moves


def test_apply_propagates_labels_and_undo_restores_bytes_and_labels(library):
    write_files(library, {"a.off": 0, "a copy.stl": 0, "b.off": 1, "b copy.off": 1})
    for label, name in (("chair", "a copy.stl"), ("lamp", "b.off"), ("light", "b copy.off")):
        library.set_label(label, name)
    snapshot, labels = snapshot_directory(library.directory), library.get_labels()

    def run_command(flag):
        arguments = ["cleanup", "--index", str(library.index_directory), flag, "--json"]
        return json.loads(CliRunner().invoke(gluon_car, arguments, catch_exceptions=False).stdout)

    assert len(run_command("--apply")["moves"]) == 2
    assert (library.directory / TRASH_DIRECTORY_NAME / "1").stat().st_mode & 0o077 == 0
    library.update()
    assert library.get_labels() == {"a.off": "chair", "b.off": "lamp"}
    assert library.get_entries().keys() == {"a.off", "b.off"}
    assert len(run_command("--undo")["moves"]) == 2
    assert snapshot_directory(library.directory) == snapshot
    assert library.get_labels() == labels
    assert not (library.directory / TRASH_DIRECTORY_NAME).exists()
    with pytest.raises(UserError, match="no cleanup to undo"):
        cleanup(library.index, undo=True)


@pytest.mark.parametrize("changed_name", ["a.off", "a copy.off"])
def test_file_is_not_moved_if_it_or_its_keeper_changes_after_planning(
    library, monkeypatch, changed_name
):
    write_files(library, {"a.off": 0, "a copy.off": 0})
    write_journal = execution.Journal.write_file

    def edit_file_and_write_journal(journal):
        library.write(changed_name, 1)
        write_journal(journal)

    monkeypatch.setattr(execution.Journal, "write_file", edit_file_and_write_journal)
    result = cleanup(library.index, apply=True)
    assert not result.moves and "has changed" in result.failed[0].cause
    assert read_contents(library.directory).keys() == {"a.off", "a copy.off"}


def test_file_is_not_moved_if_its_material_changes_after_planning(library, monkeypatch):
    for directory in ("kit", "kit_copy"):
        (path := library.directory / directory).mkdir(parents=True)
        (path / "box.obj").write_text(
            "mtllib box.mtl\n" + trimesh.creation.box().export(file_type="obj")
        )
        (path / "box.mtl").write_text("newmtl paint\nKd 1 0 0\n")
    library.open()
    write_journal = execution.Journal.write_file

    def edit_material_and_write_journal(journal):
        (library.directory / "kit/box.mtl").write_text("newmtl paint\nKd 0 1 0\n")
        write_journal(journal)

    monkeypatch.setattr(execution.Journal, "write_file", edit_material_and_write_journal)
    result = cleanup(library.index, apply=True)
    assert [file.path for file in result.failed] == ["kit_copy/box.obj", "kit_copy/box.mtl"]


def test_undo_overwrites_nothing_and_can_be_repeated_after_the_library_moves(library):
    write_files(library, {"a.off": 0, "a copy.off": 0})
    contents = read_contents(library.directory)
    cleanup(library.index, apply=True)
    library.open(library.directory.rename(library.directory.with_name("moved")))
    (new_path := library.directory / "a copy.off").write_text("new work")
    assert [file.path for file in cleanup(library.index, undo=True).failed] == ["a copy.off"]
    assert new_path.read_text() == "new work"
    new_path.unlink()
    assert not cleanup(library.index, undo=True).failed
    assert read_contents(library.directory) == contents


def test_only_copy_of_a_texture_is_not_moved(library):
    library.directory.mkdir()
    box = trimesh.creation.box([1, 2, 3])
    box.export(library.directory / "box.stl")
    (library.directory / "box copy.obj").write_text("mtllib box.mtl\n" + box.export(None, "obj"))
    (library.directory / "box.mtl").write_text("newmtl wood\nmap_Kd wood.png\n")
    (library.directory / "wood.png").write_bytes(b"texture")
    library.open()
    assert get_reasons(cleanup(library.index)) == {"box copy.obj": "same directory"}


def test_dependency_is_moved_only_without_remaining_referrers(library):
    for directory in ("kit", "kit_copy"):
        write_gltf(library.directory / directory / "box.gltf", "box.bin")
    shutil.copy(library.directory / "kit/box.gltf", library.directory / "kit/box (1).gltf")
    library.open()
    expected = {"kit/box (1).gltf": "same directory", "kit_copy/box.gltf": "copied directory"}
    assert get_reasons(cleanup(library.index)) == expected | {"kit_copy/box.bin": "dependency"}
    unindexed_text = (library.directory / "kit/box.gltf").read_text()
    (library.directory / "new.gltf").write_text(
        unindexed_text.replace("box.bin", "kit_copy/box.bin")
    )
    assert get_reasons(cleanup(library.index)) == expected


class ProcessKilled(BaseException):
    """Simulates SIGKILL: every later write also fails, so no exception handler can write."""


@contextmanager
def inject_failures_from_step(library, step_index, error):
    """Raise `error` from each write, starting at `step_index`. Yield the list of writes."""
    writes = []

    def inject_failure(owner, name, is_write):
        function = getattr(owner, name)

        def call_function(*arguments, **keywords):
            if is_write(*arguments):
                writes.append(name)
                if len(writes) > step_index:
                    raise error
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call_function)

    def is_in_library(path, *_):
        return str(path).startswith(str(library.directory))

    with pytest.MonkeyPatch.context() as monkeypatch, suppress(ProcessKilled, UserError):
        inject_failure(
            os, "mkdir", lambda path, *_: is_in_library(path) and can_create_directory(path)
        )
        for name in ("rename", "replace", "rmdir", "unlink"):
            inject_failure(os, name, lambda path, *_: is_in_library(path) and os.path.lexists(path))
        inject_failure(execution, "remove_entries", lambda *_: True)
        inject_failure(execution, "propagate_labels", lambda *_: True)
        inject_failure(execution, "revert_label_propagation", lambda *_: True)
        yield writes


def can_create_directory(path):
    return path.parent.is_dir() and not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    [ProcessKilled(), OSError(errno.ENOSPC, "No space left on device")],
    ids=["kill", "full"],
)
def test_failure_at_every_step_leaves_each_file_in_library_or_trash(library, error):
    for directory in ("kit", "kit_copy"):
        write_gltf(library.directory / directory / "box.gltf", "box.bin")
    write_files(library, {"a.off": 0, "a copy.stl": 0})
    library.set_label("chair", "a copy.stl")
    contents = read_contents(library.directory)

    def list_untrashed_names():
        """Return the untrashed names. Assert that each file is intact, in the library or trash."""
        found = [
            (name.rpartition("/files/")[2], content)
            for name, content in read_contents(library.directory).items()
            if "/files/" in name or not name.startswith(TRASH_DIRECTORY_NAME)
        ]
        assert sorted(found) == sorted(contents.items())
        return {name for name in contents if (library.directory / name).exists()}

    def undo_and_check_files():
        with suppress(UserError):  # there is nothing to undo before the journal exists
            cleanup(library.index, undo=True)
        library.update()
        assert list_untrashed_names() == contents.keys()
        assert library.get_labels() == {"a copy.stl": "chair"}

    for step_index in itertools.count():
        write_counts = []
        for continues in (False, True):
            with inject_failures_from_step(library, step_index, error) as writes:
                cleanup(library.index, apply=True)
            list_untrashed_names()
            write_counts.append(len(writes))
            if continues:
                cleanup(library.index, apply=True)
                assert list_untrashed_names() == {"a.off", "kit/box.gltf", "kit/box.bin"}
                assert library.get_labels() == {"a.off": "chair"}
                with inject_failures_from_step(library, step_index, error) as writes:
                    cleanup(library.index, undo=True)
                list_untrashed_names()
                write_counts.append(len(writes))
            undo_and_check_files()
            shutil.rmtree(library.directory / TRASH_DIRECTORY_NAME, ignore_errors=True)
        if max(write_counts) <= step_index:
            break
    assert step_index >= 11  # the number of writes, which shows that the injection reaches them
