"""Loading and validating datasets in each supported layout."""

import gzip
import os
import shutil
from collections import Counter

import h5py
import numpy as np
import pytest

from gluon_car import UserError, ViewSettings
from gluon_car.data.loader import load_dataset
from gluon_car.data.samples import collect_samples
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.data.shrec17_labels import Shrec17Label, read_labels
from gluon_car.data.validation import adapt_view_settings, validate_dataset
from gluon_car.data.view_cache import ViewCache
from tests.support.datasets import (
    SMALL_VIEW_SETTINGS,
    count_samples,
    load_split_dataset,
    write_view_images,
)
from tests.support.helpers import SHAPE_KINDS, write_dataset, write_shape


@pytest.mark.parametrize(
    "layout",
    [
        "{0}/{split}/{1}_{n}.off",
        "{split}/{0}/{1}_{n}.off",
        "{0}/{split}/{1}_{n}/model.OFF",
        "wrapper/{0}/{split}/{1}/{n}.off",
    ],
)
def test_each_layout_loads_and_ignores_non_shape_files(tmp_path, layout):
    write_dataset(tmp_path, layout)
    for shape in list(tmp_path.rglob("*.[oO][fF][fF]")):
        shape.with_name(f"._{shape.name}").write_bytes(b"\0\5\26\7")
        shape.with_suffix(".png").write_bytes(b"a preview")
    for directory in [tmp_path, *filter(os.path.isdir, tmp_path.rglob("*"))]:
        (directory / ".DS_Store").write_bytes(b"\0")
        (directory / "README.txt").write_text("Scanned in 2019, 2020, 2021.\nAsk before use.\n")
    write_shape(tmp_path / "__MACOSX" / "chair" / "train" / "a.off")
    shape_directory = next(tmp_path.rglob("[!.]*.png")).parent
    (shape_directory / "loop").symlink_to(tmp_path)
    dataset = load_split_dataset(tmp_path)
    assert count_samples(dataset) == {
        (category, split): count
        for category, _ in SHAPE_KINDS
        for split, count in (("train", 6), ("test", 4))
    }
    assert dataset.errors == []


def test_automatic_split_is_seeded_and_stratified(tmp_path):
    write_dataset(tmp_path, "{0}/{1}/{n}.off")
    dataset = load_split_dataset(tmp_path)
    assert Counter(sample.sublabel for sample in dataset.get_split("test")) == {
        "/".join(kind): 1 for kind in SHAPE_KINDS
    }
    assert load_split_dataset(tmp_path, level="subcategory").get_split("test") == dataset.get_split(
        "test"
    )
    assert load_split_dataset(tmp_path, split_seed=1).get_split("test") != dataset.get_split("test")
    with_validation = load_split_dataset(tmp_path, validation=0.25)
    assert with_validation.get_split("test") == dataset.get_split("test")
    assert (len(with_validation.get_split("train")), len(with_validation.get_split("val"))) == (
        18,
        6,
    )


@pytest.mark.parametrize(
    "layout", ["{0}/{split}/{1}{n}.off", "{split}/{0}/{1}{n}.off", "{0}/{1}{n}.off"]
)
def test_class_named_train_is_not_treated_as_split(tmp_path, layout):
    write_dataset(tmp_path, layout)
    for directory in list(tmp_path.rglob("bottle")):
        directory.rename(directory.with_name("train"))
    dataset = load_split_dataset(tmp_path)
    assert (dataset.get_classes(), dataset.errors) == (["airplane", "chair", "train"], [])
    assert count_samples(dataset)["train", "test"] == count_samples(dataset)["chair", "test"] > 0


def test_partially_split_dataset_raises_user_error(tmp_path):
    write_dataset(tmp_path, "{0}/{1}{n}.off")
    write_dataset(tmp_path, kinds=[("cup", "mug")])
    with pytest.raises(UserError, match="30 of 35 shapes are not in a train, val or test split"):
        load_split_dataset(tmp_path)


def test_textures_are_not_treated_as_views(tmp_path):
    shape = write_shape(tmp_path / "model.off")
    for directory in ("textures", "previews"):
        write_view_images(tmp_path / directory, "image{}.png", range(4))
    assert [sample.path for sample in collect_samples([tmp_path])] == [shape]


def test_level_and_classes_options_select_labels(dataset_directory):
    assert load_split_dataset(dataset_directory, level="subcategory").get_classes() == sorted(
        "/".join(kind) for kind in SHAPE_KINDS
    )
    assert load_split_dataset(dataset_directory, classes=("chair", "bottle")).get_classes() == [
        "bottle",
        "chair",
    ]
    with pytest.raises(UserError, match="has no class sofa"):
        load_split_dataset(dataset_directory, classes=("sofa",))


