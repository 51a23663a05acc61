"""Assemble the process group, the network, the trainer and the loop for a prepared run."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.errors import require
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.models import registry
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.network import MultiViewNet
from gluon_car.models.onnx_export import OUTPUT_NAMES, convert_to_onnx
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.store.model_file import ModelInfo, read_model_info
from gluon_car.torch_engine.compiler import has_compiler
from gluon_car.training.backend import Backend
from gluon_car.training.config import TrainingConfig, create_config
from gluon_car.training.data_loader import DataLoader
from gluon_car.training.engines.distributed import (
    GluonProcessGroup,
    LoopbackRendezvous,
    ProcessGroup,
    Rendezvous,
)
from gluon_car.training.engines.gluon_trainer import GluonTrainer
from gluon_car.training.engines.replicas import start_replicas
from gluon_car.training.engines.trainer import Trainer
from gluon_car.training.loop import TrainingLoop
from gluon_car.training.precise_bn import EvaluationModel
from gluon_car.training.preparation import PreparedRun, prepare_run
from gluon_car.training.run_directory import RunDirectory, RunSettings

# The total count of 224 px views in a run at which compilation breaks even, by device type.
_MIN_COMPILED_VIEW_COUNTS = {"cpu": 50_000, "cuda": 2_000_000}


@dataclass(frozen=True)
class TrainingJob:
    """The picklable inputs of a run, which are sent to each replica process on this machine."""

    config: TrainingConfig  # as requested; `prepared` has it resolved
    dataset: Dataset  # before it was split
    prepared: PreparedRun
    initial_weights: dict[str, np.ndarray]
    backend: Backend


def run_training_job(job: TrainingJob, run_directory: RunDirectory | None) -> dict[str, Any]:
    """Run `job` on all devices of its backend, and return the summary for `result.json`."""
    cluster, device_count = job.config.cluster, len(job.backend.devices)
    if job.backend.engine == "gluon":
        group = GluonProcessGroup(cluster) if cluster else ProcessGroup()
        return _train_network(job, group, 0, run_directory)
    if not cluster and device_count == 1:
        return _train_network(job, ProcessGroup(), 0, run_directory)
    require(
        device_count == 1
        or job.config.run.plugins
        or not registry.has_registered_part(job.config.architecture),
        t"training on {device_count} devices starts subprocesses, which cannot import a block, "
        t"pooling or backbone that was registered without {Option('plugins')}",
        t"move the registrations into a module, and pass it in {Option('plugins')}",
    )
    run_replica = partial(
        _run_torch_replica, job, cluster or LoopbackRendezvous.create_on_free_port()
    )
    with start_replicas(run_replica, device_count):
        return run_replica(0, run_directory)


def _run_torch_replica(
    job: TrainingJob,
    rendezvous: Rendezvous,
    device_index: int,
    run_directory: RunDirectory | None = None,
) -> dict[str, Any]:
    from gluon_car.training.engines.torch_distributed import TorchProcessGroup

    group = TorchProcessGroup(rendezvous, job.backend, device_index)
    return _train_network(job, group, device_index, run_directory)


def _train_network(
    job: TrainingJob, group: ProcessGroup, device_index: int, run_directory: RunDirectory | None
) -> dict[str, Any]:
    registry.import_plugins(job.config.run.plugins)  # in a replica's process too
    prepared = _sync_with_rank_zero(job, group) if job.config.cluster else job.prepared
    config, dataset = prepared.config, prepared.validation.dataset
    view_settings, recipe, seed = config.view_settings, config.recipe, config.run.seed
    classes = tuple(dataset.get_classes())
    micro_batch_size = prepared.run_settings.settings["micro_batch"]
    loader = DataLoader(dataset, view_settings, recipe, seed, micro_batch_size)
    should_compile = _should_compile(config, job.backend, len(loader.samples) / group.world_size)
    trainer = create_trainer(
        config, classes, job.initial_weights, job.backend, group, device_index, should_compile
    )
    if device_index == 0:
        print_notice(
            f"{config.architecture.model} on {dataset.name}: {len(loader.samples)} training shapes "
            f"in {len(classes)} classes, {view_settings.views} views of {view_settings.image_size} "
            f"px, recipe {recipe.name}, {recipe.arithmetic}, {job.backend}"
            f"{', compiled' * should_compile}, micro-batch size {micro_batch_size}"
        )
    about = {"data": dataset.name, "recipe": recipe.name, "epochs": recipe.epochs, "seed": seed}
    info = ModelInfo(config.architecture, view_settings, classes, config.selection, about=about)
    extras = prepared.signatures.to_arrays() if prepared.signatures else {}
    evaluation_model = EvaluationModel(trainer, loader, info, extras)
    progress = TrainingLoop(
        trainer, loader, evaluation_model, run_directory, config.machine.checkpoint_seconds
    ).run()
    group.close()
    return {
        "engine": job.backend.engine,
        "arithmetic": recipe.arithmetic,
        "training_seconds": round(sum(entry["seconds"] for entry in progress.history), 1),
    }


def _sync_with_rank_zero(job: TrainingJob, group: ProcessGroup) -> PreparedRun:
    """Return the prepared run of `job`, with the automatic settings broadcast by rank 0.

    Raises UserError if this worker's settings or data still differ from rank 0's.
    """
    prepared = job.prepared
    serialized_settings = group.broadcast_bytes(json.dumps(asdict(prepared.run_settings)).encode())
    expected = RunSettings(**json.loads(serialized_settings))
    if group.rank:
        options = {"recipe": expected.settings["recipe"]} | job.config.explicit_options
        options["micro_batch"] = expected.settings["micro_batch"]
        prepared = prepare_run(create_config(**options), job.dataset, job.backend, expected, None)
    actual = json.loads(json.dumps(prepared.run_settings.settings))
    differences = [
        f"{name} (expected {expected.settings.get(name)}, got {value})"
        for name, value in actual.items()
        if value != expected.settings.get(name)
    ]
    require(
        compute_fingerprint(actual) == compute_fingerprint(expected.settings),
        f"the settings or data of rank {group.rank} differ from those of rank 0: "
        + ", ".join(differences),
    )
    return prepared


def _should_compile(config: TrainingConfig, backend: Backend, sample_count: float) -> bool:
    """Return whether to use `torch.compile` for the run in `config` on `backend`.

    Unless `config.machine.compile` is set, the result depends on the run's length, for a process
    with `sample_count` shapes per epoch. Raises UserError if compilation is requested and there is
    no compiler.
    """
    device_type = "cuda" if backend.gpus else "cpu"
    if backend.engine != "torch" or config.machine.compile is False:
        return False
    if config.machine.compile:
        require(
            has_compiler(device_type),
            t"{Option('compile', True)} requires a C and C++ compiler, and Python's headers",
            t"install them, or pass {Option('compile', False)}",
        )
        return True
    recipe, view_settings = config.recipe, config.view_settings
    view_count = recipe.epochs * sample_count * recipe.get_view_count(0, view_settings.views)
    view_count *= (view_settings.image_size / 224) ** 2
    return view_count >= _MIN_COMPILED_VIEW_COUNTS[device_type] and has_compiler(device_type)


def create_trainer(
    config: TrainingConfig,
    classes: tuple[str, ...],
    weights: dict[str, np.ndarray],
    backend: Backend,
    group: ProcessGroup,
    device_index: int = 0,
    should_compile: bool = False,
) -> Trainer:
    """Return the trainer of `backend` for the network in `config`, starting from `weights`.

    MXNet initializes the other weights. A base model's classifier is kept only if it has the same
    `classes`. Gradients are summed over `group`. `device_index`, an index into `backend.devices`,
    and `should_compile` apply only to the torch engine.
    """
    recipe, image_size = config.recipe, config.view_settings.image_size
    if config.base_model_path and read_model_info(config.base_model_path).classes != classes:
        weights = {
            name: weight for name, weight in weights.items() if not name.startswith("classifier.")
        }

    def create_network(viewpoints: np.ndarray) -> MultiViewNet:
        return MultiViewNet(
            config.architecture, len(classes), viewpoints, image_size, recipe.dropout
        )

    is_gluon = backend.engine == "gluon"
    contexts = [mx.Context(*device) for device in backend.devices] if is_gluon else [mx.cpu()]
    viewpoints = compute_viewpoints(config.view_settings.views)
    # Check the ONNX export before training, so that the saved model cannot lack its graph.
    if not config.architecture.has_only_built_in_parts:
        network = create_network(viewpoints)
        network.initialize_weights(weights, [mx.cpu()])
        convert_to_onnx(network, (len(viewpoints), 3, image_size, image_size), OUTPUT_NAMES)
    network = create_network(viewpoints)
    network.initialize_weights(weights, contexts, config.run.seed)
    if "classifier.weight" not in weights:
        classifier_weight = network.trunk.classifier.weight
        classifier_weight.set_data(classifier_weight.list_data()[0] * recipe.classifier_scale)
    arguments = network, viewpoints, create_network, recipe, group
    cache_directory = Path(config.machine.stem_cache) if config.machine.stem_cache else None
    if is_gluon:
        return GluonTrainer(*arguments, devices=contexts, stem_cache_directory=cache_directory)
    from gluon_car.training.engines.torch_trainer import TorchTrainer

    return TorchTrainer(
        *arguments,
        device=backend.devices[device_index],
        image_size=image_size,
        should_compile=should_compile,
        stem_cache_directory=cache_directory,
    )
