"""Recipes, the update rule and complete training runs."""

import json
import shutil

import numpy as np
import pytest
from scipy.stats import entropy

from gluon_car import Model, UserError, train
from gluon_car.base.system import read_cpu_flags
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.network import MultiViewNet
from gluon_car.store.architecture import Architecture
from gluon_car.store.model_file import read_model_info, read_weights
from gluon_car.store.pretrained_backbones import load_imagenet_weights
from gluon_car.training import loop
from gluon_car.training.config import create_config
from gluon_car.training.data_loader import MicroBatch
from gluon_car.training.engines.trainer import Trainer
from gluon_car.training.recipes import RECIPES
from tests.support.helpers import (
    DETERMINISTIC_TRAINING_OPTIONS,
    REPOSITORY_ROOT,
    TINY_TRAINING_OPTIONS,
    format_cli_flags,
    invoke_cli,
    write_dataset,
)
from tests.support.networks import (
    assert_runs_match,
    create_randomized_network,
    create_trainer,
    generate_noise_views,
)


def read_run_weights(run_directory):
    return read_weights(run_directory / "model.safetensors")


def read_stored_settings(relative_path):
    return json.loads((REPOSITORY_ROOT / relative_path).read_text())["settings"]


def test_paper_and_quick_recipes_match_released_settings():
    released = read_stored_settings("tests/compatibility/stored/1/settings.json")
    paper = json.loads(json.dumps(create_config(recipe="paper", views=20).get_settings()))
    assert paper == released | {"sampled_views": 0, "balance": 0, "view_pooling": None}
    published = read_stored_settings("docs/results/modelnet10-baseline-12v-seed1.json")
    quick = json.loads(json.dumps(create_config(model="baseline", seed=1).get_settings()))
    quick |= {"source": "meshes", "arithmetic": "float32"}
    assert quick.items() <= (published | {"arithmetic": "float32", "view_pooling": None}).items()


@pytest.mark.parametrize(
    ("elapsed_epochs", "learning_rate"), [(0, 0.01), (19.99, 0.01), (20, 0.001), (40, 0.0001)]
)
def test_paper_learning_rate_is_applied_to_each_parameter_group(elapsed_epochs, learning_rate):
    network = create_randomized_network(Architecture())
    initial_weights = network.get_weights()
    micro_batch = MicroBatch(generate_noise_views(2, 3, 3, 32, 32), np.arange(2), 0, 0)
    create_trainer(network, RECIPES["paper"]).run_step([micro_batch], 2, elapsed_epochs)
    updated_weights = network.get_weights()
    for name, multiplier in {
        "conv1.weight": 1,
        "res5_1.conv2.weight": 1,
        "classifier.weight": 1,
        "added4_0.mlp.fc2.weight": 10,
    }.items():
        loss_gradient = network.get_named_parameters()[name].grad().asnumpy() / 2
        gradient = (loss_gradient + 5e-4 * initial_weights[name]).astype(float)
        update = initial_weights[name] - updated_weights[name]
        applied_rate = (update * gradient).sum() / (gradient**2).sum()
        assert applied_rate == pytest.approx(learning_rate * multiplier, rel=0.01), name


def test_quick_recipe_warms_up_all_parameters_except_the_classifier():
    recipe = RECIPES["quick"]
    rates = [
        [recipe.compute_learning_rate(name, elapsed_epochs) for elapsed_epochs in (0, 0.2, 4)]
        for name in ("classifier.bias", "res4_0", "added4_0")
    ]
    np.testing.assert_allclose(
        np.divide(rates, recipe.rate), [[1, 1, 0.5], [0, 0.5, 0.5], [0, 5, 5]], rtol=0.01
    )


