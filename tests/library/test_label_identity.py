"""Label tracking across copies, edits, renames, deletions and moves of the library."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gluon_car import Index, UserError, read_shape
from gluon_car.library.annotations import read_user_labels
from gluon_car.library.indexing.update import update_index
from gluon_car.server.services.shapes import NotFoundError, get_shape_key
from tests.support.labeled_library import LabeledLibrary
from tests.support.serving import snapshot_directory
from tests.support.writers import encode_off

INITIAL_LABELS = {"a.off": "chair", "b.off": "lamp"}


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_DATA", str(tmp_path / "data"))
    with closing(LabeledLibrary(tmp_path / "shapes/library")) as library:
        for seed, name in enumerate(("a.off", "b.off", "c.off")):
            library.write(name, seed)
        library.open()
        for name, label in INITIAL_LABELS.items():
            library.set_label(label, name)
        yield library


@pytest.mark.parametrize("rebuild_index", [False, True])
def test_edited_original_keeps_label_and_key_after_a_copy(library, rebuild_index):
    key = get_shape_key(library.get_entries()["a.off"])
    library.write("0 backup.off", 0)
    library.write("a.off")
    library.open(rebuild_index=rebuild_index)
    assert library.get_labels() == INITIAL_LABELS | {"0 backup.off": "chair"}
    assert library.repository.get_entry(key).name == "a.off"
    library.set_label("stool", "a.off")
    assert library.get_labels()["0 backup.off"] == "chair"


def test_unrelated_file_at_deleted_path_is_unlabeled_and_restored_file_is_labeled(library):
    key = get_shape_key(library.get_entries()["a.off"])
    (library.directory / "a.off").unlink()
    library.update()
    library.write("a.off")
    library.update()
    assert library.get_labels() == {"b.off": "lamp"}
    with pytest.raises(NotFoundError):
        library.repository.get_entry(key)
    for name in ("restored.off", "a.off"):
        library.write(name, 0)
        library.update()
        assert library.get_labels()[name] == "chair"


def test_undo_applies_to_edited_file_and_its_copy(library):
    library.write("b.off", 7)
    library.write("copy.off", 1)
    library.update()
    library.labels.undo_change()
    assert library.get_labels() == {"a.off": "chair"}
    assert list(library.labels.get_category_prompts()) == ["chair"]


def test_files_that_exchange_names_keep_their_labels(library):
    library.write("a.off", 1)
    library.write("b.off", 0)
    library.update()
    assert library.get_labels() == {"a.off": "lamp", "b.off": "chair"}


def test_keeper_inherits_label_of_deleted_copy_only_if_unlabeled(library):
    for seed, name in enumerate(("a.stl", "b.stl")):
        library.write(name, seed)
    library.update()
    library.index.duplicates()
    assert library.get_labels() == INITIAL_LABELS
    library.set_label("light", "b.stl")
    for name in INITIAL_LABELS:
        (library.directory / name).unlink()
    library.update()
    assert library.get_labels() == {"a.stl": "chair", "b.stl": "light"}


@pytest.mark.parametrize("should_detect", [False, True])
def test_mirror_image_does_not_inherit_label_of_deleted_file(library, should_detect):
    shape = read_shape(library.directory / "a.off")
    mirror_bytes = encode_off(shape.vertices * [-1, 1, 1], shape.faces[:, ::-1].tolist())
    (library.directory / "mirror.off").write_bytes(mirror_bytes)
    library.update()
    if should_detect:
        library.index.duplicates()
    (library.directory / "a.off").unlink()
    library.update()
    assert library.get_labels() == {"b.off": "lamp"}


def test_copy_that_was_edited_after_detection_inherits_no_label(library):
    library.write("a.stl", 0)
    library.update()
    library.index.duplicates()
    library.write("a.stl")
    (library.directory / "a.off").unlink()
    library.update()
    assert library.get_labels() == {"b.off": "lamp"}


def test_label_passes_to_a_copy_that_was_verified_while_the_server_was_stopped(library):
    library.close()
    library.write("a.stl", 0)
    for _ in range(2):  # the second detection runs after the deletion
        library.update_index()
        with Index(library.index_directory) as index:
            index.duplicates()
        (library.directory / "a.off").unlink(missing_ok=True)
    library.open()
    assert library.get_labels() == {"a.stl": "chair", "b.off": "lamp"}


def test_chained_renames_keep_their_labels_if_the_index_is_listed_during_the_update(library):
    for old_name, new_name in (("a.off", "old.off"), ("b.off", "a.off")):
        (library.directory / old_name).rename(library.directory / new_name)
    update_index(
        library.directory,
        library.index_directory,
        words=False,
        progress=lambda _: library.get_entries(),
    )
    assert library.get_labels() == {"old.off": "chair", "a.off": "lamp"}


def test_file_that_was_edited_in_a_renamed_directory_keeps_its_label(library):
    (library.directory / "kit").mkdir()
    for name in INITIAL_LABELS:
        (library.directory / name).rename(library.directory / "kit" / name)
    library.write("kit/a.off")
    library.update()
    assert library.get_labels() == {"kit/a.off": "chair", "kit/b.off": "lamp"}


def test_file_that_was_renamed_and_edited_elsewhere_keeps_its_label_after_a_move_back(library):
    first_directory = library.directory
    library.open(first_directory.rename(first_directory.with_name("moved")))
    (library.directory / "a.off").rename(library.directory / "d.off")
    library.update()
    library.write("d.off")
    library.update()
    library.open(library.directory.rename(first_directory))
    assert library.get_labels() == {"d.off": "chair", "b.off": "lamp"}


def test_library_moved_back_to_original_path_has_latest_labels(library):
    first_directory = library.directory
    library.open(first_directory.rename(first_directory.with_name("moved")))
    library.set_label("sofa", "a.off", "c.off")
    library.set_label(None, "b.off")
    library.open(library.directory.rename(first_directory))
    assert library.get_labels() == {"a.off": "sofa", "c.off": "sofa"}
    library.labels.undo_change()
    assert library.get_labels()["b.off"] == "lamp"


def test_labels_persist_when_old_directory_remains_or_relative_paths_change(library):
    first_directory = library.directory
    second_directory = first_directory.rename(first_directory.with_name("moved"))
    first_directory.mkdir()
    library.open(second_directory)
    assert library.get_labels() == INITIAL_LABELS
    new_parent = first_directory.parents[1] / "elsewhere"
    new_parent.mkdir()
    second_directory.rename(new_parent / "kit")
    library.open(new_parent)
    assert library.get_labels() == {"kit/a.off": "chair", "kit/b.off": "lamp"}


def test_copied_library_imports_labels_and_is_then_independent(library):
    original = library.directory
    library.open(shutil.copytree(original, original.with_name("copy")))
    assert library.get_labels() == INITIAL_LABELS
    library.set_label("sofa", "a.off")
    library.open(original)
    assert library.get_labels() == INITIAL_LABELS
    library.open(original.parent)
    assert library.get_labels() == {
        "copy/a.off": "sofa",
        "copy/b.off": "lamp",
        "library/a.off": "chair",
        "library/b.off": "lamp",
    }
    shutil.rmtree(original.with_name("copy"))
    library.open(original)
    assert library.get_labels() == INITIAL_LABELS


def test_parent_and_subdirectory_share_their_latest_labels(library):
    child = library.directory
    library.write("../outside.off")
    library.open(child.parent)
    library.set_label("chair", "library/b.off", "outside.off")
    library.open(child)
    assert library.get_labels() == {"a.off": "chair", "b.off": "chair"}
    library.labels.remove_category("chair")
    library.open(child.parent)
    assert library.get_labels() == {"outside.off": "chair"}
    assert "chair" in library.labels.get_category_prompts()


def test_unrelated_library_with_the_same_names_has_no_labels(library):
    shutil.rmtree(library.directory)
    library.directory = library.directory.with_name("other")
    for name in INITIAL_LABELS:
        library.write(name)
    library.open()
    assert not library.get_labels() and not library.labels.get_category_prompts()


def test_reading_labels_writes_nothing(library, tmp_path):
    data_snapshot = snapshot_directory(tmp_path / "data")
    entries = library.get_entries()
    expected = {entries[name].id: label for name, label in INITIAL_LABELS.items()}
    assert read_user_labels(library.index) == expected
    assert snapshot_directory(tmp_path / "data") == data_snapshot


def test_undo_by_step_id_succeeds_unless_a_later_step_conflicts(library):
    step_id = library.set_label("sofa", "a.off")
    later_id = library.set_label("sofa", "c.off")
    library.labels.undo_change(step_id)
    assert library.get_labels() == INITIAL_LABELS | {"c.off": "sofa"}
    assert "sofa" in library.labels.get_category_prompts()
    library.set_label("bed", "c.off")
    for invalid_id, message in ((step_id, "already undone"), (later_id, "same records")):
        with pytest.raises(UserError, match=message):
            library.labels.undo_change(invalid_id)


class ModelFile:
    """The expected state of one file, which keeps its identity when its name or seed changes."""

    def __init__(self, name, seed, label=None, has_copies=False):
        self.name, self.seed, self.label, self.has_copies = name, seed, label, has_copies


NAMES = [f"{directory}{stem}.off" for directory in ("", "kit/") for stem in "abcd"]
indices = st.integers(0, len(NAMES) - 1)


class LabelMachine(RuleBasedStateMachine):
    """A state machine that checks each file's label against a reference model after every step."""

    def __init__(self):
        super().__init__()
        self.temporary_directory, self.monkeypatch = (
            tempfile.TemporaryDirectory(),
            pytest.MonkeyPatch(),
        )
        self.root = Path(self.temporary_directory.name)
        self.monkeypatch.setenv("GLUON_CAR_DATA", str(self.root / "data"))
        self.library = LabeledLibrary(self.root / "0")
        self.files = [ModelFile(name, seed) for seed, name in enumerate(NAMES[:3])]
        self.deleted_files, self.undo_steps, self.last_seed = [], [], len(self.files)
        for file in self.files:
            self.library.write(file.name, file.seed)
        self.library.open()
        self.set_label(0, "chair")
        self.set_label(1, "lamp")

    def teardown(self):
        self.library.close()
        self.monkeypatch.undo()
        self.temporary_directory.cleanup()

    def select_file(self, index):
        return self.files[index % len(self.files)]

    def select_unused_name(self, index):
        names = [name for name in NAMES if all(file.name != name for file in self.files)]
        return names[index % len(names)]

    def generate_seed(self):
        self.last_seed += 1
        return self.last_seed

    def add_file(self, file):
        self.files.append(file)
        self.library.write(file.name, file.seed)
        self.library.update()

    def assert_and_record_labels(self, files, allowed_labels):
        """Assert that each of `files` has its previous label or one of `allowed_labels`."""
        labels = self.library.get_labels()
        for file in files:
            assert labels.get(file.name) in {file.label, *allowed_labels}
            file.label = labels.get(file.name)

    def list_copies(self, file):
        return [other for other in self.files if other.seed == file.seed and other is not file]

    def has_unused_name(self):
        return len(self.files) < len(NAMES)

    @rule(index=indices, label=st.sampled_from(["chair", "lamp", "", None]))
    def set_label(self, index, label):
        file = self.select_file(index)
        if self.library.set_label(label, file.name):
            self.undo_steps.append((file, file.label))
        file.label = label
        self.assert_and_record_labels(self.list_copies(file), [label])
        for deleted_file in self.deleted_files:
            deleted_file.is_label_known &= not deleted_file.has_copies

    @precondition(lambda self: self.undo_steps)
    @rule()
    def undo_label_change(self):
        file, old_label = self.undo_steps.pop()
        self.library.labels.undo_change()
        is_label_known = old_label is not None or not file.has_copies
        file.label = old_label
        # A copy follows the undo, and a file with no label can take that of a copy.
        copies = [f for f in self.files if f.has_copies and not (f is file and is_label_known)]
        self.assert_and_record_labels(
            copies if file.has_copies else [], ["chair", "lamp", "", None]
        )
        for deleted_file in self.deleted_files:
            deleted_file.is_label_known &= not deleted_file.has_copies

    @precondition(has_unused_name)
    @rule(index=indices, name_index=indices)
    def copy_file(self, index, name_index):
        file = self.select_file(index)
        labels = [other.label for other in self.list_copies(file) if other.label is not None]
        copy = ModelFile(self.select_unused_name(name_index), file.seed, file.label, True)
        file.has_copies = True
        self.add_file(copy)
        self.assert_and_record_labels([copy], labels)

    @precondition(has_unused_name)
    @rule(name_index=indices)
    def create_file(self, name_index):
        self.add_file(ModelFile(self.select_unused_name(name_index), self.generate_seed()))

    @rule(index=indices)
    def edit_file(self, index):
        file = self.select_file(index)
        file.seed = self.generate_seed()
        self.library.write(file.name, file.seed)
        self.library.update()

    @precondition(has_unused_name)
    @rule(index=indices, name_index=indices)
    def rename_file(self, index, name_index):
        file, name = self.select_file(index), self.select_unused_name(name_index)
        (self.library.directory / "kit").mkdir(exist_ok=True)
        (self.library.directory / file.name).rename(self.library.directory / name)
        file.name = name
        self.library.update()

    @precondition(lambda self: len(self.files) > 2)
    @rule(index=indices)
    def delete_file(self, index):
        self.files.remove(file := self.select_file(index))
        file.is_label_known = not self.list_copies(file)
        self.deleted_files.append(file)
        (self.library.directory / file.name).unlink()
        self.library.update()
        for copy in self.list_copies(file):
            copy.label = file.label if copy.label is None else copy.label

    @precondition(lambda self: self.deleted_files)
    @rule()
    def restore_file(self):
        if all(other.name != self.deleted_files[-1].name for other in self.files):
            self.add_file(file := self.deleted_files.pop())
            if not file.is_label_known:
                self.assert_and_record_labels(
                    [file, *self.list_copies(file)], ["chair", "lamp", "", None]
                )

    @rule(directory_name=st.sampled_from("012"))
    def move_library(self, directory_name):
        self.library.open(self.library.directory.rename(self.root / directory_name))

    @rule(rebuild_index=st.booleans())
    def reopen_library(self, rebuild_index):
        self.library.open(rebuild_index=rebuild_index)

    @invariant()
    def check_labels(self):
        expected = {file.name: file.label for file in self.files if file.label is not None}
        assert self.library.get_labels() == expected
        assert set(expected.values()) <= {"", *self.library.labels.get_category_prompts()}


TestLabelMachine = LabelMachine.TestCase
TestLabelMachine.settings = settings(
    max_examples=6,
    stateful_step_count=20,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking would take minutes
    suppress_health_check=list(HealthCheck),
)
pytest.mark.slow(TestLabelMachine)
