"""Index updates: change detection, and feature extraction locally or on a Dask cluster."""
