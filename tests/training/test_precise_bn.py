"""Recomputation of BatchNorm statistics."""

import numpy as np
import pytest

from gluon_car import load_network, train
from gluon_car.data.samples import collect_samples
from gluon_car.data.sampling import stack_views
from gluon_car.data.view_cache import create_views
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.network import MultiViewNet
from gluon_car.store.architecture import Architecture
from gluon_car.store.model_file import read_model_info
from gluon_car.training.precise_bn import recompute_statistics
from gluon_car.training.recipes import Recipe
from tests.support.helpers import TINY_TRAINING_OPTIONS
from tests.support.networks import create_randomized_network, create_trainer


@pytest.mark.usefixtures("narrow_resnet")
@pytest.mark.parametrize("engine", ["gluon", "torch"])
def test_statistics_cover_all_batches_and_skip_frozen_layers(engine):
    architecture = Architecture("baseline")
    network = create_randomized_network(architecture)
    trainer = create_trainer(
        network,
        Recipe(),
        engine,
        create_network=lambda cameras: MultiViewNet(architecture, 4, cameras),
    )
    rng = np.random.default_rng(0)
    batches = [
        rng.integers(high, size=(size, 3, 1, 32, 32), dtype=np.uint8)
        for high, size in ((60, 2), (255, 5))
    ]
    weights = recompute_statistics(trainer, batches, is_stem_trainable=False)
    stem_features = network.stem(mx.nd.array(stack_views(np.concatenate(batches))))
    inputs = network.get_blocks()["res4_0"].conv1(stem_features).asnumpy()
    np.testing.assert_allclose(
        weights["res4_0.bn1.running_mean"], inputs.mean((0, 2, 3)), 1e-4, 1e-6
    )
    np.testing.assert_allclose(weights["res4_0.bn1.running_var"], inputs.var((0, 2, 3)), 1e-4)
    assert not weights["bn1.running_mean"].any()
    assert not trainer.get_model_weights()["res4_0.bn1.running_mean"].any()


@pytest.mark.usefixtures("narrow_resnet")
def test_short_run_saves_the_statistics_of_its_final_weights(dataset_directory, tmp_path):
    options = TINY_TRAINING_OPTIONS | {"recipe": "paper", "model": "baseline"}
    train(**options, data=dataset_directory, out=tmp_path)
    path = tmp_path / "model.safetensors"
    network, view_settings = load_network(path), read_model_info(path).views
    samples = collect_samples(dataset_directory.glob("*/train"))
    views = stack_views([create_views(sample, view_settings) for sample in samples])
    inputs = network.stem.conv1(network.stem.pixels(mx.nd.array(views))).asnumpy()
    weights = network.get_weights()
    np.testing.assert_allclose(weights["bn1.running_mean"], inputs.mean((0, 2, 3)), atol=1e-4)
    np.testing.assert_allclose(weights["bn1.running_var"], inputs.var((0, 2, 3)), 1e-3)
