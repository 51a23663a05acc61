"""Connected components of an undirected graph."""

import numpy as np


def label_connected_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return each node's component index (node_count,), given `edges` (E, 2) of node indices."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]
