"""All measurements on a GPU: prediction, the training step, and the paper's full recipe."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Peer, measure_median_seconds, time_job
from benchmarks.training import time_training_steps
from gluon_car import Model, render, train
from gluon_car.data.samples import collect_samples
from gluon_car.data.sampling import stack_views
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.shapes.formats.off import write_off
from gluon_car.shapes.synthetic import SUBCATEGORIES, generate_shape

PARTS = ("prediction", "step", "paper")
PEER_SETTINGS = ["eager", "channels-last bfloat16", "channels-last bfloat16 compile"]
PREDICTION_BATCH_SIZE = 16  # what our engine takes at 12 views of 112 px
# ModelNet10 accuracy and mAP in the paper, by model and view count
PUBLISHED_SCORES = {
    ("carnet", 12): "95.82, 91.53",
    ("baseline", 12): "94.38, -",
    ("carnet", 20): "99.01, 97.12",
    ("baseline", 20): "-",
}


def time_prediction(device, peer_python):
    model = Model(device=device, engine="onnxruntime", up="z")
    shapes = [generate_shape(*kind, seed) for kind in SUBCATEGORIES for seed in range(16)]
    view_sets = [render(shape, model.view_settings) for shape in shapes]
    actual, expected = (
        [output.descriptor for output in engine.run(view_sets[::8], 32)]
        for engine in (model.engine, Model(engine="onnxruntime").engine)
    )
    errors = np.linalg.norm(np.subtract(actual, expected), axis=1) / np.linalg.norm(
        expected, axis=1
    )
    print(f"Descriptors differ from the CPU's by at most {errors.max():.1e} of their norm")

    with tempfile.TemporaryDirectory() as directory:
        for index, shape in enumerate(shapes * 4):
            Path(directory, f"{index}.off").write_bytes(write_off(shape))
        samples = collect_samples([directory])
        seconds = min(time_job(lambda: list(model.classify_all(samples))) for _ in range(2))
        print(f"From files to labels: {len(samples) / seconds:.0f} shapes a second", flush=True)

        views_path = Path(directory, "views.npy")
        np.save(views_path, stack_views(view_sets, np.uint8))
        peer = Peer(peer_python, "benchmarks.peer_torch")
        jobs = {"ONNX Runtime": lambda: list(model.engine.run(view_sets, len(view_sets)))}
        for setting in PEER_SETTINGS:
            jobs[f"PyTorch {setting}"] = peer.prepare_job(
                weights=model.path,
                views=views_path,
                cameras=compute_viewpoints(model.view_settings.views).tolist(),
                setting=setting,
                training=False,
                batch_size=PREDICTION_BATCH_SIZE,
                device="cuda",
            )
        for name, seconds in measure_median_seconds(jobs, 3).items():
            print(f"{name:45}{1000 * seconds / len(view_sets):7.2f} ms a shape")
        peer.close()


def run_paper_recipe(data, device, output_directory):
    """Train, or resume, each of the four models, and print its scores beside the paper's."""
    for (model, view_count), published in PUBLISHED_SCORES.items():
        result = train(
            data=data, recipe="paper", model=model, views=view_count, engine="torch",
            arithmetic="auto", devices=device, calibrate=False,
            out=output_directory / f"{model}-{view_count}v",
        )  # fmt: skip
        print(
            f"{model}, {view_count} views: accuracy {100 * result.test.accuracy:.2f}, mAP "
            f"{100 * result.test.map:.2f} (the paper: {published}), "
            f"{result.settings['training_seconds']:.0f} s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="a python with PyTorch for CUDA")
    parser.add_argument("--device", default="gpu0")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batch-size", type=int, default=32, help="of the timed step")
    parser.add_argument("--data", default="modelnet10", help="for the paper's recipe")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    arguments = parser.parse_args()
    if "prediction" in arguments.parts:
        time_prediction(arguments.device, arguments.peers)
    if "step" in arguments.parts:
        variants = ["torch-eager", "torch-compiled"]
        for view_count in (12, 20):
            time_training_steps(
                view_count, arguments.device, variants, arguments.peers, arguments.batch_size, 8
            )
    if "paper" in arguments.parts:
        run_paper_recipe(arguments.data, arguments.device, arguments.out)


if __name__ == "__main__":
    main()
