"""Wavefront OBJ and its MTL material libraries."""
