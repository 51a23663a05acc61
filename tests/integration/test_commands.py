"""End-to-end tests of the CLI commands and the scripts in tools/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gluon_car import (
    Model,
    UserError,
    ViewSettings,
    load_network,
    read_shape,
    render,
    train,
    visualize,
)
from gluon_car.base.messages import Interface
from gluon_car.cli.output import print_table
from gluon_car.evaluation import calibration
from gluon_car.models.activations import capture_activations
from gluon_car.store.model_file import read_model_info
from tests.support.helpers import (
    REPOSITORY_ROOT,
    TINY_TRAINING_OPTIONS,
    invoke_cli,
    run_python,
    start_cli_process,
    wait_for_process,
    write_shape,
)


@pytest.fixture
def chair_path(tmp_path):
    return write_shape(tmp_path / "chair.off", seed=77)


def test_render_preserves_directory_structure_and_continues_after_invalid_file(tmp_path):
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"
    shape_path = write_shape(input_directory / "sub dir/é.v2.off")
    write_shape(input_directory / "same_stem.off")
    np.save(input_directory / "same_stem.npy", read_shape(shape_path).vertices)
    (input_directory / "bad.stl").write_text("solid")
    view_flags = ["--views", 2, "--style", "geometry"]
    with pytest.raises(UserError, match=r"bad\.stl"):
        invoke_cli("render", input_directory, *view_flags, "--out", output_directory)
    image_names = {
        path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.png")
    }
    stems = ("sub dir/é.v2", "same_stem.off", "same_stem.npy")
    assert image_names == {f"{stem}_00{view}.png" for stem in stems for view in (1, 2)}
    image = np.asarray(Image.open(output_directory / "sub dir/é.v2_002.png")).transpose(2, 0, 1)
    expected_views = render(read_shape(shape_path), ViewSettings(2, style="geometry"))
    np.testing.assert_array_equal(image, expected_views[1])


def test_classify_prints_predictions_then_lists_invalid_files(trained_run, chair_path, tmp_path):
    (tmp_path / "bad.obj").write_text("<html>")
    paths = [tmp_path / "bad.obj", chair_path, tmp_path / "missing.off", chair_path]
    process = start_cli_process("classify", *paths, "--params", trained_run, "--json")
    exit_code, stdout, stderr = wait_for_process(process)
    rows = json.loads(stdout)
    assert exit_code == 1 and "bad.obj: file is an HTML page" in stderr and "missing.off" in stderr
    assert [(row["path"], row["label"]) for row in rows] == [(str(chair_path), "chair")] * 2
    assert 1 / 3 < rows[0]["probability"] <= 1
    assert rows[0]["precision"] == read_model_info(trained_run / "model.safetensors").precision


def test_engines_and_precisions_produce_similar_embeddings(trained_run, dataset_directory):
    paths = sorted(dataset_directory.glob("*/test/*/*"))
    reference_model = Model(trained_run, engine="gluon")
    expected = np.array([reference_model.embed(path) for path in paths])
    for precision, tolerance in (("float32", 0.01), ("int8", 0.25)):
        model = Model(trained_run, precision=precision)
        actual = np.array([model.embed(path) for path in paths])
        relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert relative_error < tolerance and (precision == "float32" or relative_error > 1e-3)


@pytest.mark.slow
def test_int8_error_is_similar_without_vnni_or_bfloat16(trained_run, chair_path):
    script = """
import sys, gluon_car
print(gluon_car.Model(sys.argv[1], precision="int8").embed(sys.argv[2]).tolist())
"""
    stdout = run_python(script, trained_run, chair_path, env={"ONEDNN_MAX_CPU_ISA": "AVX2"})
    expected = Model(trained_run, precision="float32").embed(chair_path)
    avx2_error = np.linalg.norm(np.array(json.loads(stdout)) - expected)
    native_error = np.linalg.norm(Model(trained_run, precision="int8").embed(chair_path) - expected)
    assert avx2_error < 1.3 * native_error


@pytest.mark.slow
def test_calibration_rejects_precision_that_loses_accuracy(
    trained_run, dataset_directory, tmp_path, monkeypatch
):
    measure_ranges = calibration.measure_activation_ranges
    monkeypatch.setattr(
        calibration,
        "measure_activation_ranges",
        lambda *args: dict.fromkeys(measure_ranges(*args), (0, 0.01)),
    )
    result = train(data=dataset_directory, params=trained_run, epochs=0, out=tmp_path)
    assert result["calibration"]["trials"]["int8"]["similarity"] < 0.99
    assert Model(tmp_path).engine.precision != "int8"


def test_onnx_export_runs_without_mxnet_or_telemetry(trained_run, chair_path, tmp_path):
    onnx_path, home_directory = tmp_path / "model.onnx", tmp_path / "user"
    invoke_cli("export", "--params", trained_run, "--out", onnx_path)
    home_directory.mkdir()
    script = """
