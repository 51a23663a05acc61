"""Plugin registration, config files and TensorBoard logs."""

import json
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from gluon_car import UserError, load_network, reproduce, train
from gluon_car.store.model_file import read_model, read_weights
from gluon_car.training.config_file import merge_config_file
from tests.support.helpers import (
    REPOSITORY_ROOT,
    TINY_TRAINING_OPTIONS,
    format_cli_flags,
    invoke_cli,
    start_cli_process,
    wait_for_process,
)

EXAMPLE = REPOSITORY_ROOT / "examples/custom_parts.py"
CUSTOM_PARTS = {"model": "excitation", "view_pooling": "attention", "backbone": "small"}


@pytest.fixture(scope="module")
def custom_run(dataset_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("custom_run")
    options = TINY_TRAINING_OPTIONS | CUSTOM_PARTS | {"epochs": 2, "validation": 0.2, "rate": 0.02}
    flags = format_cli_flags(options | {"data": dataset_directory, "out": run_directory})
    invoke_cli("train", *flags, "--plugins", EXAMPLE)
    return run_directory


def read_scalars(event_file):
    """Return {tag: {step: value}} from the TFRecord frames in `event_file`."""
    data, scalars = event_file.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    return scalars


def test_saved_model_runs_without_its_plugin(custom_run, dataset_directory, tmp_path):
    weights = read_weights(custom_run / "model.safetensors")
    assert {"added4_0.gate.weight", "over_views.score.weight", "res5_0.0.weight"} <= set(weights)
    output_path = tmp_path / "descriptors.npz"
    process = start_cli_process(
        "embed", dataset_directory / "chair", "--params", custom_run, "--out", output_path
    )
    assert wait_for_process(process)[0] == 0
    assert np.load(output_path)["descriptors"].shape == (10, 256)


def test_reproduce_compares_registered_parts_on_the_torch_engine(dataset_directory, tmp_path):
    pytest.importorskip("torch")
    rows = [{"name": "own", "flags": CUSTOM_PARTS | {"views": 3}}]
    table = {"title": "Own", "measures": ["accuracy"], "chart": True, "rows": rows}
    (tmp_path / "table.yaml").write_text(json.dumps({"own": table}))
    result = reproduce(
        tmp_path / "table.yaml", dataset_directory, recipe="quick", epochs=1, image_size=32,
        imagenet="none", plugins=[str(EXAMPLE)], engine="torch", plot_format="svg", out=tmp_path,
    )  # fmt: skip
    assert [row.name for row in result.rows] == ["own"]
    (model_path,) = tmp_path.rglob("model.safetensors")
    assert read_model(model_path).info.architecture.model == "excitation"
    assert "<svg" in next(tmp_path.rglob("*.svg")).read_text()


@pytest.mark.slow
def test_car_is_added_to_a_backbone_of_the_model_zoo(dataset_directory, tmp_path):
    options = TINY_TRAINING_OPTIONS | {
        "backbone": "mobilenet0.25",
        "view_pooling": "max",
        "frozen_stem": False,
    }
    train(**options, data=dataset_directory, out=tmp_path)
    network = load_network(tmp_path / "model.safetensors")
    added_blocks = [block for name, block in network.get_blocks().items() if "added" in name]
    assert [block.channels for block in added_blocks] == [128, 128]
    assert read_model(tmp_path / "model.safetensors").descriptor_size == 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "carnte"}, "model must be one of carnet, .*got 'carnte'"),
        ({"view_pooling": "median"}, "view_pooling must be one of mean, max"),
        ({"backbone": "resnet19"}, "backbone must be one of resnet18, .*model zoo"),
        ({"plugins": ["missing_file.py"]}, "must name Python files or modules"),
        ({"plugins": [str(EXAMPLE)], "backbone": "small"}, "has no pretrained weights"),
    ],
)
def test_unknown_name_raises_user_error(options, message, dataset_directory, tmp_path):
    with pytest.raises(UserError, match=message):
        train(data=dataset_directory, out=tmp_path, **options)


def test_run_settings_reproduce_the_run_and_flags_override_them(custom_run, tmp_path):
    invoke_cli("train", "--config", custom_run / "settings.json", "--out", tmp_path)
    original, repeated = (read_model(run / "model.safetensors") for run in (custom_run, tmp_path))
    assert (repeated.identity, repeated.info) == (original.identity, original.info)
    options = merge_config_file({"config": custom_run, "model": "baseline", "rate": None})
    assert (options["model"], options["rate"]) == ("baseline", 0.02)
    assert "stages" not in options


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yaml",
            "\ufeff--image-size: 64\r\nrate: 1e-3\nstages: 4, 5\nno-calibrate: true\nviews: 6",
        ),
        ("a.toml", "image_size = 64\nrate = 1e-3\nstages = [4, 5]\ncalibrate = false\nviews = 6"),
        ("a.json", '{"image_size": 64, "rate": 1e-3, "stages": "4,5", "calibrate": false}'),
    ],
)
def test_config_file_accepts_cli_and_python_syntax(name, text, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    expected = {"image_size": 64, "rate": 0.001, "stages": (4, 5), "calibrate": False, "views": 20}
    assert merge_config_file({"config": tmp_path / name, "views": 20}) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 3", "epocs.*epochs"),
        ("rate: fast", "rate.*'fast'"),
        ("- a", "must map"),
        ("a: [", "parsed"),
    ],
)
def test_invalid_config_file_raises_user_error_with_path(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"a\.yaml.*{message}"):
        train(config=tmp_path / "a.yaml")


def test_event_file_has_each_step_and_matches_the_log(custom_run):
    (event_file,) = custom_run.glob("events.out.tfevents.*")
    scalars = read_scalars(event_file)
    log = [json.loads(line) for line in (custom_run / "log.jsonl").read_text().splitlines()]
    step_count = len(scalars["train/loss"])
    for tag in ("train/loss", "train/learning_rate", "train/shapes_per_second"):
        assert list(scalars[tag]) == list(range(1, step_count + 1))
    assert scalars["train/learning_rate"][1] == pytest.approx(0.02)
    assert scalars["val/loss"][step_count] == pytest.approx(log[-1]["val_loss"])
    first_epoch_losses = list(scalars["train/loss"].values())[: step_count // 2]
    assert min(first_epoch_losses) <= log[0]["loss"] <= max(first_epoch_losses)
