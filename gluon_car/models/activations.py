"""Capture a network's intermediate activations for one shape, and plot them.

`layers` defines the letters in array shapes; S is the image size and K the neighbor count.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.data.sampling import stack_views
from gluon_car.models.attention import RegionAttention
from gluon_car.models.car import CAR
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.network import MultiViewNet
from gluon_car.models.pooling import IntegratingBlock
from gluon_car.reports.visualizations import (
    Region,
    plot_attention,
    plot_correspondences,
    plot_distances,
    plot_view_weights,
)

ViewPosition = tuple[int, float, float]  # a zero-based view index, then x and y in [0, 1]

_STAGE_NAMES = ("res3", "res4", "res5")


def capture_activations(network: MultiViewNet, views: np.ndarray) -> dict[str, np.ndarray]:
    """Run the unhybridized `network` on `views` (M, 1 or 3, S, S), and return its activations.

    `res3`, `res4` and `res5` (M, C, H, W) are the outputs of each stage's last residual block. If
    present, `neighbours` (M, P, K) or `attention` (1, M P, M P) is from the last added block, and
    `view_weights` (1, M) is from the Integrating block.
    """
    hooked_blocks: dict[str, Any] = {}
    for name, block in network.get_blocks().items():
        if name.startswith(_STAGE_NAMES):
            hooked_blocks[name[:4]] = block
        elif isinstance(block, CAR):
            hooked_blocks["neighbours"] = block.search
        elif isinstance(block, RegionAttention):
            hooked_blocks["attention"] = block.weights
    if isinstance(network.trunk.over_views, IntegratingBlock):
        hooked_blocks["view_weights"] = network.trunk.over_views.importance

    activations: dict[str, np.ndarray] = {}

    def record_output(name: str, block: Any, inputs: Any, output: Any) -> None:
        activations[name] = output.asnumpy()

    hooks = [
        block.register_forward_hook(partial(record_output, name))
        for name, block in hooked_blocks.items()
    ]
    network(mx.nd.array(stack_views([views])))
    for hook in hooks:
        hook.detach()
    return activations


def write_visualizations(
    network: MultiViewNet, views: np.ndarray, position: ViewPosition | None, output_directory: Path
) -> list[Path]:
    """Write each plot that applies to `network` into `output_directory`, and return the paths.

    The source region is at `position`. If that is None, up to three salient regions are used.
    """
    activations = capture_activations(network, views)
    positions = [position] if position else _find_salient_positions(views, activations["res4"])
    distance_maps = {}
    for stage in _STAGE_NAMES:
        feature_map = activations[stage]
        view, row, column = _to_region(positions[0], feature_map.shape[2])
        source_feature = feature_map[view, :, row, column, None, None]
        distance_maps[stage.upper()] = np.linalg.norm(feature_map - source_feature, axis=1)
    grid_size = activations["res4"].shape[2]
    source, path = _to_region(positions[0], grid_size), output_directory / "distances.png"
    paths = [plot_distances(views, source, grid_size, distance_maps, path)]

    if "neighbours" in activations:
        grid_size = round(activations["neighbours"].shape[1] ** 0.5)
        indices = activations["neighbours"].reshape(len(views), grid_size, grid_size, -1)
        correspondences = {
            source: [_unravel_region_index(int(index), grid_size) for index in indices[source]]
            for source in _to_regions(positions, grid_size)
        }
        path = output_directory / "correspondences.png"
        paths.append(plot_correspondences(views, grid_size, correspondences, path))
    if "attention" in activations:
        grid_size = round((activations["attention"].shape[1] / len(views)) ** 0.5)
        attention = activations["attention"].reshape((len(views), grid_size, grid_size) * 2)
        attention_maps = {source: attention[source] for source in _to_regions(positions, grid_size)}
        paths.append(plot_attention(views, attention_maps, output_directory / "attention.png"))
    if "view_weights" in activations:
        view_weights = activations["view_weights"][0]
        paths.append(plot_view_weights(views, view_weights, output_directory / "view_weights.png"))
    return paths


def _find_salient_positions(views: np.ndarray, feature_map: np.ndarray) -> list[ViewPosition]:
    """Return one position in each of up to three evenly spaced `views`.

    Each is the view's foreground region with the largest feature norm in `feature_map`.
    """
    grid_size, image_size = feature_map.shape[2], views.shape[2]
    centers = ((np.arange(grid_size) + 0.5) * image_size / grid_size).astype(int)
    is_foreground = (views < 255).any(axis=1)[:, centers][:, :, centers]
    saliency = np.linalg.norm(feature_map, axis=1) * (is_foreground + 1e-3)
    positions = []
    for view in sorted({len(views) * sixths // 6 for sixths in (1, 3, 5)}):
        row, column = divmod(int(saliency[view].argmax()), grid_size)
        positions.append((view, (column + 0.5) / grid_size, (row + 0.5) / grid_size))
    return positions


def _to_region(position: ViewPosition, grid_size: int) -> Region:
    view, x, y = position
    return view, min(int(y * grid_size), grid_size - 1), min(int(x * grid_size), grid_size - 1)


def _to_regions(positions: list[ViewPosition], grid_size: int) -> list[Region]:
    return [_to_region(position, grid_size) for position in positions]


def _unravel_region_index(index: int, grid_size: int) -> Region:
    return index // grid_size**2, index // grid_size % grid_size, index % grid_size
