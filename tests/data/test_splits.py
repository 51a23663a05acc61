"""Near-duplicate detection, and splits that prevent leakage."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest

from gluon_car import UserError
from gluon_car.data import splits
from gluon_car.data.loader import load_dataset
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.data.signatures import compute_shape_signature
from gluon_car.data.splits import TrainingSignatures
from gluon_car.shapes import PointCloud, read_shape, synthetic
from tests.support import writers
from tests.support.datasets import count_samples, load_split_dataset
from tests.support.helpers import create_random_rotation, write_dataset, write_shape

UNSPLIT_LAYOUT = "{0}/{1}_{n}.off"


def compute_signature_distance(first, second):
    return np.abs(compute_shape_signature(first) - compute_shape_signature(second)).max()


def subdivide_faces(mesh):
    """Return `mesh` with each face subdivided into four, which preserves its surface."""
    face_vertices = mesh.vertices[mesh.faces]
    points = np.concatenate(
        [face_vertices, (face_vertices + np.roll(face_vertices, -1, axis=1)) / 2], axis=1
    )
    pattern = np.array([[0, 3, 5], [3, 1, 4], [5, 4, 2], [3, 4, 5]])
    faces = (pattern + 6 * np.arange(len(points))[:, None, None]).reshape(-1, 3)
    return replace(mesh, vertices=points.reshape(-1, 3), faces=faces.astype(np.int32))


@pytest.mark.parametrize("kind", synthetic.SUBCATEGORIES, ids="-".join)
def test_transformed_subdivided_or_stretched_shape_is_near_duplicate(kind):
    rng, mesh = (
        np.random.default_rng(synthetic.SUBCATEGORIES.index(kind)),
        synthetic.generate_shape(*kind, 0),
    )
    assert compute_signature_distance(mesh, subdivide_faces(mesh)) < 1e-6
    for stretch in 1 + 0.01 * np.concatenate([np.eye(3), -np.eye(3), [[1, -1, 0]]]):
        transformed = (mesh.vertices * stretch) @ create_random_rotation(rng) * 25.4 + rng.normal(
            0, 1e3, 3
        )
        assert compute_signature_distance(mesh, replace(mesh, vertices=transformed)) < 1
        assert (
            compute_signature_distance(
                PointCloud(mesh.vertices), PointCloud(rng.permutation(transformed))
            )
            < 1
        )


def test_distinct_shapes_of_one_subcategory_are_not_near_duplicates():
    for kind in (("chair", "arm"), ("airplane", "biplane"), ("lamp", "jointed")):
        shapes = [synthetic.generate_shape(*kind, seed) for seed in range(6)]
        assert (
            min(compute_signature_distance(*pair) for pair in itertools.combinations(shapes, 2)) > 1
        )


def write_near_duplicate(path, duplicate_path):
    mesh = read_shape(path)
    duplicate_path.write_bytes(writers.encode_binary_stl(mesh.vertices * [1.01, 1, 1], mesh.faces))


def test_near_duplicates_are_assigned_to_same_split(tmp_path):
    originals = sorted(write_dataset(tmp_path, UNSPLIT_LAYOUT).rglob("*.off"))
    pairs = {path: path.with_name(f"copy {index}.stl") for index, path in enumerate(originals)}
    for pair in pairs.items():
        write_near_duplicate(*pair)
    for seed in range(5):
        dataset = load_split_dataset(tmp_path, split_seed=seed, validation=0.25)
        splits_by_path = {sample.path: sample.split for sample in dataset.samples}
        assert all(
            splits_by_path[path] == splits_by_path[duplicate_path]
            for path, duplicate_path in pairs.items()
        )
        assert [len(dataset.get_split(name)) for name in ("train", "val", "test")] == [36, 12, 12]
        assert splits.find_split_leakage(dataset) == []


def test_near_duplicates_in_different_classes_are_assigned_to_same_split(tmp_path):
    for path in list(write_dataset(tmp_path, UNSPLIT_LAYOUT).glob("chair/*")):
        write_near_duplicate(path, tmp_path / "bottle" / f"{path.stem}.stl")
    dataset = load_split_dataset(tmp_path)
    assert splits.find_split_leakage(dataset) == []
    assert {sample.label for sample in dataset.get_split("test")} == set(dataset.get_classes())


def test_explicit_split_is_kept_and_its_leakage_is_reported(dataset_directory, tmp_path):
    root = shutil.copytree(dataset_directory, tmp_path / "data")
    write_near_duplicate(root / "chair/train/arm/chair_arm_0.off", root / "chair/test/new.stl")
    dataset = load_split_dataset(root)
    assert count_samples(dataset)["chair", "test"] == 5
    assert splits.find_split_leakage(dataset) == [
        ["chair/test/new.stl", "chair/train/arm/chair_arm_0.off"]
    ]


def test_class_with_fewer_than_ten_samples_has_no_test_samples(tmp_path):
    next(write_dataset(tmp_path, UNSPLIT_LAYOUT).glob("chair/*")).unlink()
    counts = count_samples(load_split_dataset(tmp_path))
    assert (counts["chair", "test"], counts["bottle", "test"]) == (0, 2)


def test_fine_tuning_never_holds_out_pretraining_samples(tmp_path):
    write_dataset(tmp_path, UNSPLIT_LAYOUT)
    first = load_split_dataset(tmp_path)
    other_seed = load_dataset(DatasetSource(tmp_path), Selection(split_seed=1))
    assert splits.split_by_geometry(other_seed).get_split("test") != first.get_split("test")
    fine_tuning_dataset = splits.split_by_geometry(
        other_seed, TrainingSignatures.from_dataset(first)
    )
    assert fine_tuning_dataset.get_split("test") == first.get_split("test")


def test_run_directory_inside_dataset_is_not_treated_as_class(tmp_path):
    write_dataset(tmp_path, UNSPLIT_LAYOUT)
    for name in ("runs/a/split.csv", "runs/a/settings.json", "mine/model.safetensors"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1,2,3\n" * 20)
    (tmp_path / "runs/failed validation").mkdir()
    (tmp_path / "next").mkdir()
    dataset = load_dataset(DatasetSource(tmp_path), Selection(), output_directory=tmp_path / "next")
    assert (dataset.get_classes(), dataset.errors) == (["airplane", "bottle", "chair"], [])


def test_class_named_runs_is_loaded(tmp_path):
    write_shape(write_dataset(tmp_path, UNSPLIT_LAYOUT) / "runs/a.off", seed=9)
    assert "runs" in load_split_dataset(tmp_path).get_classes()


def test_class_with_only_test_samples_raises_user_error(dataset_directory, tmp_path):
    from gluon_car import train

    root = shutil.copytree(dataset_directory, tmp_path / "data")
    shutil.rmtree(root / "chair/train")
    with pytest.raises(UserError, match="class chair: it has held-out shapes and no training"):
        train(data=root, views=3, image_size=32, imagenet="none", out=tmp_path / "run")
    shutil.rmtree(root / "bottle/train")
    with pytest.raises(UserError, match="bottle, chair: held-out shapes and no training shapes"):
        train(data=root, imagenet="none", out=tmp_path / "run")
