"""The migration of a `decisions.sqlite` that gluon-car 0.2.0 wrote."""

import lzma
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from gluon_car.library.annotations.location import STORE_FILE_NAME, get_state_directory
from tests.support.labeled_library import LabeledLibrary

STORED_DIRECTORY = Path(__file__).parent / "stored/1-annotations"
# What 0.2.0 showed. The three `a` files are byte-identical, and `edited.off` was labeled last.
RELEASED_LABELS = {
    "a.off": "chair",
    "a copy.off": "chair",
    "a twin.off": "chair",
    "edited.off": "lamp",
    "none.off": "",
}


@pytest.mark.parametrize("store_library_name", ["library", "former location"])
def test_every_label_keeper_and_undo_step_survives(tmp_path, monkeypatch, store_library_name):
    monkeypatch.setenv("GLUON_CAR_DATA", str(tmp_path / "data"))
    directory = shutil.copytree(STORED_DIRECTORY / "library", tmp_path / "library")
    store_path = get_state_directory(tmp_path / store_library_name) / STORE_FILE_NAME
    store_path.parent.mkdir(parents=True)
    store_path.write_bytes(lzma.decompress((STORED_DIRECTORY / "decisions.sqlite.xz").read_bytes()))
    with closing(LabeledLibrary(directory)) as library:
        library.open()
        assert library.get_labels() == RELEASED_LABELS
        assert library.labels.get_category_prompts() == {"chair": "a chair", "bed": "", "lamp": ""}
        keeper_id = library.repository.get_file_id(library.get_entries()["a copy.off"])
        assert list(library.repository.annotations.get_records("keeper")) == [keeper_id]

        library.write("a twin.off")
        shutil.copy(STORED_DIRECTORY / "deleted.off", directory)
        library.open()
        assert library.get_labels() == RELEASED_LABELS | {"deleted.off": "bed"}

        assert library.labels.undo_change().name == "label edited.off as lamp"
        assert "edited.off" not in library.get_labels()
        assert library.labels.undo_change().name == "edit seat"
        assert library.get_labels()["a twin.off"] == "seat"
