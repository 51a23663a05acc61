"""Up-axis estimation and out-of-distribution detection in `classify`."""

from dataclasses import replace

import numpy as np
import pytest

from gluon_car import Model, read_shape, train
from gluon_car.evaluation import calibration
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from gluon_car.runtime.ood_detection import KnnOodDetector
from gluon_car.shapes import synthetic
from gluon_car.shapes.formats.off import write_off
from gluon_car.shapes.structures import attach_metadata
from tests.support.helpers import invoke_cli, write_shape


@pytest.fixture(scope="module")
def bundled_model():
    return Model("modelnet10")


def create_chair_with_up_axis(up):
    upright = synthetic.generate_shape("chair", "side", 0)
    return replace(upright, vertices=upright.vertices @ ROTATIONS_TO_Z_UP[up])


@pytest.mark.parametrize("up", ["z", "y", "x", "-z"])
def test_up_axis_is_estimated(bundled_model, up):
    prediction = bundled_model.classify(create_chair_with_up_axis(up))
    assert (prediction.label, prediction.up) == ("chair", up)


def test_unlikely_up_axes_are_skipped_unless_shape_is_out_of_distribution(
    bundled_model, monkeypatch
):
    detector, infer, trials = bundled_model._ood_detector, bundled_model.engine.infer, []
    monkeypatch.setattr(
        bundled_model.engine, "infer", lambda *args: trials.append(0) or infer(*args)
    )
    for threshold, expected_count in (-2, 1), (1, 6):
        trials.clear()
        strict_detector = replace(detector, median_score=1.1, threshold=threshold)
        monkeypatch.setattr(bundled_model, "_ood_detector", strict_detector)
        assert bundled_model.classify(create_chair_with_up_axis("z")).up == "z"
        assert len(trials) == expected_count


def test_explicit_or_declared_up_axis_is_used(bundled_model, tmp_path):
    (path := tmp_path / "chair.off").write_bytes(write_off(create_chair_with_up_axis("y")))
    assert invoke_cli("classify", path, "--json")[0]["up"] == "y"
    assert invoke_cli("classify", path, "--up", "z", "--json")[0]["up"] == "z"
    assert bundled_model.classify(attach_metadata(read_shape(path), "x")).up == "x"


@pytest.mark.parametrize("subcategory", [("lamp", "standing"), ("bottle", "flask")])
def test_non_furniture_is_labeled_unknown(subcategory, tmp_path):
    path = write_shape(tmp_path / "shape.off", subcategory)
    (row,) = invoke_cli("classify", path, "--json")
    assert row["label"] is None and len(row["candidates"]) == 3
    assert row["probability"] == max(candidate["probability"] for candidate in row["candidates"])
    assert "unknown" in invoke_cli("classify", path)


@pytest.mark.slow
def test_detector_is_fitted_in_the_calibrated_precision(
    trained_run, dataset_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration, "MAX_METRIC_LOSS", 1)
    monkeypatch.setattr(calibration, "_MIN_DESCRIPTOR_COSINE", 0)
    predict_dataset, precisions = calibration.predict_dataset, []

    def predict_and_record(classifier, *arguments):
        precisions.append(classifier.engine.precision)
        return predict_dataset(classifier, *arguments)

    monkeypatch.setattr(calibration, "predict_dataset", predict_and_record)
    result = train(data=dataset_directory, params=trained_run, recipe="refine", out=tmp_path)
    # The reference, the int8 trial, and the detector's descriptors
    assert precisions == ["float32", "int8", "int8"]
    assert result["test"]["precision"] == "float32"


def sample_clusters(rng, centers, class_size):
    labels = np.repeat(np.arange(len(centers)), class_size)
    return centers[labels] + rng.normal(0, 0.4, (len(labels), centers.shape[1])), labels


@pytest.mark.parametrize(("seed", "class_size"), [(0, 100), (1, 30), (2, 10)])
def test_detector_accepts_inliers_and_rejects_outliers(seed, class_size):
    rng = np.random.default_rng(seed)
    known_centers, unknown_centers = rng.normal(size=(2, 6, 256))
    detector = calibration.fit_ood_detector(*sample_clusters(rng, known_centers, class_size))
    loaded = KnnOodDetector.from_arrays(detector.to_arrays())
    inliers, outliers = (
        sample_clusters(rng, centers, 50)[0] for centers in (known_centers, unknown_centers)
    )
    np.testing.assert_allclose(
        loaded.compute_scores(inliers), detector.compute_scores(inliers), atol=0.005
    )
    assert (loaded.compute_scores(inliers) >= loaded.threshold).mean() >= 0.95
    assert (loaded.compute_scores(outliers) < loaded.threshold).mean() >= 0.95
