"""Reproducing tables: controlled conditions, paired comparisons and reuse of runs."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gluon_car import UserError, reproduce
from gluon_car.evaluation.confidence_intervals import PerSampleScores
from gluon_car.experiments.conditions import ControlledConditions, choose_conditions
from gluon_car.experiments.summary import summarize_rows
from gluon_car.experiments.tables import RowSpec, TableSpec, load_tables
from gluon_car.training import memory_estimation
from tests.support.helpers import format_cli_flags, invoke_cli

TABLE_YAML = """
custom:
  title: Custom
  chart: true
  measures: [accuracy, noisy_accuracy, megabytes, relative_time]
  rows: [{name: Plain, flags: {model: baseline, views: 3}, paper: {accuracy: {ModelNet10: 94.38}}}]
"""


def load_options_by_row(table_name):
    return {row.name: row.flags for row in load_tables()[table_name].rows}


def test_all_rows_use_the_micro_batch_size_of_the_largest_model(monkeypatch):
    memory = SimpleNamespace(total=16e9, available=16e9)
    monkeypatch.setattr(memory_estimation.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(memory_estimation, "read_cgroup_limits", list)
    common_options, rows = {"recipe": "paper"}, load_options_by_row("table4")
    individual_sizes = [
        choose_conditions(common_options, {name: options}, None, []).micro_batch
        for name, options in rows.items()
    ]
    assert len(set(individual_sizes)) == 3
    expected = ControlledConditions(min(individual_sizes), False)
    assert choose_conditions(common_options, rows, None, []) == expected
    assert choose_conditions(common_options, rows, 2, []).micro_batch == 2  # the recorded size


def test_stem_is_trained_in_all_rows_if_one_adds_blocks_inside_it():
    assert choose_conditions({}, load_options_by_row("table3"), None, []).frozen_stem is True
    assert choose_conditions({}, load_options_by_row("table4"), None, []).frozen_stem is False


def create_stub_run(correct_count, training_accuracy):
    """Return a stub RunEvaluator that classifies `correct_count` of 100 test shapes correctly."""
    scores = PerSampleScores(1.0 * (np.arange(100) < correct_count), is_proportion=True)
    return SimpleNamespace(
        compute_scores=lambda metric: scores,
        compute_training_accuracy=lambda: training_accuracy,
        compute_test_fingerprint=lambda: "fingerprint",
        result=SimpleNamespace(settings={"micro_batch": 4, "frozen_stem": True}),
    )


def test_only_converged_rows_are_paired_with_the_first_row():
    table = TableSpec("Custom", [RowSpec("baseline"), RowSpec("improved"), RowSpec("diverged")])
    runs_per_row = [
        [create_stub_run(80, 1)],
        [create_stub_run(88, 1), create_stub_run(92, 1)],
        [create_stub_run(30, 0.3)],
    ]
    rows = summarize_rows(table, {row.name: {} for row in table.rows}, runs_per_row)
    _, improved, diverged = (row.measures["accuracy"] for row in rows)
    assert [row.fitted for row in rows] == [True, True, False] and diverged.difference is None
    assert improved.difference == pytest.approx(0.1)
    assert 0.03 < improved.difference_interval[0] < 0.05


def test_only_missing_runs_are_trained_and_the_result_is_saved(dataset_directory, tmp_path):
    table_path = tmp_path / "table.yaml"
    table_path.write_text(TABLE_YAML)
    options = {"recipe": "quick", "epochs": 0, "image_size": 32, "out": tmp_path / "tables"}
    first_result = reproduce(table_path, dataset_directory, **options)
    (model_path,) = tmp_path.rglob("model.safetensors")
    modification_time = model_path.stat().st_mtime_ns
    command = ["reproduce", table_path, "--data", dataset_directory, "--seeds", "0,1"]
    command += format_cli_flags(options)
    (row,) = invoke_cli(*command, "--json")
    accuracy = row["measures"]["accuracy"]
    assert model_path.stat().st_mtime_ns == modification_time
    assert accuracy["values"][0] == first_result.rows[0].measures["accuracy"].mean
    assert accuracy["spread"] == pytest.approx(np.std(accuracy["values"], ddof=1))
    assert accuracy["interval"][0] < accuracy["mean"] < accuracy["interval"][1]
    assert row["measures"]["megabytes"]["mean"] == pytest.approx(44.75, abs=0.01)
    saved = json.loads(Path(first_result.file).read_text())
    assert (saved["rows"], saved["micro_batch"], saved["frozen_stem"]) == ([row], 16, True)
    assert Path(first_result.chart).read_bytes().startswith(b"\x89PNG")
    output = invoke_cli(*command)
    assert "ModelNet10 94.38" in output and "No result: Plain did not fit" in output

    Path(first_result.file).write_text("user's notes")
    with pytest.raises(UserError, match="force=True"):
        invoke_cli(*command)
