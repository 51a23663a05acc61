"""The CAR and Integrating blocks, against the reference equations and their invariants."""

import numpy as np
import pytest

from gluon_car import CAR, CAROptions
from gluon_car.models.mxnet_compat import get_named_parameters, mx, nn
from gluon_car.models.network import MultiViewNet
from gluon_car.models.pooling import IntegratingBlock
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.store.architecture import Architecture
from tests.support import equations
from tests.support.networks import (
    create_randomized_network,
    generate_noise_views,
    randomize_weights,
    run_network,
)


def generate_feature_maps(B, M, H, W, C=16, seed=0):
    return np.random.default_rng(seed).normal(size=(B, M, C, H, W)).astype(np.float32)


def fold_views(feature_maps):
    """Merge the batch and view axes of `feature_maps`, and return the result as an NDArray."""
    return mx.nd.array(feature_maps.reshape(-1, *feature_maps.shape[2:]))


def create_car(view_count, options=None, **keywords):
    """Return a hybridized 16-channel CAR block with random weights, and those weights.

    `view_count`, `options` and `keywords` are passed to `CAR`.
    """
    block = CAR(16, view_count, options or CAROptions(), **keywords)
    block.initialize()
    weights = randomize_weights(block)
    block.hybridize()
    return block, weights


@pytest.mark.parametrize("seed", range(8))
def test_neighbor_search_matches_equation_8(seed):
    rng = np.random.default_rng(seed)
    B, M, H, W, k1, k2, views_per_search = map(
        int, rng.integers([1, 3, 2, 2, 0, 1, 1], [4, 7, 5, 5, 4, 9, 8])
    )
    feature_maps = generate_feature_maps(B, M, H, W, seed=seed)
    block, _ = create_car(M, CAROptions(k1, k2), views_per_search=views_per_search)
    regions = equations.to_regions(feature_maps).reshape(B * M, H * W, -1)
    indices = block.search(mx.nd.array(regions)).asnumpy().reshape(B, M * H * W, -1)
    shape_offsets = M * H * W * np.arange(B)[:, None, None]
    assert (indices - shape_offsets == equations.find_neighbors(feature_maps, k1, k2)).all()


