"""Resolution of a run's automatic settings: the split, dtype, epoch count and micro-batch size."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gluon_car.base.concurrency import get_cpu_count
from gluon_car.base.errors import require
from gluon_car.base.hashing import compute_sha256
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.splits import TrainingSignatures
from gluon_car.data.validation import ValidationResult, validate_dataset
from gluon_car.data.view_cache import ViewCache
from gluon_car.store.model_file import read_safetensors_model
from gluon_car.store.registry import list_previous_hashes
from gluon_car.training import memory_estimation, migrations
from gluon_car.training.backend import Backend
from gluon_car.training.config import TrainingConfig
from gluon_car.training.duration_estimation import Workload
from gluon_car.training.run_directory import RunDirectory, RunSettings


@dataclass(frozen=True)
class PreparedRun:
    """A run's resolved configuration, stored settings, validated dataset and signatures."""

    config: TrainingConfig  # with every automatic value resolved
    run_settings: RunSettings
    validation: ValidationResult  # has the split dataset, without skipped files
    signatures: TrainingSignatures | None  # for the model file; None in a version 1 run


def prepare_run(
    config: TrainingConfig,
    dataset: Dataset,
    backend: Backend,
    saved: RunSettings,
    run_directory: RunDirectory | None,
) -> PreparedRun:
    """Split and validate `dataset`, and resolve the automatic values of `config` for `backend`.

    `saved` has the settings of the run to resume, and is empty for a new run. `run_directory` is
    None on every worker but rank 0. Raises UserError for unusable data or settings; the cheap
    checks come before any rendering.
    """
    base_identity, base_signatures = _identify_base_model(config, dataset, saved)
    dataset = migrations.split_dataset(dataset, saved.version, base_signatures)
    _require_two_classes(dataset, "training shapes")
    config = config.adapt_to_dataset(dataset)
    machine_settings = _choose_machine_settings(config, backend, saved.chosen)
    if config.recipe.name == "auto":
        workload = _create_workload(config, dataset, backend, machine_settings["arithmetic"])
        if "epochs" not in config.explicit_options:
            epoch_count = machine_settings.setdefault("epochs", workload.choose_epoch_count())
            config = replace(config, recipe=replace(config.recipe, epochs=epoch_count))
        if not saved.settings:
            print_notice(workload.format_estimate(config.recipe.epochs))
    if run_directory:
        run_directory.validate_settings(config.get_settings())
    is_finished = bool(run_directory and run_directory.is_finished())
    resolved_recipe = replace(config.recipe, arithmetic=machine_settings["arithmetic"])
    micro_batch_size = _resolve_run_micro_batch_size(
        replace(config, recipe=resolved_recipe), backend, saved, is_finished
    )

    validation = _validate_samples(config, dataset)
    input_identities = {"start": base_identity, "data_contents": validation.fingerprint}
    if run_directory:
        run_directory.validate_settings(input_identities)
    settings = config.get_settings() | input_identities | {"micro_batch": micro_batch_size}
    config = replace(
        config,
        recipe=resolved_recipe,
        machine=replace(config.machine, micro_batch=micro_batch_size),
    )
    signatures = None
    if migrations.should_store_signatures(saved.version):
        signatures = TrainingSignatures.from_dataset(validation.dataset, base_signatures)
    run_settings = RunSettings(saved.version, settings, machine_settings)
    return PreparedRun(config, run_settings, validation, signatures)


def resolve_micro_batch_size(
    config: TrainingConfig, backend: Backend, requested_size: int | None = None
) -> int:
    """Return `requested_size`, or else the largest size within the memory budget of `backend`.

    Raises UserError if a micro-batch of that size does not fit in memory.
    """
    bytes_per_shape, gpu_bytes = _estimate_memory(config, backend)
    batch_size = config.recipe.batch_size
    size = requested_size or memory_estimation.choose_micro_batch_size(
        bytes_per_shape, batch_size, gpu_bytes
    )
    memory_estimation.require_enough_memory(bytes_per_shape, min(size, batch_size), gpu_bytes)
    return size


def _estimate_memory(config: TrainingConfig, backend: Backend) -> tuple[float, int | None]:
    """Return the bytes that each shape adds to a micro-batch of `config` on `backend`.

    The second result is the smallest GPU's memory in bytes, or None on the CPU.
    """
    bytes_per_shape = memory_estimation.estimate_bytes_per_shape(
        config.architecture, config.view_settings, config.recipe
    )
    if not backend.gpus:
        return bytes_per_shape * len(backend.devices), None  # CPU replicas share the memory
    if backend.engine == "torch":
        dtype = backend.resolve_dtype(config.recipe.arithmetic)
        bytes_per_shape *= memory_estimation.TORCH_GPU_FACTORS[dtype]
    return bytes_per_shape, min(gpu.memory_bytes for gpu in backend.gpus)


