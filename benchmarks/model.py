"""CAR-Net at 224 px against PyTorch: agreement of the outputs, and prediction speed."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import Peer, measure_median_seconds, sample_paths_evenly
from gluon_car import Model, ViewSettings, load_network, mx, read_shape, render
from gluon_car.data.samples import collect_samples
from gluon_car.data.sampling import stack_views
from gluon_car.models.network import MultiViewNet
from gluon_car.models.serialization import save_model
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.runtime.openvino_core import has_bfloat16, read_graph
from gluon_car.runtime.quantization import measure_activation_ranges
from gluon_car.store.architecture import Architecture
from gluon_car.store.model_file import read_model, read_model_info, read_weights
from gluon_car.store.pretrained_backbones import load_imagenet_weights, resolve_backbone_path
from gluon_car.store.registry import resolve_model_path

# Emulated bfloat16 is far slower than float32.
DTYPES = ["bfloat16", "float32"] if has_bfloat16() else ["float32"]
PEER_SETTINGS = [
    "eager",
    *(f"channels-last {dtype}" for dtype in DTYPES),
    f"channels-last {DTYPES[0]} compile",
]
COMPARED_SHAPE_COUNT = 2


def create_baseline_network(weights, view_count):
    network = MultiViewNet(Architecture("baseline"), 10, view_count)
    backbone_weights = {
        name: weight for name, weight in weights.items() if "classifier" not in name
    }
    network.initialize_weights(backbone_weights, [mx.cpu()])
    return network


def compare_descriptors(peer, model_path, view_sets, peer_inputs):
    def format_error(actual, expected):
        return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}"

    batch = mx.nd.array(stack_views(view_sets))
    actual = load_network(model_path)(batch)[1].asnumpy()
    expected = peer.call("compute_descriptors", **peer_inputs)
    print(f"  CAR-Net's descriptors differ by {format_error(actual, expected)}")
    baseline = create_baseline_network(load_imagenet_weights("resnet18"), len(view_sets[0]))
    expected = peer.call(
        "compute_descriptors", weights=resolve_backbone_path("resnet18"), views=peer_inputs["views"]
    )
    error = format_error(baseline(batch)[1].asnumpy(), expected)
    print(f"  The imported backbone's differ from its source file's by {error}")


def time_prediction(peer, model_path, view_sets, peer_inputs, round_count, shape_paths):
    def create_job(**options):
        engine = Model(model_path, **options).engine
        return lambda: list(engine.run(view_sets, len(view_sets)))

    peer_jobs = {
        f"PyTorch {setting}": peer.prepare_job(
            **peer_inputs, setting=setting, training=False, batch_size=1
        )
        for setting in PEER_SETTINGS
    }
    model, samples = Model(model_path, precision="int8", up="z"), collect_samples(shape_paths)
    jobs = {
        "OpenVINO int8, from files": lambda: list(model.classify_all(samples)),
        **{f"OpenVINO {name}": create_job(precision=name) for name in ("int8", *DTYPES)},
        "Gluon": create_job(engine="gluon"),
    }
    seconds = measure_median_seconds(peer_jobs | jobs, round_count)
    fastest_peer_seconds = min(seconds[name] for name in peer_jobs)
    print("  Prediction: ms per shape, and the speedup over PyTorch's fastest setting")
    for name, job_seconds in seconds.items():
        speedup = f"{fastest_peer_seconds / job_seconds:7.2f}" if name in jobs else ""
        print(f"    {name:45}{1000 * job_seconds / len(view_sets):7.0f}{speedup}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="ModelNet10's directory")
    parser.add_argument("--peers", required=True, help="the peers' python")
    parser.add_argument("--params", required=True, help="a CAR-Net, whose weights both sides use")
    parser.add_argument("--views", type=int, nargs="+", default=[12, 20])
    parser.add_argument("--shapes", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["agreement", "prediction"])
    arguments = parser.parse_args()
    source_path = resolve_model_path(arguments.params)
    shape_paths = sample_paths_evenly(arguments.data, "*/test/*.off", arguments.shapes)
    for view_count in arguments.views:
        print(f"{view_count} views")
        settings = ViewSettings(view_count, 224)
        view_sets = [render(read_shape(path), settings) for path in shape_paths]
        with tempfile.TemporaryDirectory() as directory:
            model_path, views_path = (
                Path(directory, "model.safetensors"),
                Path(directory, "views.npy"),
            )
            info, weights = (
                replace(read_model_info(source_path), views=settings),
                read_weights(source_path),
            )
            save_model(model_path, info, weights)
            ranges = measure_activation_ranges(
                read_graph(read_model(model_path).to_onnx()), view_sets[:4]
            )
            save_model(model_path, replace(info, ranges=ranges), weights)
            cameras = compute_viewpoints(view_count).tolist()
            peer_inputs = {"weights": model_path, "views": views_path, "cameras": cameras}
            peer = Peer(arguments.peers, "benchmarks.peer_torch")
            if arguments.only != "prediction":
                np.save(views_path, stack_views(view_sets[:COMPARED_SHAPE_COUNT], np.uint8))
                compare_descriptors(peer, model_path, view_sets[:COMPARED_SHAPE_COUNT], peer_inputs)
            if arguments.only != "agreement":
                np.save(views_path, stack_views(view_sets, np.uint8))
                time_prediction(
                    peer, model_path, view_sets, peer_inputs, arguments.rounds, shape_paths
                )
            peer.close()


if __name__ == "__main__":
    main()
