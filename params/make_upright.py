"""Write upright.safetensors: the MLP that scores a shape's six candidate orientations.

It is trained on the first 80 training shapes of each ModelNet40 class, as +Z up point clouds:
python params/make_upright.py ModelNet40-points
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from gluon_car.base.distances import softmax
from gluon_car.encoders.orientation_features import compute_candidate_orientations
from gluon_car.encoders.upright_orientation import NETWORK_PATH, score_orientations
from gluon_car.geometry.canonical_pose import normalize_points

_SHAPES_PER_CLASS, _HIDDEN_SIZE, _STEP_COUNT, _BATCH_SIZE = 80, 64, 600, 64
_INPUT_NOISE_STD, _LEARNING_RATE, _WEIGHT_DECAY = 0.7, 0.01, 0.1
_Z_UP_INDEX = 4  # among the six candidate orientations


def train_network(features: np.ndarray) -> dict[str, np.ndarray]:
    """Return MLP weights for `features` (N, 6, F), by AdamW on the six-way cross-entropy."""
    rng, feature_count = np.random.default_rng(0), features.shape[-1]
    mean, std = features.mean(axis=(0, 1)), features.std(axis=(0, 1)) + 1e-3
    parameters = hidden_weight, bias, output_weight = (
        rng.normal(0, feature_count**-0.5, (feature_count, _HIDDEN_SIZE)),
        np.zeros(_HIDDEN_SIZE),
        rng.normal(0, _HIDDEN_SIZE**-0.5, _HIDDEN_SIZE),
    )
    moments = [np.zeros((2, *parameter.shape)) for parameter in parameters]
    for step in range(1, _STEP_COUNT + 1):
        batch = (features[rng.integers(len(features), size=_BATCH_SIZE)] - mean) / std
        inputs = rng.normal(batch, _INPUT_NOISE_STD).reshape(-1, feature_count)
        activations = np.maximum(inputs @ hidden_weight + bias, 0)
        probabilities = softmax((activations @ output_weight).reshape(-1, 6))
        logit_gradient = (probabilities - np.eye(6)[_Z_UP_INDEX]).ravel() / _BATCH_SIZE
        hidden_gradient = np.outer(logit_gradient, output_weight) * (activations > 0)
        gradients = (
            inputs.T @ hidden_gradient,
            hidden_gradient.sum(axis=0),
            activations.T @ logit_gradient,
        )
        for parameter, (first_moment, second_moment), gradient in zip(
            parameters, moments, gradients, strict=True
        ):
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient**2 - second_moment)
            update = first_moment / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-8)
            update += _WEIGHT_DECAY * parameter
            parameter -= _LEARNING_RATE * (1 - step / _STEP_COUNT) * update
    # Fold the input standardization into the first layer.
    hidden_weight = hidden_weight / std[:, None]
    weights = {
        "hidden": hidden_weight,
        "bias": bias - mean @ hidden_weight,
        "output": output_weight,
    }
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def main(dataset_directory: Path) -> None:
    paths = [
        path
        for class_directory in sorted(dataset_directory.iterdir())
        for path in sorted(class_directory.glob("train/*"))[:_SHAPES_PER_CLASS]
    ]
    clouds = (normalize_points(np.load(path)) for path in paths)
    features = np.array([compute_candidate_orientations(cloud, np.eye(3))[1] for cloud in clouds])
    weights = train_network(features)
    safetensors.numpy.save_file(weights, NETWORK_PATH)
    is_correct = score_orientations(features, weights).argmax(axis=1) == _Z_UP_INDEX
    print(f"Training accuracy: {is_correct.mean():.1%} of {len(paths)} shapes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
