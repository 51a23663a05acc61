"""`load_torch_module`: a saved model as a PyTorch module."""

import copy
import io
import sys

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from gluon_car import UserError, export, load_network, load_torch_module
from gluon_car.store.graph_annotations import GraphAnnotations
from gluon_car.store.model_file import read_model
from gluon_car.torch_engine.module import GraphModule
from tests.support.helpers import run_python
from tests.support.networks import generate_noise_views, run_network

VIEWS = generate_noise_views(2, 3, 3, 64, 64)


@pytest.fixture(scope="module")
def stored_model(trained_run):
    return read_model(trained_run / "model.safetensors")


def remove_annotations(graph):
    """Return `graph` as releases before the annotations stored it."""
    model = onnx.load_from_string(graph)
    model.graph.doc_string = ""
    return model.SerializeToString()


def test_module_matches_gluon_and_needs_neither_mxnet_nor_openvino(trained_run, tmp_path):
    np.save(tmp_path / "views.npy", VIEWS)
    code = """
import sys, numpy as np, torch
sys.modules.update(mxnet=None, openvino=None)
import gluon_car
logits, _ = gluon_car.load_torch_module(sys.argv[1])(torch.tensor(np.load(sys.argv[2])))
np.save(sys.argv[2], logits.detach().numpy())
"""
    run_python(code, trained_run, tmp_path / "views.npy")
    expected, _ = run_network(load_network(trained_run / "model.safetensors"), VIEWS)
    np.testing.assert_allclose(np.load(tmp_path / "views.npy"), expected, atol=1e-3)


def test_fine_tuning_matches_with_and_without_graph_annotations(stored_model):
    states = []
    for graph in (stored_model.graph, remove_annotations(stored_model.graph)):
        module = GraphModule(graph, stored_model.weights).train()
        torch.manual_seed(0)
        first, second = (module(torch.tensor(VIEWS)) for _ in range(2))
        assert not torch.equal(first[0], second[0]), "dropout must change the logits"
        assert torch.equal(first[1], second[1]), "dropout must not change the descriptors"
        functional.cross_entropy(first[0], torch.arange(2)).backward()
        gradients = {f"{name}.grad": weight.grad for name, weight in module.named_parameters()}
        states.append(module.state_dict() | gradients)
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert {name for name in states[0] if not name.endswith(".grad")} == set(stored_model.weights)
    for name, is_updated in (("bn1.running_mean", True), ("pixels.norm.running_mean", False)):
        assert np.array_equal(states[0][name], stored_model.weights[name]) != is_updated


def test_annotations_of_a_released_graph_are_inferred():
    """The shipped `modelnet10` was stored before graphs had annotations."""
    module = load_torch_module("modelnet10")
    annotations = module.annotations
    assert not annotations.searches, "this model has annotations now; store an earlier graph"
    assert list(annotations.dropout_rates.values()) == [0.5]
    # One after the pixels and five in each CAR block, less the last search's, whose integer output
    # was renamed.
    assert (len(annotations.fixed_batchnorms), len(annotations.stop_gradients)) == (1, 10)
    buffer_names = {name for name, _ in module.named_buffers()}
    assert all("running_" in name or name.startswith("pixels.") for name in buffer_names)
    assert not any("running_" in name for name, _ in module.named_parameters())


def test_copied_and_unpickled_modules_return_equal_outputs(stored_model):
    module, file = GraphModule(stored_model.graph, stored_model.weights).eval(), io.BytesIO()
    grey_views = torch.tensor(VIEWS[:, :, :1]).to(torch.uint8)
    expected = module(grey_views.expand(-1, -1, 3, -1, -1).float())
    torch.save(module, file)
    file.seek(0)
    for duplicate in (copy.deepcopy(module), torch.load(file, weights_only=False)):
        torch.testing.assert_close(duplicate(grey_views), expected)


def test_invalid_requests_raise_user_errors(trained_run, stored_model, tmp_path, monkeypatch):
    module = GraphModule(stored_model.graph, stored_model.weights)
    with pytest.raises(UserError, match=r"\(B, 3, 1 or 3, S, S\), got \(3, 2, 3, 64, 64\)"):
        module(torch.tensor(VIEWS).transpose(0, 1))
    model = onnx.load_from_string(stored_model.graph)
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Selu"
    assert GraphAnnotations.from_graph(model.graph).searches
    with pytest.raises(UserError, match="does not implement the ONNX operator Selu"):
        GraphModule(model.SerializeToString(), stored_model.weights)(torch.tensor(VIEWS))
    with pytest.raises(UserError, match="is an ONNX export"):
        load_torch_module(export(trained_run, tmp_path / "model.onnx"))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"pip install '\.\[torch\]'"):
        load_torch_module(trained_run)
