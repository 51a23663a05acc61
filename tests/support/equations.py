"""Reference implementations of the papers' equations, in float64 NumPy.

Feature maps are (B, M, C, H, W). `weights` maps a block's parameter names to arrays. Numbered
comments refer to the CAR-Net paper, whose symbols the variables follow.
"""

import numpy as np


def apply_linear(inputs, weights, layer_name):
    weight = weights[f"{layer_name}.weight"]
    return inputs @ weight.reshape(len(weight), -1).T + weights.get(f"{layer_name}.bias", 0)


def apply_batchnorm(inputs, weights, layer_name, is_training):
    rows = inputs.reshape(-1, inputs.shape[-1])
    mean = rows.mean(0) if is_training else weights[f"{layer_name}.running_mean"]
    variance = rows.var(0) if is_training else weights[f"{layer_name}.running_var"]
    normalized = (inputs - mean) / np.sqrt(variance + 1e-5)
    return normalized * weights[f"{layer_name}.gamma"] + weights[f"{layer_name}.beta"]


def apply_relu(inputs):
    return np.maximum(inputs, 0)


def apply_softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def to_regions(feature_maps):
    """Flatten `feature_maps` (B, M, C, H, W) to region features (B, M H W, C), by equation 7."""
    batch_size, _, channels, _, _ = feature_maps.shape
    return feature_maps.transpose(0, 1, 3, 4, 2).reshape(batch_size, -1, channels)


def to_feature_maps(regions, shape):
    """Invert `to_regions`, for feature maps of `shape`."""
    B, M, C, H, W = shape
    return regions.reshape(B, M, H, W, C).transpose(0, 1, 4, 2, 3)


def find_neighbors(feature_maps, k1, k2):
    """Equation 8: return indices (B, M H W, `k1` + `k2`) within each shape, by brute force."""
    _, M, _, H, W = feature_maps.shape
    view_indices = np.repeat(np.arange(M), H * W)
    neighbor_indices = []
    for regions in to_regions(feature_maps):
        neighbor_indices.append([])
        for query, feature in enumerate(regions):
            ranking = np.argsort(np.linalg.norm(regions - feature, axis=1))
            ranking = ranking[ranking != query]
            is_same_view = view_indices[ranking] == view_indices[query]
            neighbor_indices[-1].append([*ranking[is_same_view][:k1], *ranking[~is_same_view][:k2]])
    return np.array(neighbor_indices)


def apply_car(feature_maps, viewpoints, weights, options, is_training=False):
    """Apply the CAR module with `weights` and the CAROptions `options` to `feature_maps`.

    `viewpoints` (M, 3) are unit vectors. If `is_training`, BatchNorm uses batch statistics.
    """

    def apply_relu_and_batchnorm(inputs, layer_name):
        return apply_batchnorm(apply_relu(inputs), weights, layer_name, is_training)

    _, M, _, H, W = feature_maps.shape
    X = to_regions(feature_maps)  # (7); its rows are the f of (11)
    indices = find_neighbors(feature_maps, options.k1, options.k2)  # (8)
    view, row, column = np.unravel_index(np.arange(M * H * W), (M, H, W))
    v, hw = viewpoints[view], np.stack([row / max(H - 1, 1), column / max(W - 1, 1)], 1)
    f_j, v_j, hw_j = (  # (12)
        np.broadcast_to(array[..., None, :], (*indices.shape, array.shape[-1]))
        for array in (X, v, hw)
    )
    f_k = X[np.arange(len(X))[:, None, None], indices]  # (13)
    v_k, hw_k = v[indices], hw[indices]

    d = [f_j]  # (14)
    if options.viewpoint_terms:
        d += [v_k, v_j] if options.descriptor == "absolute" else [v_k - v_j]
        if options.descriptor in ("relative", "with-neighbour"):
            d.append(((v_k - v_j) ** 2).sum(-1, keepdims=True))
    if options.position_terms:
        d += [hw_k, hw_j] if options.descriptor == "absolute" else [hw_k - hw_j]
    if options.descriptor == "with-neighbour":
        d.append(f_k)
    part_names = [f"from_{part}.weight" for part in ("source", "geometry", "neighbour")]
    first_layer = {
        "fc.weight": np.concatenate([weights[name] for name in part_names if name in weights], 1),
        "fc.bias": weights["from_source.bias"],
    }

    q = apply_linear(np.concatenate(d, -1), first_layer, "fc")  # (15)
    q = apply_linear(apply_relu_and_batchnorm(q, "mlp.norm1"), weights, "mlp.fc2")
    q = apply_linear(apply_relu_and_batchnorm(q, "mlp.norm2"), weights, "mlp.fc3")
    if options.gate == "sigmoid":
        q = 1 / (1 + np.exp(-apply_batchnorm(q, weights, "mlp.norm3", is_training)))
    else:
        q = apply_relu_and_batchnorm(q, "mlp.norm3")
    y_k = f_k * q  # (16)
    pooled = getattr(np, options.pooling)(y_k, axis=2)  # (17)
    Y = apply_relu_and_batchnorm(apply_linear(pooled, weights, "output.fc"), "output.norm")
    return to_feature_maps(X + Y, feature_maps.shape)  # (10)


def apply_attention(feature_maps, weights, normalization, is_scaled):
    """Apply a self-attention block with `weights` to `feature_maps` (B, M, C, H, W).

    It is the Reinforcing block if `is_scaled`, and otherwise the nonlocal block. `normalization` is
    "across", "inside" or "both", for a softmax over all views, over each view, or their mean.
    """
    _, M, C, _, _ = feature_maps.shape
    regions = to_regions(feature_maps)
    queries, keys, values = (
        apply_linear(regions, weights, name) for name in ("query", "key", "value")
    )
    logits = queries @ keys.transpose(0, 2, 1) / (np.sqrt(C / 2) if is_scaled else 1)
    across = apply_softmax(logits)
    inside = np.concatenate([apply_softmax(view) for view in np.split(logits, M, -1)], -1) / M
    attention = {"across": across, "inside": inside, "both": (across + inside) / 2}[normalization]
    residual = apply_linear(attention @ values, weights, "output.fc")
    residual = apply_batchnorm(residual, weights, "output.norm", is_training=False)
    return to_feature_maps(regions + residual, feature_maps.shape)


def apply_integrating_block(view_features, weights):
    """Return the descriptors (B, C) of `view_features` (B, M, C)."""
    row_terms = apply_linear(view_features, weights, "importance.own")[:, :, None]
    column_terms = apply_linear(view_features, weights, "importance.other")[:, None]
    relations = apply_linear(apply_relu(row_terms + column_terms), weights, "importance.score")
    importance = relations.sum(axis=(2, 3))
    view_weights = apply_relu(importance) + 1e-3 * apply_softmax(importance)
    return np.einsum("bm,bmc->bc", view_weights / view_weights.sum(1, keepdims=True), view_features)
