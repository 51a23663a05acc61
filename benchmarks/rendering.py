"""Time reading a file and rendering 12 views at 224 px, compared with trimesh and pyrender."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Peer, measure_median_seconds, sample_paths_evenly
from gluon_car import ViewSettings, read_shape, render, render_files
from gluon_car.rendering.cameras import compute_camera_axes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="ModelNet10's directory")
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--shapes", type=int, default=40)
    options = parser.parse_args()
    paths = sample_paths_evenly(options.data, "*/*/*.off", options.shapes)
    axes = compute_camera_axes(12).tolist()
    peer = Peer(options.peers, "benchmarks.peer_pyrender")

    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "peer.npy")
        peer.call("save_silhouettes", path=paths[0], axes=axes, output_path=output_path)
        peer_masks = np.load(output_path)
    masks = render(read_shape(paths[0]), ViewSettings())[:, 0] < 255
    iou = (masks & peer_masks).sum() / (masks | peer_masks).sum()
    print(f"The first shape's silhouettes have an intersection over union of {iou:.1%}")

    with tempfile.TemporaryDirectory() as directory:

        def render_to_arrays():
            for path in paths:
                render(read_shape(path), ViewSettings())

        def render_to_files():
            render_files(paths, tempfile.mkdtemp(dir=directory))

        cases = [("arrays", None, render_to_arrays), ("PNG files", directory, render_to_files)]
        for output_type, output_directory, job in cases:
            peer_job = peer.prepare_job(paths=paths, axes=axes, output_directory=output_directory)
            medians = measure_median_seconds({"peer": peer_job, "gluon-car": job}, round_count=3)
            peer_ms, own_ms = (1000 * seconds / len(paths) for seconds in medians.values())
            print(
                f"To {output_type}: {own_ms:.1f} ms per file, peer {peer_ms:.0f} ms; "
                f"speedup {peer_ms / own_ms:.1f}"
            )
    peer.close()


if __name__ == "__main__":
    main()
