"""The rendering baseline: trimesh and pyrender on llvmpipe. Runs in the peers' environment."""

import os

os.environ["PYOPENGL_PLATFORM"] = "egl"
os.environ["EGL_PLATFORM"] = "surfaceless"

import numpy as np
import pyrender
import trimesh
from PIL import Image

from benchmarks.harness import serve_peer_requests


def render_views(renderer, path, axes):
    mesh = trimesh.load(path, process=False, force="mesh")
    mesh.vertices -= mesh.centroid
    mesh.vertices /= np.linalg.norm(mesh.vertices, axis=1).max()
    material = pyrender.MetallicRoughnessMaterial(metallicFactor=0, doubleSided=True)
    scene = pyrender.Scene(bg_color=[1, 1, 1, 1], ambient_light=[0.3] * 3)
    scene.add(pyrender.Mesh.from_trimesh(mesh, material, smooth=False))
    camera = scene.add(pyrender.PerspectiveCamera(2 * np.arcsin(1 / 3), znear=1, zfar=5))
    scene.add(pyrender.DirectionalLight(intensity=1), parent_node=camera)
    images = []
    for camera_axes in np.array(axes):
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = camera_axes.T, 3 * camera_axes[2]
        scene.set_pose(camera, pose)
        images.append(renderer.render(scene, pyrender.RenderFlags.SKIP_CULL_FACES))
    return images


def save_silhouettes(path, axes, output_path):
    np.save(
        output_path,
        [depth > 0 for _, depth in render_views(pyrender.OffscreenRenderer(224, 224), path, axes)],
    )


def prepare_job(paths, axes, output_directory=None):
    renderer = pyrender.OffscreenRenderer(224, 224)

    def render_all():
        for shape_index, path in enumerate(paths):
            for view_index, (color, _) in enumerate(render_views(renderer, path, axes)):
                if output_directory:  # grayscale and fastest compression, like gluon-car
                    Image.fromarray(color[..., 0]).save(
                        f"{output_directory}/{shape_index}_{view_index}.png", compress_level=1
                    )

    return render_all


if __name__ == "__main__":
    serve_peer_requests(prepare_job, save_silhouettes)
