"""The 3D viewer in a browser."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image

from gluon_car.server.services.previews import encode_distance_preview, encode_viewer_geometry
from gluon_car.shapes import read_colored_shape
from gluon_car.shapes.structures import replace_vertices
from tests.support.textured_gltf import BLUE, GREEN, write_texture, write_textured_gltf


def test_viewer_draws_texture_then_distances_then_gray(page, tmp_path):
    write_texture(tmp_path / "t.png", [[GREEN], [BLUE]])
    square = read_colored_shape(write_textured_gltf(tmp_path / "a.gltf", "t.png"))
    square = replace_vertices(square, square.vertices[:, [0, 2, 1]])
    page.goto("/search")
    page.evaluate(
        """async () => {
            const { ShapeViewer } = await import("/static/components/shape-viewer.js");
            window.viewer = new ShapeViewer(new AbortController().signal);
            Object.assign(viewer.element.style, { position: "fixed", inset: "20%", zIndex: 9 });
            document.body.append(viewer.element);
        }"""
    )

    def show_geometry(geometry):
        """Display `geometry`, and return the RGB colors above and below the canvas center."""
        page.route("**/api/test", lambda route: route.fulfill(body=geometry), times=1)
        page.evaluate("viewer.showGeometry('/test').then(() => new Promise(requestAnimationFrame))")
        pixels = np.asarray(Image.open(io.BytesIO(page.locator("canvas").screenshot())), int)
        height, width, _ = pixels.shape
        return pixels[[height // 2 - 20, height // 2 + 20], width // 2, :3]

    assert show_geometry(encode_viewer_geometry(square)).argmax(axis=1).tolist() == [1, 2]
    colors = show_geometry(encode_distance_preview(square, np.ones(4), 1))
    assert (colors[:, 0] > 2 * colors[:, 1]).all()
    colors = show_geometry(encode_viewer_geometry(replace(square, appearance=None)))
    assert np.ptp(colors) < 25 and 60 < colors.mean() < 225
