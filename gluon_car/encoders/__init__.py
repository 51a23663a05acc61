"""Encoders that map a shape, an image or a text to embeddings for search."""