def test_tied_neighbors_exclude_the_query_and_respect_views():
    block, _ = create_car(3)
    indices = block.search(mx.nd.ones((6, 9, 16))).asnumpy().reshape(54, 10)
    query_indices = np.arange(54)[:, None]
    assert (indices != query_indices).all()
    assert (indices[:, :2] // 9 == query_indices // 9).all()
    assert (indices[:, 2:] // 9 != query_indices // 9).all()
    assert (indices // 27 == query_indices // 27).all()


@pytest.mark.parametrize("view_count", [3, 12, 20])
def test_hybridized_block_accepts_any_batch_and_map_size(view_count):
    block, weights = create_car(view_count)
    viewpoints = compute_viewpoints(view_count)
    for B, H, W in [(1, 3, 3), (3, 2, 5), (2, 1, 4)]:
        feature_maps = generate_feature_maps(B, view_count, H, W)
        expected = equations.apply_car(
            feature_maps.astype(float), viewpoints, weights, CAROptions()
        )
        actual = block(fold_views(feature_maps)).asnumpy().reshape(feature_maps.shape)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "options", [CAROptions(), CAROptions(descriptor="with-neighbour", pooling="sum")]
)
def test_hybridized_gradients_match_finite_differences(options):
    rng = np.random.default_rng(1)
    feature_maps = generate_feature_maps(2, 3, 3, 3)
    output_gradient = rng.normal(size=feature_maps.shape)
    block, weights = create_car(3, options)
    inputs = fold_views(feature_maps)
    inputs.attach_grad()
    with mx.autograd.record():
        output = block(inputs)
    output.backward(fold_views(output_gradient))
    gradients = {
        name: parameter.grad()
        for name, parameter in get_named_parameters(block).items()
        if parameter.grad_req != "null"
    }

    def compute_perturbed_loss(name, perturbation):
        values = weights | {"input": feature_maps.astype(float)}
        values[name] = values[name] + perturbation
        output = equations.apply_car(values["input"], compute_viewpoints(3), values, options, True)
        return (output * output_gradient).sum()

    for name, gradient in (gradients | {"input": inputs.grad}).items():
        direction = rng.normal(size=feature_maps.shape if name == "input" else gradient.shape)
        upper, lower = (compute_perturbed_loss(name, step * direction) for step in (1e-7, -1e-7))
        actual = gradient.asnumpy().ravel() @ direction.ravel()
        assert actual == pytest.approx((upper - lower) / 2e-7, rel=2e-3, abs=2e-3), name


def test_initial_carnet_equals_baseline():
    outputs = {}
    for model in ("carnet", "baseline"):
        network = MultiViewNet(Architecture(model), 5, 3)
        network.initialize_weights({}, [mx.cpu()], seed=3)
        network.hybridize()
        outputs[model] = run_network(network, generate_noise_views(2, 3, 3, 48, 48))
    assert outputs["carnet"][0].std() > 0
    for actual, expected in zip(outputs["carnet"], outputs["baseline"], strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_new_layers_use_msra_initialization_and_zero_gamma():
    network = MultiViewNet(Architecture(), 40)
    network.initialize_weights({}, [mx.cpu()])
    weights = network.get_weights()
    fan_in_by_layer = {
        "from_source": 262,
        "from_geometry": 262,
        "mlp.fc2": 64,
        "mlp.fc3": 128,
        "output.fc": 256,
    }
    for layer, fan_in in fan_in_by_layer.items():
        expected_std = (2 / fan_in) ** 0.5
        assert weights[f"added4_0.{layer}.weight"].std() == pytest.approx(expected_std, rel=0.12)
    assert weights["classifier.weight"].std() == pytest.approx((2 / 512) ** 0.5, rel=0.03)
    assert not weights["added4_1.output.norm.gamma"].any()
    assert (weights["added4_1.mlp.norm3.gamma"] == 1).all()
    assert list(network.get_blocks())[9:13] == ["res4_0", "added4_0", "res4_1", "added4_1"]


@pytest.mark.parametrize(("model", "megabytes"), [("baseline", 44.8), ("carnet", 45.8)])
def test_model_size_with_40_classes_matches_expected_megabytes(model, megabytes):
    network = MultiViewNet(Architecture(model), 40)
    network.initialize_weights({}, [mx.cpu()])
    byte_count = sum(weight.nbytes for weight in network.get_weights().values())
    assert round(byte_count / 1e6, 1) == megabytes


def test_descriptor_is_invariant_only_to_joint_permutation_of_views_and_cameras():
    permutation, views = [2, 0, 3, 1], generate_noise_views(2, 4, 3, 48, 48)
    network = create_randomized_network(Architecture(), 4)
    permuted_network = MultiViewNet(Architecture(), 4, compute_viewpoints(4)[permutation])
    permuted_network.initialize_weights(network.get_weights(), [mx.cpu()])
    expected = run_network(network, views)[1]
    actual = run_network(permuted_network, views[:, permutation])[1]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert np.abs(run_network(network, views[:, permutation])[1] - expected).max() > 1e-3


def test_descriptor_is_independent_of_the_batch():
    network = create_randomized_network(Architecture())
    network.hybridize()
    views = generate_noise_views(3, 3, 3, 40, 40)
    batch_descriptors = run_network(network, views)[1]
    for index in range(3):
        descriptor = run_network(network, views[index : index + 1])[1][0]
        np.testing.assert_allclose(descriptor, batch_descriptors[index], rtol=1e-4, atol=1e-5)


def test_car_trains_inside_any_gluon_network():
    network = nn.HybridSequential()
    network.add(nn.Conv2D(16, 3), CAR(16, cameras=3), nn.GlobalAvgPool2D(), nn.Dense(2))
    network.initialize()
    network.hybridize()
    with mx.autograd.record():
        loss = network(mx.nd.array(generate_noise_views(6, 3, 6, 6))).square().sum()
    loss.backward()
    assert np.abs(network[1].output.norm.gamma.grad().asnumpy()).max() > 0


@pytest.mark.parametrize("bias", [-1.0, -1e4])
def test_integrating_block_has_finite_gradients_when_all_importances_are_negative(bias):
    block = IntegratingBlock(16)
    block.initialize()
    block.importance.score.bias.set_data(mx.nd.array([bias]))
    block.hybridize()
    view_features = mx.nd.array(generate_feature_maps(2, 4, 1, 1)[..., 0, 0])
    with mx.autograd.record():
        pooled = block(view_features)
    pooled.backward(view_features[:, 0])
    np.testing.assert_allclose(pooled.asnumpy(), view_features.asnumpy().mean(1), atol=1e-5)
    gradient = block.importance.score.weight.grad().asnumpy()
    assert np.isfinite(gradient).all() and np.abs(gradient).max() > 1e-3