import sys
sys.modules["mxnet"] = None
socket_events = []
sys.addaudithook(lambda event, args: event.startswith("socket.") and socket_events.append(event))
import gluon_car
label = gluon_car.Model(sys.argv[1]).classify(sys.argv[2]).label
print(label, socket_events, "openvino_telemetry" in sys.modules)
import importlib.util
print(importlib.util.find_spec("openvino_telemetry") is not None)
"""
    env = {"HOME": str(home_directory), "GLUON_CAR_HOME": str(tmp_path / "cache"), "CI": ""}
    assert run_python(script, onnx_path, chair_path, env=env) == "chair [] False\nTrue\n"
    assert not list(home_directory.iterdir())


def test_float16_export_halves_file_size_and_preserves_embedding(trained_run, chair_path, tmp_path):
    float16_path = tmp_path / "float16.safetensors"
    invoke_cli("export", "--params", trained_run, "--out", float16_path)
    assert float16_path.stat().st_size < 0.51 * (trained_run / "model.safetensors").stat().st_size
    actual = Model(float16_path, engine="gluon").embed(chair_path)
    expected = Model(trained_run, engine="gluon").embed(chair_path)
    # Rounding changes the embedding by 0.5%, or by 1.3% if it swaps two nearest neighbors.
    assert 0 < np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_compiled_model_is_cached_and_rebuilt_when_truncated(trained_run, chair_path):
    expected = Model(trained_run).embed(chair_path)
    script = """
import sys, gluon_car
gluon_car.Model(sys.argv[1]).embed(sys.argv[2])
print("mxnet" in sys.modules)
"""
    assert run_python(script, trained_run, chair_path) == "False\n"
    for path in Path(os.environ["GLUON_CAR_HOME"], "compiled").iterdir():
        os.truncate(path, 1000)
    np.testing.assert_array_equal(Model(trained_run).embed(chair_path), expected)


def test_evaluate_reports_accuracy_and_confusion_matrix(trained_run, dataset_directory, tmp_path):
    arguments = ["evaluate", "--params", trained_run, "--data", dataset_directory]
    report = invoke_cli(*arguments, "--json", "--out", tmp_path)
    assert report["shapes"] == np.sum(report["confusion"]) == 12
    expected_accuracy = pytest.approx(np.trace(report["confusion"]) / 12)
    assert report["accuracy"] == expected_accuracy == report["class_accuracy"]
    assert (tmp_path / "confusion.png").exists() and "Confusion" in invoke_cli(*arguments)
    assert invoke_cli(*arguments, "--noise", 3, "--json")["accuracy"] < report["accuracy"] - 0.2
    with pytest.raises(UserError) as raised:
        invoke_cli("evaluate", "--params", trained_run)
    assert "--data" in raised.value.remediation.format(Interface.CLI)


def test_retrieval_writes_metrics_and_pr_curves(trained_run, dataset_directory, tmp_path):
    arguments = ["retrieval", "--params", trained_run, "--data", dataset_directory]
    result = invoke_cli(*arguments, "--out", tmp_path, "--json")
    for average in ("micro", "macro"):
        assert list(result[average]) == ["precision", "recall", "f1", "map", "ndcg"]
        assert 0.6 < result[average]["map"] <= 1
        assert len((tmp_path / f"pr_{average}.csv").read_text().splitlines()) == 102
    image_names = {path.name for path in tmp_path.glob("*.png")}
    assert image_names == {"pr_micro.png", "pr_macro.png", "matches.png"}


@pytest.mark.slow
def test_two_stage_retrieval_matches_score_of_its_ranked_lists(tmp_path):
    training_options = TINY_TRAINING_OPTIONS | {"imagenet": "huggingface", "batch_size": 24}
    for level in ("category", "subcategory"):
        train(**training_options, level=level, out=tmp_path / level)
    output_directory = tmp_path / "method"
    model_flags = ["--params", tmp_path / "category", "--rerank", tmp_path / "subcategory"]
    model_result = invoke_cli(
        "retrieval", *model_flags, "--engine", "gluon", "--out", output_directory, "--json"
    )
    list_directory = output_directory / "test_normal"
    assert len(list(list_directory.iterdir())) == model_result["queries"] == 128
    assert (list_directory / "000005").read_text().startswith("000005 0\n")
    assert model_result["micro"]["precision"] > 2 / 8
    list_flags = ["--lists", output_directory, "--labels", output_directory / "labels.csv"]
    list_result = invoke_cli("retrieval", *list_flags, "--out", tmp_path / "rescored", "--json")
    assert list_result["macro"] == pytest.approx(model_result["macro"])


def test_visualize_plots_car_neighbors_and_relation_attention(
    trained_run, dataset_directory, chair_path, tmp_path
):
    car_directory, relation_directory = tmp_path / "car", tmp_path / "relation"
    region_flags = ["--region", 2, 0.5, 0.5]
    invoke_cli(
        "visualize", chair_path, "--params", trained_run, "--out", car_directory, *region_flags
    )
    assert {path.name for path in car_directory.iterdir()} == {
        "correspondences.png",
        "distances.png",
    }
    views = render(read_shape(chair_path), ViewSettings(3, 64))
    activations = capture_activations(load_network(trained_run / "model.safetensors"), views)
    features = activations["res4"].transpose(0, 2, 3, 1).reshape(48, -1)
    expected_neighbor = np.linalg.norm(features[16:] - features[5], axis=1).argmin() + 16
    assert activations["neighbours"][0, 5, 2] == expected_neighbor

    training_options = TINY_TRAINING_OPTIONS | {"image_size": 64, "model": "relation"}
    train(**training_options, data=dataset_directory, out=tmp_path / "run")
    invoke_cli("visualize", chair_path, "--params", tmp_path / "run", "--out", relation_directory)
    image_stems = {path.stem for path in relation_directory.iterdir()}
    assert image_stems == {"attention", "distances", "view_weights"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["evaluate", "--params", "nowhere"], "--params nowhere is not"),
        (["train", "--data", "nowhere"], "--data must be a directory"),
        (["render", "a.off", "--views", "0", "--out", "x"], "--views must be"),
        (["render", "a.off", "--view", "3"], "No such option"),
        (["retrieval"], "either --params"),
        (["search", "a.off", "--index", "."], "is not an index"),
    ],
)
def test_invalid_arguments_print_error_and_write_nothing(arguments, expected_message, tmp_path):
    exit_code, stdout, stderr = wait_for_process(start_cli_process(*arguments, cwd=tmp_path))
    assert exit_code in (1, 2) and not stdout and expected_message in stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["train", "evaluate", "retrieval", "render", "pretrained"])
def test_tool_script_has_same_flags_as_command(command):
    script_path = REPOSITORY_ROOT / "tools" / f"{command}.py"
    script_help = subprocess.check_output([sys.executable, script_path, "--help"], text=True)

    def parse_flags(help_text):
        """Return the flags in `help_text` except the last, which is the help flag."""
        return [line.split()[0] for line in help_text.splitlines() if line.startswith("  -")][:-1]

    assert parse_flags(script_help) == parse_flags(invoke_cli(command, "--help"))
    assert script_path.name in script_help


def test_cli_import_loads_no_slow_dependency():
    script = """
