"""Benchmarks of indexing, search and the server: `python -m benchmarks.library.NAME`."""
