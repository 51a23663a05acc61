"""Geometry processing: canonical poses, bounding boxes, registration and surface comparison."""