def test_quick_recipe_converges_trains_car_and_freezes_the_stem(trained_run):
    result = json.loads((trained_run / "result.json").read_text())
    log = [json.loads(line) for line in (trained_run / "log.jsonl").read_text().splitlines()]
    assert result["test"]["accuracy"] >= 0.9
    assert [entry["epoch"] for entry in log] == [1, 2, 3, 4, 5, 6]
    # Label smoothing bounds the loss from below, and an epoch of three batches is noisy.
    excess_losses = np.array([entry["loss"] for entry in log]) - entropy([28, 1, 1])
    assert excess_losses[3:].mean() < excess_losses[0] / 2
    assert (trained_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    weights = read_run_weights(trained_run)
    for name, initial_weight in load_imagenet_weights("resnet18").items():
        is_in_stem = not name.startswith(("res4", "res5"))
        assert np.array_equal(weights[name], initial_weight) == is_in_stem, name
    assert np.abs(weights["added4_0.output.norm.gamma"]).max() > 1e-4
    assert np.abs(weights["added4_0.mlp.norm1.beta"]).max() > 0


@pytest.mark.parametrize("sharding", [{}, {"devices": "cpu0,cpu1"}])
@pytest.mark.slow
def test_micro_batches_and_devices_match_a_single_batch(
    dataset_directory, single_process_run, tmp_path, sharding
):
    options = DETERMINISTIC_TRAINING_OPTIONS | sharding
    train(**options, micro_batch=2, data=dataset_directory, out=tmp_path)
    assert_runs_match(tmp_path, single_process_run)


def test_weights_and_statistics_are_synchronized_across_devices():
    devices = [mx.cpu(0), mx.cpu(1)]
    network = MultiViewNet(Architecture("baseline"), 2, 3)
    network.initialize_weights({}, devices)
    micro_batches = [
        MicroBatch(generate_noise_views(2, 3, 3, 32, 32, seed=index), np.arange(2), index, index)
        for index in (0, 1)
    ]
    create_trainer(network, RECIPES["paper"], devices=devices).run_step(micro_batches, 4, 0)
    for name in ("conv1.weight", "res5_0.bn1.running_mean"):
        replicas = [array.asnumpy() for array in network.get_named_parameters()[name].list_data()]
        assert replicas[0].any() and np.array_equal(*replicas)


@pytest.mark.usefixtures("narrow_resnet")
@pytest.mark.slow
def test_training_applies_weight_averaging_unfreezing_and_stretching(
    dataset_directory, tmp_path, monkeypatch
):
    stem_weights, biases, original_run_step = [], [], Trainer.run_step

    def record_step(self, *arguments):
        result = original_run_step(self, *arguments)
        weights = self.network.get_weights()
        stem_weights.append(weights["conv1.weight"])
        biases.append(weights["classifier.bias"])
        return result

    monkeypatch.setattr(Trainer, "run_step", record_step)
    options = TINY_TRAINING_OPTIONS | {
        "epochs": 2,
        "average_epochs": 1,
        "thaw_epochs": 1,
        "stretch": 0.3,
        "label_smoothing": 0.1,
    }
    result = train(**options, data=dataset_directory, out=tmp_path, validation=0.3)
    assert (len(biases), result["val"]["shapes"]) == (4, 6)
    assert "val_accuracy" in json.loads((tmp_path / "log.jsonl").read_text().splitlines()[0])
    assert np.array_equal(stem_weights[0], stem_weights[1])
    assert not np.array_equal(stem_weights[1], stem_weights[2])
    saved_bias = read_run_weights(tmp_path)["classifier.bias"]
    np.testing.assert_allclose(saved_bias, (biases[2] + biases[3]) / 2, atol=1e-7)


@pytest.mark.skipif("avx512_bf16" not in read_cpu_flags(), reason="this CPU has no bfloat16")
def test_bfloat16_gradients_correlate_with_float32():
    gradients = []
    for dtype in ("float32", "bfloat16"):
        mx.random.seed(0)
        network = create_randomized_network(Architecture("baseline"))
        recipe = create_config(arithmetic=dtype, fixed_batchnorm=True).recipe
        micro_batch = MicroBatch(generate_noise_views(4, 3, 3, 64, 64), np.arange(4), 0, 0)
        create_trainer(network, recipe).run_step([micro_batch], 4, 0)
        parameter = network.get_named_parameters()["res4_0.conv1.weight"]
        gradients.append(parameter.grad().asnumpy().ravel())
    assert 0.98 < np.corrcoef(*gradients)[0, 1] < 1


def test_fine_tuning_keeps_all_weights_except_the_classifier(trained_run, tmp_path):
    new_dataset = write_dataset(tmp_path / "data", kinds=[("cup", "mug"), ("lamp", "jointed")])
    train(data=new_dataset, params=trained_run, epochs=0, calibrate=False, out=tmp_path / "run")
    info = read_model_info(tmp_path / "run/model.safetensors")
    assert (info.classes, info.views.views, info.views.image_size) == (("cup", "lamp"), 3, 64)
    base_weights = read_run_weights(trained_run)
    for name, weight in read_run_weights(tmp_path / "run").items():
        assert np.array_equal(weight, base_weights[name]) != name.startswith("classifier"), name
    with pytest.raises(UserError, match="model='mvcnn' contradicts the model in params"):
        train(data=new_dataset, params=trained_run, model="mvcnn", out=tmp_path / "other")


@pytest.mark.usefixtures("narrow_resnet")
@pytest.mark.slow
def test_training_accepts_images_and_point_clouds(dataset_directory, tmp_path):
    mesh_path, views_directory = next(dataset_directory.rglob("*.off")), tmp_path / "views"
    render_flags = format_cli_flags({"views": 4, "image_size": 32, "out": views_directory})
    invoke_cli("render", dataset_directory, *render_flags)
    options = TINY_TRAINING_OPTIONS | {"views": None}
    result = train(**options, data=views_directory, out=tmp_path / "images")
    model = Model(tmp_path / "images", engine="gluon")
    assert (model.info.views.views, result["test"]["shapes"]) == (4, 12)
    assert model.classify(result["example"]).label in model.info.classes
    with pytest.raises(UserError, match="trained on pre-rendered views"):
        model.classify(mesh_path)

    train(**TINY_TRAINING_OPTIONS, data=dataset_directory, points=200, out=tmp_path / "points")
    model = Model(tmp_path / "points", engine="gluon")
    assert (model.info.views.source, model.embed(mesh_path).shape) == ("points", (128,))


@pytest.mark.usefixtures("narrow_resnet")
def test_existing_run_is_never_overwritten(dataset_directory, tmp_path):
    dataset_copy = shutil.copytree(dataset_directory, tmp_path / "data")
    run_directory = tmp_path / "run"
    options = TINY_TRAINING_OPTIONS | {"data": dataset_copy, "out": run_directory}
    first_result = train(**options)
    original_files = {path: path.read_bytes() for path in run_directory.iterdir()}
    with pytest.raises(UserError, match="views: the run has 3, got 4"):
        train(**options | {"views": 4})
    assert train(**options) == first_result
    next(dataset_copy.glob("*/train/*/*")).unlink()
    with pytest.raises(UserError, match="data_contents"):
        train(**options)
    with pytest.raises(UserError, match="contains other files"):
        train(**options | {"out": dataset_copy})
    assert original_files == {path: path.read_bytes() for path in run_directory.iterdir()}


@pytest.mark.usefixtures("narrow_resnet")
def test_invalid_file_raises_unless_skipped(dataset_directory, tmp_path):
    dataset_copy = shutil.copytree(dataset_directory, tmp_path / "data")
    (dataset_copy / "chair/test/bad.off").write_text("OFF")
    run_directory = tmp_path / "run"
    with pytest.raises(UserError, match=r"bad\.off"):
        train(**TINY_TRAINING_OPTIONS, data=dataset_copy, out=run_directory)
    result = train(**TINY_TRAINING_OPTIONS, data=dataset_copy, out=run_directory, skip_bad=True)
    assert "bad.off" in result["skipped"][0]
    with pytest.raises(UserError, match=r"bad\.off"):
        invoke_cli(
            "evaluate", "--params", run_directory, "--data", dataset_copy, "--engine", "gluon"
        )


@pytest.mark.usefixtures("narrow_resnet")
def test_divergence_raises_and_saves_no_model(dataset_directory, tmp_path):
    options = TINY_TRAINING_OPTIONS | {"epochs": 5, "rate": 1e30}
    with pytest.raises(UserError, match=r"diverged.*lower rate"):
        train(**options, data=dataset_directory, out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.usefixtures("narrow_resnet")
@pytest.mark.slow
def test_slow_paper_run_suggests_recipe_auto(dataset_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "_SECONDS_PER_DAY", 1e-3)
    options = TINY_TRAINING_OPTIONS | {"recipe": "paper", "micro_batch": 2}
    train(**options, data=dataset_directory, out=tmp_path)
    assert "days on this machine. recipe='auto'" in capsys.readouterr().err
