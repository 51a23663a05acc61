"""Training with the default recipe on a custom dataset, and evaluating the result."""

import contextlib
import csv
import io
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from gluon_car import Model, UserError, evaluate, retrieval, train
from gluon_car.base.atomic_write import write_csv
from gluon_car.runtime.ood_detection import KnnOodDetector
from gluon_car.training.duration_estimation import Workload
from gluon_car.training.result import TrainingResult
from tests.support.helpers import format_cli_flags, invoke_cli, write_dataset, write_shape

SMALL_MODEL_OPTIONS = {
    "model": "baseline", "views": 2, "image_size": 32, "imagenet": "none", "calibrate": False,
}  # fmt: skip


class CustomRun(NamedTuple):
    dataset_directory: Path
    run_directory: Path
    result: TrainingResult
    stderr: str


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory):
    """A two-epoch run of `train --data .` on a dataset with no split directories."""
    directory = write_dataset(tmp_path_factory.mktemp("custom") / "shapes", "{0}/{1}_{n}.off")
    (directory / "chair/native.sldprt").write_bytes(b"\0")
    with (
        contextlib.chdir(directory),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Workload, "choose_epoch_count", lambda _: 2)
        result = train(data=".", **SMALL_MODEL_OPTIONS)
    return CustomRun(directory, directory / result.run, result, stderr.getvalue())


def test_auto_recipe_reports_its_settings_and_unsupported_files(custom_run):
    stderr = custom_run.stderr
    assert custom_run.result.run == "runs/shapes-baseline-2v-auto"
    assert "Recipe auto, for 24 training shapes: 2 epochs, on 2 cropped geometry views" in stderr
    assert "Expect about a minute" in stderr
    assert "Skipped 1 unsupported file: 1 .sldprt" in stderr and "export STEP or STL" in stderr


def test_rerun_reuses_run_although_auto_recipe_would_choose_other_epoch_count(custom_run):
    with contextlib.chdir(custom_run.dataset_directory):
        assert train(data=".", **SMALL_MODEL_OPTIONS) == custom_run.result


def test_run_stores_split_csv_and_ood_references(custom_run):
    dataset_directory, run_directory, result, _ = custom_run
    rows = list(csv.DictReader((run_directory / "split.csv").read_text().splitlines()))
    listed_paths = {dataset_directory / row["path"] for row in rows}
    assert listed_paths == set(dataset_directory.glob("*/*.off"))
    assert sum(row["split"] == "test" for row in rows) == result.test.shapes == 6
    ood_detector = KnnOodDetector.from_arrays(Model(run_directory).stored_model.extras)
    assert len(ood_detector.references) == 24


def test_renamed_training_shapes_are_excluded_from_test_split(custom_run, tmp_path):
    dataset_directory, run_directory, result, _ = custom_run
    dataset_copy = shutil.copytree(
        dataset_directory, tmp_path / "renamed", ignore=shutil.ignore_patterns("runs")
    )
    for index, path in enumerate(sorted(dataset_copy.rglob("*.off"), reverse=True)):
        path.rename(path.with_name(f"{index}.off"))
    report = evaluate(run_directory, dataset_copy)
    assert (report.shapes, report.twins, report.accuracy) == (6, 0, result.test.accuracy)
    write_shape(dataset_copy / "chair/new.off", seed=50)
    assert evaluate(run_directory, dataset_copy).shapes == 7
    stdout = invoke_cli(
        "evaluate", "--params", run_directory, "--data", dataset_copy, "--split", "all"
    )
    assert "24 of these 31 are training shapes or their near-duplicates" in stdout


@pytest.mark.slow
def test_empty_test_split_is_reported_and_model_is_usable(tmp_path):
    labels_path, run_directory = tmp_path / "labels.csv", tmp_path / "run"
    kinds = {"a.off": ("chair", "arm"), "b.off": ("cup", "mug")}
    rows = [(str(write_shape(tmp_path / name, kind)), kind[0]) for name, kind in kinds.items()]
    write_csv(labels_path, [("path", "label"), *rows])
    options = SMALL_MODEL_OPTIONS | {"labels": labels_path, "epochs": 1, "out": run_directory}
    stdout = invoke_cli("train", *format_cli_flags(options))
    assert "The test split is empty" in stdout and "classify" in stdout
    assert "accuracy" not in stdout and "evaluate" not in stdout
    assert train(**options)["test"]["accuracy"] is None
    assert Model(run_directory).classify(tmp_path / "a.off").label in ("chair", "cup")
    with pytest.raises(UserError, match="nothing is left to test on"):
        evaluate(run_directory, labels=labels_path)


@pytest.mark.parametrize(
    ("command", "filename"),
    [(evaluate, "scores.json"), (evaluate, "confusion.png"), (retrieval, "pr_micro.csv")],
)
def test_report_does_not_overwrite_user_file(custom_run, tmp_path, command, filename):
    (tmp_path / filename).write_text('{"accuracy": "my own notes"}')
    with pytest.raises(UserError, match=f"{filename} exists.*force=True"):
        command(custom_run.run_directory, custom_run.dataset_directory, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [filename]


def test_report_overwrites_only_output_of_same_command(custom_run, tmp_path):
    dataset_directory, run_directory, _, _ = custom_run
    (tmp_path / "scores.json").write_text("[]")
    for force in (True, False):
        report = evaluate(run_directory, dataset_directory, out=tmp_path, force=force)
    assert json.loads((tmp_path / "scores.json").read_text()) == report.to_json()
    with pytest.raises(UserError, match=r"scores\.json exists"):
        retrieval(run_directory, dataset_directory, out=tmp_path)


def test_train_does_not_overwrite_inputs_or_unrelated_settings(custom_run, tmp_path):
    dataset_directory, run_directory, _, _ = custom_run
    (tmp_path / "settings.json").write_text('{"settings": {"theme": "dark"}}')
    with pytest.raises(UserError, match="contains other files"):
        train(data=dataset_directory, out=tmp_path, **SMALL_MODEL_OPTIONS)
    with pytest.raises(UserError, match="is an input of this command"):
        train(data=dataset_directory, params=run_directory, out=run_directory, force=True)


def test_against_compares_mean_metrics_of_both_model_groups(
    trained_run, single_process_run, dataset_directory
):
    arguments = [
        "evaluate",
        "--data",
        dataset_directory,
        "--engine",
        "gluon",
        "--params",
        trained_run,
    ]
    comparison = invoke_cli(
        *arguments, "--params", single_process_run, "--against", single_process_run, "--json"
    )["comparison"]
    results = [
        json.loads((run_directory / "result.json").read_text())
        for run_directory in (trained_run, single_process_run)
    ]
    for metric in ("accuracy", "map"):
        expected_values = [result["test"][metric] for result in results]
        assert comparison[metric]["params"] == pytest.approx(expected_values, abs=0.01)
        difference = comparison[metric]["difference"]
        assert difference == pytest.approx((expected_values[0] - expected_values[1]) / 2, abs=0.01)
        lower_bound, upper_bound = comparison[metric]["interval"]
        assert lower_bound < difference < upper_bound
    stdout = invoke_cli(*arguments, "--against", trained_run)
    assert re.search(r"mAP .* \+0.00 +\+0.00 to \+0.00", stdout)
