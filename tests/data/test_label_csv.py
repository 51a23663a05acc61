"""Labels from a CSV file with the columns path and label."""

import unicodedata
import zipfile

import pytest

from gluon_car import UserError
from gluon_car.base.atomic_write import write_csv
from gluon_car.data.relocation import relocate_paths
from tests.support.datasets import load_split_dataset
from tests.support.helpers import write_shape

EXPECTED_LABELS = {
    "a.off": "chair",
    "sub dir/b, c.off": "chair",
    "sub dir/d.off": "fauteuil à bras",
}
COMMA_CSV = 'path,label\na.off,chair\n"sub dir/b, c.off",chair\nsub dir/d.off,fauteuil à bras\n'
SEMICOLON_CSV = "path;label\na.off;chair\nsub dir/b, c.off;chair\nsub dir/d.off;fauteuil à bras\n"
CSV_VARIANTS = {
    "plain": COMMA_CSV.encode(),
    "excel": COMMA_CSV.replace("\n", "\r\n").replace("/", "\\").encode("utf-8-sig"),
    "windows 1252": SEMICOLON_CSV.encode("cp1252"),
    "unicode text": SEMICOLON_CSV.replace(";", "\t").encode("utf-16"),
    "title and empty rows": f"sep=;\nMy labels;\n;\n{SEMICOLON_CSV};\n\n".encode(),
    "no header": COMMA_CSV.partition("\n")[2].encode(),
    "column aliases": COMMA_CSV.replace("path,label", " File name ,Class").encode(),
    "whitespace": COMMA_CSV.replace(",chair", ", chair ", 1).replace("a.off", "./a.off").encode(),
    "mac": unicodedata.normalize("NFD", COMMA_CSV).replace("\n", "\r").encode(),
    "more columns": (
        "n,label,notes,path\n1,fauteuil à bras,,sub dir/d.off\n"
        '2,chair,"two\nlines",a.off\n3,chair,,"sub dir/b, c.off"\n3,chair,,a.off\n'
    ).encode(),
}


@pytest.fixture
def shape_directory(tmp_path):
    for seed, name in enumerate(EXPECTED_LABELS):
        write_shape(tmp_path / "shapes" / name, seed=seed)
    return tmp_path / "shapes"


def get_labels_by_name(dataset):
    return {sample.name: sample.label for sample in dataset.samples}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_labels_are_independent_of_encoding_and_dialect(shape_directory, tmp_path, variant):
    (tmp_path / "labels.csv").write_bytes(CSV_VARIANTS[variant])
    dataset = load_split_dataset(shape_directory, tmp_path / "labels.csv")
    assert (list(get_labels_by_name(dataset).items()), dataset.errors) == (
        list(EXPECTED_LABELS.items()),
        [],
    )


def test_exported_label_csv_loads_without_data_option(shape_directory, tmp_path, capsys):
    with zipfile.ZipFile(shape_directory / "kit.zip", "w") as archive:
        archive.write(shape_directory / "a.off", "parts/inner.off")
    write_shape(shape_directory / "=sum.off", seed=7)
    rows = [
        ("path", "label", "probability"),
        (str(shape_directory / "kit.zip/parts/inner.off"), "+5 V", 0.9),
        ("=sum.off", "@home", 0.8),
        (str(shape_directory / "a.off"), "", 0.1),
    ]
    write_csv(shape_directory / "labels.csv", rows)
    dataset = load_split_dataset(None, shape_directory / "labels.csv")
    assert get_labels_by_name(dataset) == {"=sum.off": "@home", "kit.zip/parts/inner.off": "+5 V"}
    assert all(len(sample.read_shape().faces) for sample in dataset.samples)
    assert "Skipped 1 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "spelling", ["Chair", "chair.", "ｃｈａｉｒ", "chair\u200b", "\x1b[32mchair"]
)
def test_label_spellings_are_merged_and_split_column_is_used(shape_directory, spelling):
    rows = zip(
        EXPECTED_LABELS, [spelling, "chair", "chair"], ["Train", "test", "validation"], strict=True
    )
    write_csv(shape_directory / "labels.csv", [("path", "label", "split"), *rows])
    labels_and_splits = [
        (sample.label, sample.split)
        for sample in load_split_dataset(shape_directory, shape_directory / "labels.csv").samples
    ]
    assert labels_and_splits == [("chair", "train"), ("chair", "test"), ("chair", "val")]


def test_missing_files_are_errors_and_unlisted_files_are_counted(shape_directory, capsys):
    (shape_directory / "labels.csv").write_text("path,label\na.off,chair\ngone.off,chair\n")
    (error,) = load_split_dataset(shape_directory, shape_directory / "labels.csv").errors
    assert "line 3" in str(error) and "gone.off" in str(error)
    assert "Skipped 2 shapes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.off,chair\na.off,bed\n", "line 3: a.off has a different label"),
        ("path,label\nelsewhere/a.off,chair\n", "pass that as data"),
        ("path,label\na.off,\nb.off, \u200b\n", "every label in .* is empty: the label column"),
        ("path,label\n", "has no rows"),
        ("name,colour\nx,red\n", "columns path and label"),
        ("", "columns path and label"),
        ("PK\3\4\0\0\0\0", "must be saved as CSV"),
    ],
)
def test_invalid_csv_raises_user_error(shape_directory, text, message):
    (shape_directory / "labels.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load_split_dataset(shape_directory, shape_directory / "labels.csv")


@pytest.mark.parametrize("old_root", ["/media/old disk/shapes/", "D:\\shapes\\"])
def test_stale_absolute_paths_are_relocated_to_data_directory(shape_directory, old_root):
    rows = [(old_root + name, label) for name, label in EXPECTED_LABELS.items()]
    write_csv(shape_directory / "old.csv", [("path", "label"), *rows, (f"{old_root}gone.off", "x")])
    dataset = load_split_dataset(shape_directory, shape_directory / "old.csv")
    assert get_labels_by_name(dataset) == EXPECTED_LABELS
    assert len(dataset.errors) == 1


def test_relocation_applies_one_prefix_substitution_to_all_paths():
    paths = ["/old/chair/0.off", "/old/chair/1.off", "/old/bed/0.off"]
    names = ["new/chair/0.off", "new/chair/1.off", "new/lamp/0.off", "0.off"]
    assert relocate_paths(paths, names) == dict(zip(paths[:2], names[:2], strict=True))
    assert not relocate_paths(paths[:2], ["lamp/0.off", "lamp/1.off"])
    with pytest.raises(UserError, match="two directories"):
        relocate_paths(paths[:1], ["a/chair/0.off", "b/chair/0.off"])
