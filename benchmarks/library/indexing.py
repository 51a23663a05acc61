"""Throughput of the whole `index` command, compared with a PyTorch script."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import Peer, measure_median_seconds, sample_paths_evenly, time_job
from gluon_car.encoders.siglip import load_siglip
from gluon_car.rendering.cameras import compute_camera_axes
from gluon_car.runtime.openvino_core import has_bfloat16

PEER_SHAPE_COUNT = 8
WARM_UP_SHAPE_COUNT = 10


def measure_peer_throughput(peer_python, paths):
    """Return the PyTorch script's shapes per second, excluding its startup."""
    peer = Peer(peer_python, "benchmarks.library.peer_indexing")
    job = peer.prepare_job(
        paths=paths,
        axes=compute_camera_axes(12).tolist(),
        model_directory=load_siglip().directory.absolute(),
        use_bfloat16=has_bfloat16(),
    )
    seconds = measure_median_seconds({"peer": job}, 1)["peer"]
    peer.close()
    return len(paths) / seconds


def time_index_command(paths):
    """Return the seconds that `index` takes, including startup, on a new library of `paths`."""
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "library")
        library.mkdir()
        for file_index, path in enumerate(paths):
            shutil.copy(path, library / f"{file_index}.off")
        command = [sys.executable, "-m", "gluon_car", "index", library, "--out", f"{library}.index"]
        timeout = 60 + 2 * len(paths)
        return time_job(
            partial(subprocess.run, command, capture_output=True, check=True, timeout=timeout)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a directory of OFF files")
    parser.add_argument("--peers", required=True, help="a Python with requirements-peers.txt")
    parser.add_argument("--shapes", type=int, default=300)
    options = parser.parse_args()
    paths = sample_paths_evenly(options.data, "**/*.off", options.shapes)

    peer_paths = paths[:: len(paths) // PEER_SHAPE_COUNT]
    throughputs = {
        "PyTorch script, once loaded": measure_peer_throughput(options.peers, peer_paths)
    }
    time_index_command(paths[:WARM_UP_SHAPE_COUNT])  # fills the caches of compiled code
    throughputs["gluon-car index"] = len(paths) / time_index_command(paths)
    for name, throughput in throughputs.items():
        print(f"{name:28}{throughput:6.2f} shapes/s")


if __name__ == "__main__":
    main()
