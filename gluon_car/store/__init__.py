"""Model files, the registry that resolves model names, and pretrained backbone weights."""
