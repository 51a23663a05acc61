"""PLY meshes, clouds and Gaussian splats."""
