"""Every architecture variant: its equations, serialization, export and one training step."""

import importlib.util

import numpy as np
import pytest

from gluon_car import UserError, ViewSettings, load_network, load_torch_module, train
from gluon_car.experiments.tables import load_tables
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.serialization import save_model
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.runtime.openvino_core import get_compile_options, get_core
from gluon_car.store.architecture import Architecture
from gluon_car.store.model_file import ModelInfo, read_model
from gluon_car.training.config import create_config
from gluon_car.training.recipes import RECIPES
from tests.support import equations
from tests.support.networks import (
    create_randomized_network,
    create_trainer,
    generate_noise_views,
    randomize_weights,
    run_network,
    run_training_step,
)

OPTION_SETS = [row.flags for table in load_tables().values() for row in table.rows]
OPTION_SETS += [{"viewpoint_terms": False, "position_terms": False}, {"k1": 0}, {"k2": 0}]
OPTIONS_BY_ARCHITECTURE = {
    create_config(**options).architecture: options
    for options in OPTION_SETS
    # The endpoints of the K1 and K2 sweeps are sufficient.
    if options.get("k1") not in (3, 4, 5) and options.get("k2") not in (2, 4, 16)
}
VIEW_COUNT, IMAGE_SIZE = 5, 48


def assert_blocks_match_equations(network, architecture):
    rng = np.random.default_rng(0)
    for name, block in network.get_blocks().items():
        if name.startswith("added"):
            channels = architecture.get_channel_count(int(name[5]))
            inputs = rng.normal(0, 0.3, (2, VIEW_COUNT, channels, 3, 4))
            weights = randomize_weights(block)
            if architecture.model == "carnet":
                viewpoints = compute_viewpoints(VIEW_COUNT)
                expected = equations.apply_car(inputs, viewpoints, weights, architecture.car)
            elif architecture.model == "nonlocal":
                expected = equations.apply_attention(inputs, weights, "across", is_scaled=False)
            else:
                normalization = architecture.normalisation
                expected = equations.apply_attention(inputs, weights, normalization, is_scaled=True)
            actual = block(mx.nd.array(inputs.reshape(-1, *inputs.shape[2:]))).asnumpy()
            np.testing.assert_allclose(actual.reshape(inputs.shape), expected, rtol=1e-3, atol=1e-3)

    view_features = rng.normal(size=(2, VIEW_COUNT, architecture.get_channel_count(5)))
    pooling = network.trunk.over_views
    if architecture.model == "relation" and architecture.integrating:
        expected = equations.apply_integrating_block(view_features, randomize_weights(pooling))
    else:
        expected = view_features.max(1) if architecture.model == "mvcnn" else view_features.mean(1)
    np.testing.assert_allclose(pooling(mx.nd.array(view_features)).asnumpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "architecture",
    [
        # Each takes 6 s, so only the models with their default options run without `-m slow`.
        pytest.param(architecture, marks=[pytest.mark.slow] * (not options.keys() <= {"model"}))
        for architecture, options in OPTIONS_BY_ARCHITECTURE.items()
    ],
    ids=lambda architecture: str(OPTIONS_BY_ARCHITECTURE[architecture])[:60],
)
def test_variant_matches_equations_exports_and_trains(architecture, tmp_path, request):
    if architecture != Architecture():
        request.getfixturevalue("narrow_resnet")
    network = create_randomized_network(architecture, VIEW_COUNT)
    views = generate_noise_views(3, VIEW_COUNT, 3, IMAGE_SIZE, IMAGE_SIZE)
    assert_blocks_match_equations(network, architecture)

    initial_weights, expected_outputs = network.get_weights(), run_network(network, views)
    path = tmp_path / "model.safetensors"
    info = ModelInfo(architecture, ViewSettings(VIEW_COUNT, IMAGE_SIZE), tuple("abcd"))
    save_model(path, info, initial_weights)
    np.testing.assert_array_equal(run_network(load_network(path), views)[0], expected_outputs[0])

    graph = get_core().read_model(read_model(path).to_onnx(), b"")
    compiled = get_core().compile_model(graph, "CPU", get_compile_options("float32", "LATENCY"))
    openvino_outputs = compiled(views)
    graph_outputs = [openvino_outputs["scores"], openvino_outputs["descriptor"]]
    if importlib.util.find_spec("torch"):
        import torch

        torch_outputs = load_torch_module(path)(torch.from_numpy(views))
        graph_outputs += [output.detach().numpy() for output in torch_outputs]
    for actual, expected in zip(graph_outputs, expected_outputs * 2, strict=False):
        errors = np.linalg.norm(actual - expected, axis=1)
        errors /= np.linalg.norm(expected, axis=1)
        # Rounding may swap two neighbors at almost equal distances.
        assert np.median(errors) < 1e-3 and errors.max() < 0.03
    path.unlink()

    recipe = RECIPES["paper"]
    assert np.isfinite(
        run_training_step(create_trainer(network, recipe, view_count=VIEW_COUNT), views)
    )
    for name, weight in network.get_weights().items():
        assert np.isfinite(weight).all(), name
        if name.endswith("weight"):  # the update must be more than weight decay
            decayed = initial_weights[name] * (1 - 5e-4 * recipe.compute_learning_rate(name, 0))
            assert np.abs(weight - decayed).max() > 1e-7, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": 1}, "k2=8 is too large"),
        ({"stages": [5], "image_size": 32}, "k1=2 is too large"),
        ({"model": "baseline", "k2": 4}, "k2 applies to model='carnet'"),
        ({"model": "mvcnn", "stages": [4]}, "stages does not apply"),
        ({"stages": [6]}, "from 2 to 5"),
        ({"k1": 0, "k2": 0}, "both 0"),
        ({"integrating": False}, "model='relation' only"),
        ({"model": "relation", "stages": [2], "views": 20, "image_size": 1024}, "GB of memory"),
    ],
)
def test_invalid_architecture_raises_before_training(options, message, dataset_directory, tmp_path):
    with pytest.raises(UserError, match=message):
        train(data=dataset_directory, out=tmp_path, **options)
    assert not (tmp_path / "settings.json").exists()
