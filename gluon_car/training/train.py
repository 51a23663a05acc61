"""The `train` entry point: prepare the run, train the network, and evaluate the model."""

import gc
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.concurrency import lock_directory
from gluon_car.base.options import add_option_keywords
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.loader import load_dataset
from gluon_car.data.splits import find_split_leakage
from gluon_car.evaluation.calibration import calibrate_ood_detector, calibrate_precision
from gluon_car.evaluation.classification import evaluate_split
from gluon_car.models.gluon_engine import load_gluon_classifier
from gluon_car.models.pretrained import load_backbone_weights
from gluon_car.runtime.classifier import ShapeClassifier
from gluon_car.runtime.openvino_engine import OpenVinoEngine
from gluon_car.store.model_file import read_model, read_weights
from gluon_car.training.backend import Backend, select_backend
from gluon_car.training.config import TrainingConfig, create_config
from gluon_car.training.config_file import merge_config_file
from gluon_car.training.job import TrainingJob, run_training_job
from gluon_car.training.migrations import check_default_recipe
from gluon_car.training.options import TrainingOptions
from gluon_car.training.preparation import PreparedRun, prepare_run
from gluon_car.training.result import EMPTY_SPLIT_SCORES, TrainingResult
from gluon_car.training.run_directory import RunDirectory, RunSettings


@add_option_keywords(TrainingOptions)
def train(**options: Any) -> TrainingResult:
    """Train a model, or resume the run in `out`, and return its settings and metrics.

    The keywords are the command's flags, as in `image_size=112`; None selects the default. For a
    finished run, this returns the stored result. Raises UserError if an option or the data is
    invalid, if either differs from the run's, or if training diverges.
    """
    config = create_config(**merge_config_file(options))
    backend = select_backend(config.machine.engine, config.machine.devices)
    if backend.notice:
        print_notice(backend.notice)
    dataset = load_dataset(config.source, config.selection, Path(config.run.out or "runs"))
    with ExitStack() as stack:
        run_directory = None
        if not config.cluster or config.cluster.rank == 0:
            run_directory = _open_run_directory(config, dataset)
            stack.enter_context(lock_directory(run_directory.path, "training"))
        saved = run_directory.load_settings() if run_directory else RunSettings()
        is_finished = bool(run_directory and saved.settings and run_directory.is_finished())
        weights = {} if is_finished and not config.cluster else _load_initial_weights(config)
        prepared = prepare_run(config, dataset, backend, saved, run_directory)
        if run_directory and not is_finished:
            run_directory.initialize_run(
                prepared.run_settings, config.get_inputs(), prepared.validation.dataset
            )
        elif run_directory and not config.cluster:
            print_notice(f"{run_directory.path} is already trained.")
            return _load_result(prepared, run_directory)
        job = TrainingJob(config, dataset, prepared, weights, backend)
        training_summary = run_training_job(job, run_directory)
        if run_directory and not is_finished:
            _finalize_run(prepared, backend, run_directory, training_summary)
        return _load_result(prepared, run_directory) if run_directory else TrainingResult()


def _open_run_directory(config: TrainingConfig, dataset: Dataset) -> RunDirectory:
    check_default_recipe(config, dataset, lambda path: RunDirectory(path).load_settings())
    run_directory = RunDirectory(config.get_output_directory(dataset))
    input_paths = [Path(path) for path in (config.base_model_path, config.source.labels) if path]
    run_directory.validate_path(input_paths, config.run.force)
    return run_directory


def _load_initial_weights(config: TrainingConfig) -> dict[str, np.ndarray]:
    if config.base_model_path:
        return read_weights(config.base_model_path)
    if config.run.imagenet == "none":
        return {}
    return load_backbone_weights(config.architecture.backbone, str(config.run.imagenet))


def _finalize_run(
    prepared: PreparedRun,
    backend: Backend,
    run_directory: RunDirectory,
    training_summary: dict[str, Any],
) -> None:
    """Calibrate and evaluate the model in `run_directory`, and write `result.json` there.

    The model is evaluated on `backend`, with the dataset in `prepared`. `training_summary` is added
    to the reported settings.
    """
    gc.collect()  # reference cycles keep the training network's buffers alive
    config, validation, dataset = prepared.config, prepared.validation, prepared.validation.dataset
    model_path = run_directory.model_path
    calibration = calibrate_precision(model_path, dataset) if config.run.calibrate else None
    classifier = load_float32_classifier(model_path, backend)
    # On a CPU, the detector's descriptors use the calibrated precision, as `classify` will.
    is_reduced = calibration and calibration["precision"] != "float32" and not backend.gpus
    calibrate_ood_detector(_load_cpu_classifier(model_path) if is_reduced else classifier, dataset)
    scores = {
        split: evaluate_split(classifier, dataset, split)
        for split in ("val", "test")
        if dataset.get_split(split)
    }
    TrainingResult(
        data=dataset.name,
        settings=prepared.run_settings.settings | training_summary,
        calibration=calibration,
        val=scores.get("val"),
        test=scores.get("test", EMPTY_SPLIT_SCORES),
        skipped=validation.skipped,
        identical=validation.identical,
        twins=find_split_leakage(dataset),
    ).write_result_file(run_directory)


def load_float32_classifier(model_path: Path, backend: Backend) -> ShapeClassifier:
    """Return a float32 classifier for `model_path` on the first device of `backend`."""
    device = backend.devices[0]
    if device.kind == "gpu" and backend.engine == "gluon":
        return load_gluon_classifier(model_path, str(device))
    stored_model = read_model(model_path)
    if device.kind == "gpu":
        from gluon_car.torch_engine.inference import TorchEngine

        stored_model.require_graph()
        return ShapeClassifier(model_path, stored_model, TorchEngine(stored_model, device))
    return ShapeClassifier(model_path, stored_model, OpenVinoEngine(stored_model, "float32"))


def _load_cpu_classifier(model_path: Path) -> ShapeClassifier:
    stored_model = read_model(model_path)
    return ShapeClassifier(model_path, stored_model, OpenVinoEngine(stored_model))


def _load_result(prepared: PreparedRun, run_directory: RunDirectory) -> TrainingResult:
    dataset = prepared.validation.dataset
    example = (dataset.get_split("test") or dataset.samples)[0]
    return TrainingResult.from_run_directory(run_directory, str(example))
