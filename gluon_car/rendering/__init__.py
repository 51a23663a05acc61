"""Camera rigs, and a software rasterizer that renders meshes and point clouds to views."""
