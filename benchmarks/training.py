"""A training step of CAR-Net at 224 px: `train` on each engine, against `peer_torch`.

Our times come from `log.jsonl`, so they include waiting for data and the update. The first epoch
builds or compiles the graph, and is left out. The peer is timed before and after each of our runs.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.harness import Peer, time_job
from gluon_car import ViewSettings, render, train
from gluon_car.data.sampling import stack_views
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.shapes.formats.off import write_off
from gluon_car.shapes.synthetic import SUBCATEGORIES, generate_shape
from gluon_car.training.backend import select_backend

TRAINING_VARIANTS = {
    "gluon": {"engine": "gluon"},
    "torch-eager": {"engine": "torch", "compile": False},
    "torch-compiled": {"engine": "torch", "compile": True},
}
# The engine gives glibc these settings, so the peer gets them too.
PEER_ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def write_training_shapes(directory, shape_count):
    """Write `shape_count` synthetic meshes in two classes, and return them."""
    shapes = []
    for seed, kind in enumerate(islice(cycle(SUBCATEGORIES), shape_count)):
        path = directory / f"class{seed % 2}" / "train" / f"{seed}.off"
        path.parent.mkdir(parents=True, exist_ok=True)
        shapes.append(generate_shape(*kind, seed))
        path.write_bytes(write_off(shapes[-1]))
    return shapes


def time_training_steps(
    view_count, device, variants, peer_python, batch_size, step_count, epoch_count=4
):
    """Print the milliseconds per shape of the peer and of each of `variants`."""
    dtype = select_backend("torch", device).resolve_dtype("auto")
    shape_count = batch_size * step_count
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        shapes = write_training_shapes(directory / "shapes", shape_count)
        options = {
            "data": directory / "shapes", "recipe": "paper", "views": view_count, "rate": 1e-4,
            "batch_size": batch_size, "micro_batch": batch_size, "arithmetic": dtype,
            "devices": device, "calibrate": False, "checkpoint_seconds": 1e9,
        }  # fmt: skip
        train(**options, engine="torch", epochs=0, out=directory / "initial")
        view_sets = [render(shape, ViewSettings(view_count)) for shape in shapes]
        np.save(directory / "views.npy", stack_views(view_sets, np.uint8))
        os.environ.update(PEER_ALLOCATOR_SETTINGS)  # read only when a process starts
        peer = Peer(peer_python, "benchmarks.peer_torch")
        peer_jobs = {
            f"peer, {mode}": peer.prepare_job(
                weights=directory / "initial/model.safetensors",
                views=directory / "views.npy",
                cameras=compute_viewpoints(view_count).tolist(),
                setting=f"channels-last {dtype} {mode}",
                training=True,
                batch_size=batch_size,
                device="cpu" if device == "cpu" else "cuda",
            )
            for mode in ("eager", "compile")
        }
        for job in peer_jobs.values():
            job()
        seconds = {name: [time_job(job)] for name, job in peer_jobs.items()}
        waiting_fractions = {}
        for name in variants:
            train(**options, **TRAINING_VARIANTS[name], epochs=epoch_count, out=directory / name)
            log = list(map(json.loads, (directory / name / "log.jsonl").read_text().splitlines()))
            seconds[name] = [entry["seconds"] for entry in log[1:]]
            waiting_seconds = sum(entry["waiting_seconds"] for entry in log[1:])
            waiting_fractions[name] = waiting_seconds / sum(seconds[name])
            for peer_name, job in peer_jobs.items():
                seconds[peer_name].append(time_job(job))
        peer.close()
    medians = {name: statistics.median(samples) for name, samples in seconds.items()}
    print(f"{view_count} views, batch size {batch_size}, {dtype} on {device}")
    print(f"  {'':16}{'ms a shape':>12}{'over eager':>12}{'over compiled':>15}{'waiting':>9}")
    for name, median in medians.items():
        row = f"  {name:16}{1000 * median / shape_count:12.3f}"
        if name in variants:
            eager, compiled = (medians[peer_name] / median for peer_name in peer_jobs)
            row += f"{eager:12.2f}{compiled:15.2f}{waiting_fractions[name]:9.1%}"
        print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="the peers' python")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--views", type=int, nargs="+", default=[12, 20])
    parser.add_argument(
        "--variants", nargs="+", choices=TRAINING_VARIANTS, default=TRAINING_VARIANTS
    )
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1, help="in an epoch")
    arguments = parser.parse_args()
    for view_count in arguments.views:
        time_training_steps(
            view_count,
            arguments.device,
            arguments.variants,
            arguments.peers,
            arguments.batch_size,
            arguments.steps,
        )


if __name__ == "__main__":
    main()
