"""A k-nearest-neighbor operator for the CAR block, which computes distances one view at a time."""

import torch
from torch import Tensor


@torch.library.custom_op("gluon_car::search_neighbors", mutates_args=())
def search_neighbors(regions: Tensor, view_count: int, k1: int, k2: int) -> Tensor:
    """Return the neighbor indices (B M, P, k1 + k2) into the flattened `regions` (B M, P, C).

    B is the batch size, M is `view_count`, P the regions per view and C the channel count. A
    region's `k1` nearest in its own view come first, then its `k2` nearest in the other views.
    """
    image_count, region_count, channel_count = regions.shape
    rows = regions.reshape(-1, view_count * region_count, channel_count)
    with torch.autocast(rows.device.type, enabled=False):
        indices = _search_neighbors_per_view(rows, region_count, k1, k2)
    first_rows = torch.arange(len(rows), device=rows.device) * rows.shape[1]
    return (indices + first_rows[:, None, None]).reshape(image_count, region_count, k1 + k2)


@search_neighbors.register_fake
def _create_empty_result(regions: Tensor, view_count: int, k1: int, k2: int) -> Tensor:
    return regions.new_empty((*regions.shape[:2], k1 + k2), dtype=torch.int64)


def _search_neighbors_per_view(rows: Tensor, region_count: int, k1: int, k2: int) -> Tensor:
    """Return the neighbors (B, M P, k1 + k2) of `rows` (B, M P, C), indexed within each shape."""
    rows = rows.float()
    half_norms = rows.square().sum(2)[:, None] / 2
    blocks = []
    for start in range(0, rows.shape[1], region_count):
        view = slice(start, start + region_count)
        # Half the squared distance, less a constant for each query: (B, P, M P)
        distances = torch.baddbmm(half_norms, rows[:, view], rows.mT, alpha=-1)
        same_view = distances[:, :, view]
        same_view.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        same_view_indices = same_view.topk(k1, largest=False).indices + start
        same_view.fill_(torch.inf)
        blocks.append(torch.cat([same_view_indices, distances.topk(k2, largest=False).indices], 2))
    return torch.cat(blocks, 1)
