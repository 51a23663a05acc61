"""Training on a random subset of the rig's views in each step."""

import numpy as np
import pytest

from gluon_car import ViewSettings, read_shape, render, train
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.network import MultiViewNet
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.shapes.synthetic import generate_shape
from gluon_car.store.architecture import Architecture
from gluon_car.training.config import create_config
from gluon_car.training.data_loader import MicroBatch
from gluon_car.training.engines.trainer import Trainer
from tests.support.helpers import DETERMINISTIC_TRAINING_OPTIONS, TINY_TRAINING_OPTIONS
from tests.support.networks import (
    assert_runs_match,
    create_randomized_network,
    create_trainer,
    generate_noise_views,
    run_network,
)


def test_rendering_a_subset_matches_the_full_rig():
    shape, settings = generate_shape("chair", "arm", 0), ViewSettings(20, 32)
    view_indices = np.array([1, 7, 19])
    expected = render(shape, settings)[view_indices]
    assert np.array_equal(render(shape, settings, view_indices), expected)


def test_set_cameras_matches_a_network_built_with_those_cameras():
    viewpoints = compute_viewpoints(20)
    initial_viewpoints, new_viewpoints = viewpoints[[0, 1, 2]], viewpoints[[3, 9, 17]]
    network = create_randomized_network(Architecture(), initial_viewpoints)
    reference = MultiViewNet(Architecture(), 4, new_viewpoints)
    reference.initialize_weights(network.get_weights(), [mx.cpu()])
    network.hybridize(static_alloc=True, static_shape=True)
    views = generate_noise_views(2, 3, 3, 48, 48)
    initial_descriptors, expected = run_network(network, views)[1], run_network(reference, views)[1]
    network.set_cameras(new_viewpoints)
    np.testing.assert_allclose(run_network(network, views)[1], expected, rtol=1e-4, atol=1e-5)
    assert not np.allclose(initial_descriptors, expected, rtol=1e-3)


@pytest.mark.usefixtures("narrow_resnet")
def test_changing_view_count_preserves_trainer_state():
    recipe = create_config(recipe="paper", rate=1e-4).recipe
    micro_batches = [MicroBatch(generate_noise_views(2, 3, 3, 32, 32), np.arange(2), 0, 0)]
    states = []
    for should_switch in (False, True):
        mx.random.seed(0)
        trainer = create_trainer(
            create_randomized_network(Architecture()),
            recipe,
            create_network=lambda viewpoints: MultiViewNet(Architecture(), 4, viewpoints),
        )
        trainer.run_step(micro_batches, 2, 0)
        if should_switch:
            trainer.select_views(np.arange(2))
            trainer.select_views(np.arange(3))
        trainer.run_step(micro_batches, 2, 0)
        states.append(trainer.get_state())
    for name, expected in states[0].items():
        assert np.array_equal(states[1][name], expected), name


@pytest.mark.usefixtures("narrow_resnet")
def test_steps_pair_views_with_their_cameras_and_end_on_the_full_rig(
    dataset_directory, tmp_path, monkeypatch
):
    steps, original_run_step = [], Trainer.run_step

    def record_step(self, micro_batches, *arguments):
        micro_batches = list(micro_batches)
        viewpoints = self.network.get_blocks()["added4_0"].cameras.data().asnumpy().reshape(-1, 3)
        view_indices = (viewpoints @ compute_viewpoints(5).T).argmax(axis=1)
        steps.append((view_indices, micro_batches[0].views[0]))
        return original_run_step(self, micro_batches, *arguments)

    monkeypatch.setattr(Trainer, "run_step", record_step)
    options = TINY_TRAINING_OPTIONS | {"views": 5, "sampled_views": 3, "batch_size": 1, "epochs": 2}
    train(**options, data=dataset_directory, out=tmp_path, classes=("bottle", "chair"))
    assert [len(view_indices) for view_indices, _ in steps] == [3] * 23 + [5]
    assert len({tuple(view_indices) for view_indices, _ in steps}) > 5
    renderings = [
        render(read_shape(path), ViewSettings(5, 32)) for path in dataset_directory.rglob("*.off")
    ]
    for view_indices, views in steps:
        assert any(
            np.array_equal(views[:, :1], rendering[view_indices]) for rendering in renderings
        )


@pytest.mark.slow
def test_devices_sample_the_same_views(dataset_directory, tmp_path):
    options = DETERMINISTIC_TRAINING_OPTIONS | {"views": 5, "sampled_views": 3}
    train(**options, data=dataset_directory, out=tmp_path / "one_device")
    train(**options, data=dataset_directory, out=tmp_path / "two_devices", devices="cpu0,cpu1")
    assert_runs_match(tmp_path / "two_devices", tmp_path / "one_device")


@pytest.mark.usefixtures("narrow_resnet")
@pytest.mark.slow
def test_sampled_view_count_increases_to_supply_k2_neighbors(dataset_directory, tmp_path):
    options = TINY_TRAINING_OPTIONS | {"views": 6, "k2": 13}  # each view has four regions
    result = train(**options, data=dataset_directory, out=tmp_path)
    assert result["settings"]["sampled_views"] == 5