def _resolve_run_micro_batch_size(
    config: TrainingConfig, backend: Backend, saved: RunSettings, is_finished: bool
) -> int:
    """Return the micro-batch size from `config`, or else from `saved`, or else an automatic one.

    Raises UserError if `config` and `saved` have different sizes, unless the saved size exceeds the
    memory of `backend` and `is_finished` is false.
    """
    requested_size, saved_size = config.machine.micro_batch, saved.settings.get("micro_batch")
    if saved_size and requested_size not in (None, saved_size):
        bytes_per_shape, gpu_bytes = _estimate_memory(config, backend)
        saved_size_fits = memory_estimation.has_enough_memory(
            bytes_per_shape, min(saved_size, config.recipe.batch_size), gpu_bytes
        )
        require(
            not is_finished and not saved_size_fits,
            t"the run has {Option('micro_batch', saved_size)}, got {requested_size}",
            t"pass the run's value, or a new {Option('out')}",
        )
        print_notice(
            f"The run's micro-batch size of {saved_size} does not fit in memory here, so it will "
            "not resume exactly."
        )
    if saved_size and is_finished:
        return saved_size
    return resolve_micro_batch_size(config, backend, requested_size or saved_size)


def _choose_machine_settings(
    config: TrainingConfig, backend: Backend, saved: dict[str, Any]
) -> dict[str, Any]:
    """Return `saved` updated with the training dtype on `backend` and the thread count.

    A new run requests `config.recipe.arithmetic`. A resumed float32 run stays float32.
    """
    requested_dtype = config.recipe.arithmetic
    if "arithmetic" in saved:
        requested_dtype = "float32" if saved["arithmetic"] == "float32" else "auto"
    dtype = backend.resolve_dtype(requested_dtype)
    current = {"arithmetic": dtype, "threads": _get_thread_count()}
    for name, value in current.items():
        if saved.get(name, value) != value:
            print_notice(
                f"The run's {name} setting changes from {saved[name]} to {value} on this machine. "
                "Rounding will differ."
            )
    return saved | current


def _get_thread_count() -> int:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(text), 1) if text.isdecimal() else get_cpu_count()


def _create_workload(
    config: TrainingConfig, dataset: Dataset, backend: Backend, dtype: str
) -> Workload:
    training_count = len(dataset.get_split("train"))
    core_count = None
    if not backend.gpus:
        worker_count = config.cluster.workers if config.cluster else 1
        core_count = min(_get_thread_count(), get_cpu_count()) * worker_count
    return Workload(
        config.architecture,
        config.view_settings,
        config.recipe,
        training_count,
        len(dataset.samples) - training_count,
        core_count,
        dtype,
    )


def _identify_base_model(
    config: TrainingConfig, dataset: Dataset, saved: RunSettings
) -> tuple[str, TrainingSignatures | None]:
    """Return the identity of the initial weights in `config`, and their training signatures.

    If the `saved` run began from an earlier release of a bundled model, it keeps that identity: its
    checkpoint has all the weights. Those releases and version 1 models store no signatures, so
    they are reconstructed if the model was trained on `dataset`, and are otherwise None.
    """
    if not config.base_model_path:
        return Path(config.run.imagenet).name, None
    base_model = read_safetensors_model(config.base_model_path)
    sha256 = compute_sha256(config.base_model_path)
    signatures = TrainingSignatures.from_model_extras(base_model.extras)
    if saved.settings.get("start") in list_previous_hashes(sha256):
        sha256, signatures = saved.settings["start"], None
    return sha256, signatures or migrations.reconstruct_signatures(base_model.info, dataset)


def _validate_samples(config: TrainingConfig, dataset: Dataset) -> ValidationResult:
    """Render and validate `dataset`. Raises UserError if a class has no valid training shape."""
    validation = validate_dataset(
        dataset,
        ViewCache(config.view_settings),
        config.run.skip_bad,
        dataset.get_classes(),
        "it has held-out shapes and no training shapes; add training shapes or remove the class",
    )
    untrained_classes = _find_untrained_classes(validation.dataset)
    require(
        not untrained_classes,
        f"these classes have no readable training shape: {', '.join(untrained_classes)}, "
        "expected at least 1 in each class",
        "fix their files or remove the classes",
    )
    _require_two_classes(validation.dataset, "readable training shapes")
    return validation


def _find_untrained_classes(dataset: Dataset) -> list[str]:
    """Return the classes of `dataset` that have held-out samples but no training sample."""
    targets = {dataset.get_target(sample) for sample in dataset.samples}
    return sorted(targets - set(dataset.get_classes()))


def _require_two_classes(dataset: Dataset, sample_description: str) -> None:
    class_count = len(dataset.get_classes())
    message = (
        f"training requires at least 2 classes with {sample_description}, but {dataset.name} has "
        f"{class_count}"
    )
    if untrained_classes := _find_untrained_classes(dataset):
        message += f"; {', '.join(untrained_classes)}: held-out shapes and no training shapes"
    require(class_count >= 2, message)
