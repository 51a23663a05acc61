"""Automatic model selection in the classification service."""

from types import SimpleNamespace

import pytest

from gluon_car.runtime.prediction import Prediction
from gluon_car.server.services.classification import ClassificationService
from gluon_car.shapes.synthetic import generate_shape


@pytest.mark.parametrize(
    ("default_label", "general_label", "cup_probability", "expected_model"),
    [
        ("bathtub", "bathtub", 0.1, "modelnet10"),
        ("bathtub", None, 0.9, "modelnet10"),
        ("bathtub", "cup", 0.7, "modelnet40-points"),
        (None, "cup", 0.9, "modelnet40-points"),
        (None, "bathtub", 0.1, "modelnet40-points"),
    ],
)
def test_automatic_selection_uses_in_distribution_model(
    monkeypatch, default_label, general_label, cup_probability, expected_model
):
    general_probabilities = {"cup": cup_probability, "bathtub": 1 - cup_probability}
    predictions = {
        "modelnet10": Prediction(default_label, 1, {"bathtub": 1}, "z"),
        "modelnet40-points": Prediction(general_label, 0.9, general_probabilities, "z"),
    }

    def load_model(name):
        view_settings = SimpleNamespace(source="meshes")
        model = SimpleNamespace(classify=lambda _: predictions[name], view_settings=view_settings)
        model.info = SimpleNamespace(classes=list(predictions[name].probabilities))
        return SimpleNamespace(model=model)

    service = ClassificationService(None)
    monkeypatch.setattr(service, "_load_model", load_model)
    result = service._select_model_and_classify(generate_shape("chair", "side", 0))
    assert result == (expected_model, predictions[expected_model])
