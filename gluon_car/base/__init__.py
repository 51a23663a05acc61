"""Shared infrastructure: errors, options, limits, file I/O, concurrency, downloads and caching."""
