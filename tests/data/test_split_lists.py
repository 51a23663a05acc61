"""Splits that lists of shape names define."""

import pytest

from gluon_car import UserError
from gluon_car.data.loader import load_dataset
from gluon_car.data.selection import DatasetSource, Selection

NAMES = [f"{label}/{label}_{number}" for label in ("bed", "cup") for number in (1, 2, 3)]


def load_splits(root, lines_by_list, names=NAMES):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / f"{name}.off").write_text("OFF")
    for list_name, lines in lines_by_list.items():
        (root / list_name).write_text("\r\n".join(lines), "utf-8-sig")
    dataset = load_dataset(DatasetSource(root), Selection())
    return dataset.has_automatic_split, [sample.split for sample in dataset.samples]


@pytest.mark.parametrize(
    ("list_name", "line_format"),
    [
        ("modelnet40_{}.txt", "{stem}"),
        ("{}.txt", "{name}.off"),
        ("{}_list.TXT", "./data/{name}.npy 3"),
        ("{}set.txt", "{label}\\{stem}"),
    ],
)
def test_list_files_assign_splits(tmp_path, capsys, list_name, line_format):
    lines = [line_format.format(name=name, label=name[:3], stem=name[4:]) for name in NAMES]
    lists = {list_name.format("train"): lines[1:5], list_name.format("test"): lines[::5]}
    assert load_splits(tmp_path, lists) == (False, ["test", *["train"] * 4, "test"])
    assert "unsupported" not in capsys.readouterr().err


def test_largest_set_of_lists_applies_and_unlisted_shapes_are_skipped(tmp_path, capsys):
    lists = {
        "modelnet10_train.txt": ["bed_2"],
        "modelnet10_test.txt": ["bed_1"],
        "modelnet40_train.txt": ["bed_1", "cup_1", "cup_2"],
        "modelnet40_test.txt": ["bed_2", "cup_3"],
    }
    assert load_splits(tmp_path, lists)[1] == ["train", "test", "train", "train", "test"]
    assert "Skipped 1 shapes that are not listed" in capsys.readouterr().err


def test_unlisted_shapes_are_training_samples_without_train_list(tmp_path):
    assert load_splits(tmp_path, {"test.txt": ["cup_3"]})[1] == [*["train"] * 5, "test"]


def test_text_file_without_matching_shape_names_is_ignored(tmp_path):
    assert load_splits(tmp_path, {"test.txt": ["Printed on Monday"]}) == (True, ["train"] * 6)


def test_shape_in_two_splits_raises_user_error(tmp_path):
    with pytest.raises(UserError, match=r"listed in both test\.txt and train\.txt; .*class/name"):
        load_splits(tmp_path, {"train.txt": ["a"], "test.txt": ["a"]}, ["bed/a", "cup/a"])


def test_conflicting_list_sets_raise_user_error(tmp_path):
    with pytest.raises(UserError, match="define different splits"):
        load_splits(tmp_path, {"fold1_test.txt": ["bed_1"], "fold2_test.txt": ["bed_2"]})
