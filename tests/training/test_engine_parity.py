"""The PyTorch engine's steps against Gluon's, on inputs without ties.

A ReLU whose input is within rounding of 0 can be on in one engine and off in the other, which in
these small networks changes the gradients by up to 1%. So the tight comparison replaces each ReLU
with softplus, and the unmodified networks are compared with a larger tolerance.
"""

from dataclasses import replace

import numpy as np
import pytest

from gluon_car.models.mxnet_compat import nn
from gluon_car.models.network import MultiViewNet
from gluon_car.store.architecture import MODELS, Architecture, CAROptions
from gluon_car.torch_engine.compiler import has_compiler
from gluon_car.training.recipes import Recipe
from tests.support.networks import (
    create_randomized_network,
    create_trainer,
    generate_noise_views,
    run_training_step,
)

pytestmark = pytest.mark.usefixtures("narrow_resnet")

RECIPE = Recipe(dropout=0, rate=1e-5, label_smoothing=0.1, average_epochs=60)
VIEW_COUNT, IMAGE_SIZE = 4, 48


def create_trainer_pair(architecture, recipe, **torch_options):
    """Return a Gluon and a PyTorch trainer for `architecture` and `recipe`, with equal weights."""

    def create_network(viewpoints):
        return MultiViewNet(architecture, 4, viewpoints, dropout=0)

    network = create_randomized_network(architecture, VIEW_COUNT, dropout=0)
    options = {"view_count": VIEW_COUNT, "create_network": create_network}
    torch_trainer = create_trainer(
        network, recipe, "torch", image_size=IMAGE_SIZE, **options, **torch_options
    )
    return create_trainer(network, recipe, **options), torch_trainer


def generate_views(seed, view_count=VIEW_COUNT):
    return generate_noise_views(3, view_count, 3, IMAGE_SIZE, IMAGE_SIZE, seed=seed)


def compute_relative_errors(trainers, section, initial_state=None, suffixes=""):
    """Return the L2 difference between the states of the two `trainers`, by state key.

    Only keys that start with `section` and end with one of `suffixes` are compared. Each difference
    is relative to the array's change from `initial_state`, by default zero.
    """
    expected, actual = (trainer.get_state() for trainer in trainers)
    assert actual.keys() == expected.keys()
    keys = [key for key in expected if key.startswith(section) and key.endswith(suffixes)]
    norms = {
        key: np.linalg.norm(expected[key] - (initial_state[key] if initial_state else 0))
        for key in keys
    }
    # A shift before a BatchNorm or a softmax has no true gradient, so its norm is only rounding.
    median_norm = np.median([norm for norm in norms.values() if norm])
    for key in keys:
        if key.endswith(("norm2.beta", "key.bias", "value.bias")) or not norms[key]:
            norms[key] = median_norm
    return {key: np.linalg.norm(actual[key] - expected[key]) / norms[key] for key in keys}


def assert_states_match(trainers, initial_state, tolerance):
    # After the first step, the momentum is the gradient times the learning rate.
    gradient_errors = compute_relative_errors(trainers, "momentum")
    assert max(gradient_errors.values()) < tolerance, max(gradient_errors, key=gradient_errors.get)
    statistic_errors = compute_relative_errors(trainers, "weight", initial_state, ("_mean", "_var"))
    assert max(statistic_errors.values()) < 1e-4
    expected, actual = (trainer.get_state() for trainer in trainers)
    for key in (key for key in expected if key.startswith(("weight", "mean"))):
        change = np.abs(expected[key] - initial_state[f"weight/{key.split('/')[1]}"]).max()
        np.testing.assert_allclose(
            actual[key], expected[key], 5e-7, 3 * tolerance * change + 1e-9, err_msg=key
        )


@pytest.fixture
def smooth_activations(monkeypatch):
    initialize = nn.Activation.__init__

    def initialize_with_softplus(self, activation, **options):
        initialize(self, "softrelu" if activation == "relu" else activation, **options)

    monkeypatch.setattr(nn.Activation, "__init__", initialize_with_softplus)


@pytest.mark.usefixtures("smooth_activations")
@pytest.mark.parametrize("model", MODELS)
def test_loss_gradients_statistics_and_weights_match_within_rounding_error(model):
    trainers = create_trainer_pair(Architecture(model), RECIPE)
    initial_state = trainers[0].get_state()
    for step in range(3):
        expected, actual = (
            run_training_step(trainer, generate_views(step)) for trainer in trainers
        )
        assert actual == pytest.approx(expected, rel=2e-5)
        assert_states_match(trainers, initial_state, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("smooth_activations")
def test_compiled_step_with_fourier_convolutions_matches(monkeypatch):
    torch = pytest.importorskip("torch")
    if not has_compiler("cpu"):
        pytest.skip("torch.compile requires a C++ compiler")
    monkeypatch.setattr("gluon_car.torch_engine.fourier_convolution._MIN_SPEEDUP", 0)
    compile_function, compiled_sources = torch.compile, []

    def compile_and_record(forward, **options):
        compiled_sources.append(forward.__self__.code)
        return compile_function(forward, **options)

    monkeypatch.setattr(torch, "compile", compile_and_record)
    recipe = replace(RECIPE, frozen_stem=True)
    trainers = create_trainer_pair(Architecture(), recipe, should_compile=True)
    initial_state = trainers[0].get_state()
    for step in range(2):
        expected, actual = (
            run_training_step(trainer, generate_views(step)) for trainer in trainers
        )
        assert actual == pytest.approx(expected, rel=2e-5)
        assert_states_match(trainers, initial_state, tolerance=1e-3)
    assert "convolve_in_fourier_domain" in compiled_sources[-1]


def test_relu_network_matches_with_sampled_views_micro_batches_and_unfrozen_stem():
    recipe = replace(RECIPE, epochs=3, frozen_stem=True, thaw_epochs=1)
    architecture = Architecture(car=CAROptions(descriptor="with-neighbour"))
    trainers = create_trainer_pair(architecture, recipe)
    initial_state = trainers[0].get_state()
    for epoch, view_indices in enumerate([[0, 1, 3], [1, 2, 3], [0, 1, 2, 3]]):
        batches = [generate_views(seed, len(view_indices)) for seed in (epoch, epoch + 10)]
        losses = []
        for trainer in trainers:
            trainer.select_views(np.array(view_indices))
            losses.append(run_training_step(trainer, *batches, elapsed_epochs=epoch))
            stem_weight = trainer.get_state()["weight/conv1.weight"]
            assert np.array_equal(stem_weight, initial_state["weight/conv1.weight"]) == (epoch < 2)
        assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert_states_match(trainers, initial_state, tolerance=0.02)
