"""Randomized networks in which every parameter affects the output, and a comparison of runs."""

import json

import numpy as np
import pytest

from gluon_car.base.cuda import Device
from gluon_car.models.mxnet_compat import get_named_parameters, mx
from gluon_car.models.network import MultiViewNet
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.store.model_file import read_weights
from gluon_car.store.pretrained_backbones import load_imagenet_weights
from gluon_car.store.safetensors_io import read_tensor_file
from gluon_car.training.data_loader import MicroBatch
from gluon_car.training.engines.distributed import ProcessGroup
from gluon_car.training.engines.gluon_trainer import GluonTrainer


def randomize_weights(block, seed=0):
    """Randomize the parameters of `block` that start constant. Return all of them in float64."""
    rng, weights = np.random.default_rng(seed), {}
    for name, parameter in get_named_parameters(block).items():
        if name.endswith(("gamma", "running_var")):
            parameter.set_data(rng.uniform(0.5, 1.5, parameter.shape))
        elif not name.endswith("weight") or name.endswith("score.weight"):
            parameter.set_data(rng.normal(0, 0.2, parameter.shape))
        weights[name] = parameter.data().asnumpy().astype(np.float64)
    return weights


def create_randomized_network(architecture, cameras=3, class_count=4, **options):
    """Return a `MultiViewNet` of `architecture` for `cameras` and `class_count`, on the CPU.

    Its weights are randomized, so that its added blocks are not the identity.
    """
    network = MultiViewNet(architecture, class_count, cameras, **options)
    network.initialize_weights({}, [mx.cpu()])
    for name, parameter in network.get_named_parameters().items():
        if name.startswith(("conv1", "res")) and name.endswith("weight"):
            # A variance of 1 / fan-in keeps activations near 1 without BatchNorm statistics.
            fan_in = np.prod(parameter.shape[1:])
            parameter.set_data(mx.nd.random.normal(0, fan_in**-0.5, parameter.shape))
    for name, block in network.get_blocks().items():
        if name.startswith("added"):
            randomize_weights(block)
    randomize_weights(network.trunk.over_views)
    return network


def create_trainer(network, recipe, engine="gluon", view_count=3, create_network=None, **options):
    """Return a one-process `engine` trainer of `network` with `recipe`, by default on the CPU."""
    arguments = network, compute_viewpoints(view_count), create_network, recipe, ProcessGroup()
    if engine == "gluon":
        return GluonTrainer(*arguments, **{"devices": [mx.cpu()]} | options)
    pytest.importorskip("torch")
    from gluon_car.training.engines.torch_trainer import TorchTrainer

    return TorchTrainer(*arguments, **{"device": Device("cpu"), "image_size": 32} | options)


def run_training_step(trainer, *view_batches, elapsed_epochs=0):
    """Run one step of `trainer`, with a micro-batch for each of `view_batches`.

    Returns the summed loss. `elapsed_epochs` is passed to `trainer.run_step`.
    """
    micro_batches = [
        MicroBatch(trainer.convert_views(views), np.arange(len(views)), 0, 0)
        for views in view_batches
    ]
    return trainer.run_step(micro_batches, sum(map(len, view_batches)), elapsed_epochs)[0]


def generate_noise_views(*shape, seed=0):
    """Return float32 views of `shape`, filled with uniform noise from `seed`.

    They have no uniform background, which would cause ties between nearest neighbors.
    """
    return np.random.default_rng(seed).uniform(0, 255, shape).astype(np.float32)


def run_network(network, views):
    """Return the [logits, descriptors] of `network` for `views`, as NumPy arrays."""
    return [output.asnumpy() for output in network(mx.nd.array(views))]


def assert_runs_match(run_directory, expected_directory):
    """Assert that the runs in `run_directory` and `expected_directory` match.

    The losses must agree to 0.1%, and the weights to 1% of their change from the ImageNet weights.
    """
    directories = run_directory, expected_directory
    actual, expected = (read_weights(directory / "model.safetensors") for directory in directories)
    for name, initial_weight in load_imagenet_weights("resnet18").items():
        if name.endswith("weight"):
            update_norm = np.linalg.norm(expected[name] - initial_weight)
            assert np.linalg.norm(actual[name] - expected[name]) < 0.01 * update_norm, name
    for name, weight in actual.items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-5, err_msg=name)
    np.testing.assert_allclose(*map(read_losses, directories), rtol=1e-3)


def read_checkpoint_step(run_directory):
    path = run_directory / "checkpoint.safetensors"
    if not path.exists():
        return 0
    return json.loads(read_tensor_file(path, "checkpoint", load_arrays=False)[0])["step"]


def read_losses(run_directory):
    """Return the training loss of each epoch in the log of `run_directory`."""
    lines = (run_directory / "log.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]
