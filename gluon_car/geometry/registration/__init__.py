"""Registration by similarity transforms: initial rotations, ICP, and scan-to-model scoring."""
