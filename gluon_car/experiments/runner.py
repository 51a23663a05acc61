"""The `reproduce` entry point: train a table's missing runs, and summarize them."""

import gc
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.atomic_write import create_signature_predicate, validate_output_path, write_json
from gluon_car.base.errors import require, require_choice
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.data.loader import load_dataset
from gluon_car.data.splits import MIN_CLASS_SIZE_FOR_TEST, split_by_geometry
from gluon_car.evaluation.split_selection import EvaluationSplit
from gluon_car.experiments.conditions import TrainKeywords, choose_conditions
from gluon_car.experiments.metrics import RunEvaluator
from gluon_car.experiments.results import ReproductionResult
from gluon_car.experiments.summary import plot_table, summarize_rows
from gluon_car.experiments.tables import RowSpec, resolve_table
from gluon_car.reports import is_generated_figure, list_plot_suffixes
from gluon_car.training.backend import select_backend
from gluon_car.training.config import create_config
from gluon_car.training.recipes import FIXED_RECIPES
from gluon_car.training.result import TrainingResult
from gluon_car.training.run_directory import RunDirectory
from gluon_car.training.train import train

_RESULT_FORMAT = "gluon-car table"
_RESULT_HEADER = {"format": _RESULT_FORMAT, "version": 1}


def reproduce(
    table: str | Path,
    data: str | Path | None = None,
    *,
    recipe: str | None = None,
    seeds: Sequence[int] = (0,),
    out: str | Path = "runs/tables",
    force: bool = False,
    labels: str | Path | None = None,
    perturbed: bool = False,
    epochs: int | None = None,
    image_size: int | None = None,
    up: str | None = None,
    imagenet: str | Path | None = None,
    plot_format: str | None = None,
    plugins: Sequence[str] | None = None,
    engine: str | None = None,
    compile: bool | None = None,
    arithmetic: str | None = None,
    devices: str | None = None,
    micro_batch: int | None = None,
    stem_cache: str | Path | None = None,
    skip_bad: bool = False,
) -> ReproductionResult:
    """Train each row of `table` once per seed, and return each row's metrics over `seeds`.

    `table` is the name of a built-in table, or a YAML file with one table. `recipe` is "paper" or
    "quick"; the default is "quick" for the built-in dataset only. Runs and results go under `out`,
    and finished runs there are reused. With `plot_format`, "pdf" or "svg", a chart is written in
    that format too. The other keywords are those of `train`.

    Raises UserError if an option or the table is invalid, or if a row cannot be trained.
    """
    table_name, table_spec = resolve_table(str(table))
    require(
        seeds and len(set(seeds)) == len(seeds),
        t"{Option('seeds')} must be one or more distinct integers, got {seeds}",
    )
    recipe = recipe or ("paper" if data or labels else "quick")
    require_choice("recipe", recipe, FIXED_RECIPES)
    recipe_overrides = {
        name: value
        for name, value in {
            "epochs": epochs,
            "image_size": image_size,
            "arithmetic": arithmetic,
        }.items()
        if value is not None
    }
    common_options: TrainKeywords = recipe_overrides | {
        "data": data, "labels": labels, "perturbed": perturbed, "recipe": recipe, "up": up,
        "imagenet": imagenet, "devices": devices, "micro_batch": micro_batch,
        "stem_cache": stem_cache, "skip_bad": skip_bad, "engine": engine, "compile": compile,
        "plugins": plugins,
    }  # fmt: skip
    config, out = create_config(**common_options), Path(out).expanduser()
    require(not out.is_file(), t"{Option('out')} must be a directory, but {out} is a file")
    dataset = load_dataset(config.source, config.selection, out)
    output_directory = out / _format_directory_name(f"{dataset.name}-{recipe}", recipe_overrides)
    result_path = output_directory / f"{_format_path_component(table_name)}.json"
    chart_paths = [result_path.with_suffix(suffix) for suffix in list_plot_suffixes(plot_format)]
    validate_output_path(result_path, create_signature_predicate(_RESULT_FORMAT), [table], force)
    for chart_path in chart_paths if table_spec.chart else ():
        validate_output_path(chart_path, is_generated_figure, [table], force)
    require(
        (split_by_geometry(dataset) if dataset.has_automatic_split else dataset).get_split("test"),
        f"{dataset.name} has no test split, and no class is large enough to hold out test shapes: "
        f"expected a class with at least {MIN_CLASS_SIZE_FOR_TEST} distinct shapes",
    )

    def get_run_path(options: TrainKeywords, seed: int) -> Path:
        return output_directory / _format_directory_name(f"seed{seed}", options)

    classes = dataset.get_classes()
    options_by_row = {row.name: _resolve_row_options(row, classes) for row in table_spec.rows}
    recorded_size = _read_recorded_micro_batch_size(result_path)
    run_paths = [get_run_path(row, seed) for row in options_by_row.values() for seed in seeds]
    conditions = choose_conditions(common_options, options_by_row, recorded_size, run_paths)
    result = ReproductionResult(
        table_spec.title,
        dataset.name,
        list(seeds),
        **vars(conditions),
        rows=[],
        file=str(result_path),
    )
    if recorded_size != conditions.micro_batch:  # an interrupted table resumes with this size
        write_json(result_path, _RESULT_HEADER | asdict(result))

    def train_row(row_options: TrainKeywords, seed: int) -> TrainingResult:
        gc.collect()  # reference cycles keep the previous network's buffers alive
        run_path = get_run_path(row_options, seed)
        if not conditions.can_reuse_run(RunDirectory(run_path), row_options, dataset):
            run_path = get_run_path(vars(conditions) | row_options, seed)
        options = conditions.merge_options(common_options, row_options)
        return train(**options, seed=seed, out=run_path, calibrate=False, force=force)

    def train_all_seeds(row: RowSpec) -> list[RunEvaluator]:
        print_notice(f"{table_spec.title}: {row.name}")
        row_options = options_by_row[row.name]
        return [
            RunEvaluator(
                train_row(row_options, seed),
                EvaluationSplit(config.source, skip_bad=skip_bad),
                select_backend(config.machine.engine, config.machine.devices),
                partial(train_row, row_options | {"level": "subcategory"}, seed),
            )
            for seed in seeds
        ]

    rows = summarize_rows(table_spec, options_by_row, map(train_all_seeds, table_spec.rows))
    result = replace(result, rows=rows)
    if table_spec.chart:
        for chart_path in chart_paths:
            plot_table(table_spec, result, chart_path)
        result = replace(result, chart=str(chart_paths[0]))
    write_json(result_path, _RESULT_HEADER | asdict(result))
    return result


def _read_recorded_micro_batch_size(result_path: Path) -> int | None:
    try:
        return int(json.loads(result_path.read_bytes())["micro_batch"])
    except OSError, ValueError, LookupError, TypeError:
        return None


def _resolve_row_options(row: RowSpec, classes: list[str]) -> TrainKeywords:
    """Return the `train` options of `row`, for a dataset that has `classes`.

    If `row.quarter` is set and the dataset lacks a class that `row.flags` names, the row uses that
    quarter of `classes` instead.
    """
    if row.quarter is None or set(row.flags["classes"]) <= set(classes):
        return row.flags
    return row.flags | {"classes": np.array_split(classes, 4)[row.quarter].tolist()}


def _format_directory_name(prefix: str, options: TrainKeywords) -> str:
    parts = [f"{name}={_format_path_component(value)}" for name, value in sorted(options.items())]
    return "-".join([prefix, *parts])


def _format_path_component(value: Any) -> str:
    """Return `value` as text without slashes. A list of four or more items is abbreviated."""
    if not isinstance(value, list):
        return str(value).replace("/", "_")
    items = value if len(value) < 4 else [value[0], f"{len(value) - 1}more"]
    return "+".join(map(_format_path_component, items))