def test_validation_reports_all_errors_at_once(dataset_directory, tmp_path, capsys):
    root = shutil.copytree(dataset_directory, tmp_path / "data")
    (root / "chair/train/truncated.off").write_text("OFF\n5 5 0\n")
    (root / "bottle/test/page.obj").write_text("<html>")
    (root / "lamp/train").mkdir(parents=True)
    write_shape(root / "sofa/test/a.off", ("sofa", "corner"))
    shutil.copy(root / "chair/train/arm/chair_arm_0.off", root / "bottle/test/copy.off")
    with pytest.raises(UserError) as error:
        validate_dataset(
            load_split_dataset(root),
            ViewCache(SMALL_VIEW_SETTINGS),
            False,
            load_split_dataset(root).get_classes(),
        )
    for expected in (
        "4 errors",
        "truncated.off",
        "page.obj",
        "lamp: class directory contains no",
        "class sofa",
        "skip_bad=True",
    ):
        assert expected in str(error.value)
    assert "bottle/test/copy.off = chair/train/arm/chair_arm_0.off" in capsys.readouterr().err
    result = validate_dataset(
        load_split_dataset(root),
        ViewCache(SMALL_VIEW_SETTINGS),
        True,
        load_split_dataset(root).get_classes(),
    )
    assert (len(result.dataset.samples), len(result.skipped), len(result.identical)) == (31, 4, 1)


def test_modelnet_hdf5_layout_provides_labels_and_splits(tmp_path):
    (tmp_path / "shape_names.txt").write_text("bed\r\nchair\r\n")
    for name, labels in {"train0": [0, 1], "train1": [1], "test0": [1, 0]}.items():
        with h5py.File(tmp_path / f"ply_data_{name}.h5", "w") as file:
            file["data"] = np.random.default_rng(0).normal(size=(len(labels), 50, 3))
            file["label"] = np.array(labels, np.uint8)[:, None]
    dataset = load_split_dataset(tmp_path)
    assert count_samples(dataset) == {
        ("bed", "train"): 1,
        ("chair", "train"): 2,
        ("bed", "test"): 1,
        ("chair", "test"): 1,
    }
    assert adapt_view_settings(SMALL_VIEW_SETTINGS, dataset) == ViewSettings(
        3, 32, source="points", points=50
    )

    (tmp_path / "ply_data_test1.h5").write_bytes(b"truncated")
    with pytest.raises(UserError) as read_error:
        collect_samples([tmp_path / "ply_data_test1.h5"])[0].read_shape()
    assert list(map(str, load_split_dataset(tmp_path).errors)) == [str(read_error.value)]


SHREC17_CSV = """id,synsetId,subSynsetId,modelId,split
000001,02691156,02690373,é1,train
000020,03001627,03001627,b2,test
"""


@pytest.mark.parametrize(
    "csv_bytes",
    [
        SHREC17_CSV.encode(),
        SHREC17_CSV.replace("synsetId", "Synset ID")
        .replace("subSynsetId", "sub_synset_id")
        .encode(),
        SHREC17_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        SHREC17_CSV.replace(",", "\t").encode("utf-16"),
        ("Labels\n\n" + SHREC17_CSV.replace(",", ";") + ";;;;\n").encode("cp1252"),
        SHREC17_CSV.replace("0000", "").replace(",0", ", ").upper().encode(),
    ],
)
def test_shrec17_labels_are_independent_of_encoding_and_dialect(tmp_path, csv_bytes):
    (tmp_path / "all.csv.gz").write_bytes(gzip.compress(csv_bytes))
    assert read_labels(tmp_path / "all.csv.gz") == {
        "000001": Shrec17Label("02691156", "02690373", "train"),
        "000020": Shrec17Label("03001627", "03001627", "test"),
    }


def test_shrec17_layout_joins_files_to_labels_by_id(tmp_path, capsys):
    (tmp_path / "all.csv").write_text(SHREC17_CSV)
    for variant in ("normal", "perturbed"):
        for name in ("train_{}/000001.off", "test_{}/model_000020.off", "test_{}/000999.off"):
            write_shape(tmp_path / name.format(variant))
    loaded = [
        (sample.name, sample.sublabel, sample.split, sample.read_shape().up)
        for sample in load_split_dataset(tmp_path).samples
    ]
    assert loaded == [
        ("test_normal/model_000020.off", "03001627/03001627", "test", "y"),
        ("train_normal/000001.off", "02691156/02690373", "train", "y"),
    ]
    assert "Skipped 1 shapes that have no row" in capsys.readouterr().err
    assert (
        "perturbed"
        in load_dataset(DatasetSource(tmp_path, perturbed=True), Selection()).samples[0].name
    )
