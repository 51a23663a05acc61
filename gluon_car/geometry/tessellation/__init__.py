"""Estimates of the smooth surface that a mesh approximates: facets, chord errors and fits."""