import sys, gluon_car.cli
print({"numpy", "mxnet", "numba", "tabulate"} & set(sys.modules))
"""
    assert run_python(script) == "set()\n"


def test_print_table_aligns_columns_and_escapes_control_characters(capsys):
    print_table([["path", "score"], [" a\n\x1b.off", "0.10"], ["007", 5]])
    assert capsys.readouterr().out.splitlines() == [
        r"path          score",
        r" a\n\x1b.off   0.10",
        r"007               5",
    ]


def test_gluoncv_imports_with_torch_2_installed(tmp_path):
    # SciPy looks up torch.Tensor.
    (tmp_path / "torch.py").write_text("__version__ = '2.5.0'\nclass Tensor: ...")
    script = """
import sys, torch
from gluon_car.models.mxnet_compat import import_gluoncv
print(import_gluoncv().resnet18_v1b.__name__, sys.modules["torch"] is torch)
print(sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES)
"""
    env = {"PYTHONPATH": f"{REPOSITORY_ROOT}:{tmp_path}"}
    assert run_python(script, env=env) == "resnet18_v1b True\nFalse\n"


@pytest.mark.slow
def test_doctor_prints_install_command_for_missing_system_library(tmp_path):
    (tmp_path / "cv2.py").write_text(
        "raise ImportError('libGL.so.1: cannot open shared object file')"
    )
    env = {"PYTHONPATH": f"{REPOSITORY_ROOT}:{tmp_path}"}
    exit_code, stdout, _ = wait_for_process(start_cli_process("doctor", env=env))
    assert exit_code == 1 and "BROKEN Training" in stdout and "ok     Renderer" in stdout
    assert "apt-get install -y libgomp1 libquadmath0 libgl1 libglib2.0-0" in stdout


@pytest.mark.parametrize("flag", ["--device", "--devices"])
def test_device_and_devices_flags_are_aliases(flag, trained_run, chair_path):
    classify_arguments = ["classify", chair_path, "--params", trained_run, "--engine", "gluon"]
    for arguments in (["train"], classify_arguments):
        with pytest.raises(UserError, match=r"must be auto, cpu or gpuN.*got 'tpu'"):
            invoke_cli(*arguments, flag, "tpu")


@pytest.mark.parametrize("region", [(0, 0.5, 0.5), (4, 0.5, 0.5), (1, 1.5, 0.5), (1, 0.5, -1)])
def test_visualize_rejects_a_region_outside_the_views(trained_run, chair_path, tmp_path, region):
    with pytest.raises(UserError, match="region"):
        visualize(chair_path, params=trained_run, out=tmp_path, region=region)
