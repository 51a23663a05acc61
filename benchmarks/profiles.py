"""Time per operator at 224 px and 12 views: in int8 inference, and in CAR's part of training."""

import argparse
import json
import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

os.environ["MXNET_EXEC_BULK_EXEC_TRAIN"] = "0"  # bulk execution hides each operator's time

import numpy as np

from benchmarks.harness import sample_paths_evenly
from benchmarks.model import create_baseline_network
from gluon_car import ViewSettings, load_network, mx, read_shape, render
from gluon_car.data.sampling import stack_views
from gluon_car.models.serialization import save_model
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.runtime.openvino_core import get_compile_options, get_core, read_graph
from gluon_car.runtime.openvino_engine import prepare_graph
from gluon_car.runtime.quantization import measure_activation_ranges
from gluon_car.store.model_file import read_model, read_model_info, read_weights
from gluon_car.store.registry import resolve_model_path
from gluon_car.training.data_loader import MicroBatch
from gluon_car.training.engines.distributed import ProcessGroup
from gluon_car.training.engines.gluon_trainer import GluonTrainer
from gluon_car.training.recipes import RECIPES


def profile_inference(model_path, view_sets):
    """Return the time of each OpenVINO node type, for one shape in int8."""
    model = read_model(model_path)
    graph = prepare_graph(model, measure_activation_ranges(read_graph(model.to_onnx()), view_sets))
    options = get_compile_options("int8", "LATENCY") | {"PERF_COUNT": True}
    request = get_core().compile_model(graph, "CPU", options).create_infer_request()
    for _ in range(10):
        request.infer(stack_views(view_sets[:1], np.uint8))
    times = Counter()
    for node in request.profiling_info:
        times[f"{node.node_type} {node.exec_type.split('_')[-1]}"] += node.real_time.total_seconds()
    return times


def profile_training_step(network, view_sets, trace_directory):
    """Return the time of each MXNet operator in one training step, after two warm-up steps."""
    trainer = GluonTrainer(
        network,
        compute_viewpoints(len(view_sets[0])),
        None,
        replace(RECIPES["paper"], rate=1e-4),
        ProcessGroup(),
        devices=[mx.cpu()],
    )
    mx.profiler.set_config(aggregate_stats=True, filename=str(trace_directory / "trace.json"))
    for state in ("stop", "stop", "run"):
        mx.profiler.set_state(state)
        batch = MicroBatch(stack_views(view_sets), np.arange(len(view_sets)), 0, 0)
        trainer.run_step([batch], len(view_sets), 0)
        mx.nd.waitall()
    mx.profiler.set_state("stop")
    times = Counter()
    for name, timing in json.loads(mx.profiler.dumps(True, "json"))["Time"]["operator"].items():
        times[name.removeprefix("_backward_").removeprefix("elemwise_")] += timing["Total"]
    return times


def print_profile(title, times):
    print(title)
    for name, time in times.most_common(8):
        print(f"  {name:28}{time / times.total():5.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the ModelNet10 directory")
    parser.add_argument("--params", required=True, help="a CAR-Net")
    arguments = parser.parse_args()
    source_path, settings = resolve_model_path(arguments.params), ViewSettings()
    shape_paths = sample_paths_evenly(arguments.data, "*/test/*.off", 2)
    view_sets = [render(read_shape(path), settings) for path in shape_paths]
    with tempfile.TemporaryDirectory() as directory:
        path, weights = Path(directory, "model.safetensors"), read_weights(source_path)
        save_model(path, replace(read_model_info(source_path), views=settings), weights)
        print_profile("Inference in int8", profile_inference(path, view_sets))
        baseline = create_baseline_network(weights, settings.views)
        baseline_times = profile_training_step(baseline, view_sets, path.parent)
        car_times = profile_training_step(load_network(path), view_sets, path.parent)
        print_profile("Time that CAR adds to a training step", car_times - baseline_times)


if __name__ == "__main__":
    main()
