"""The settings that all rows of a table share, so that they differ only in the variable tested."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gluon_car.base.errors import UserError
from gluon_car.data.dataset import Dataset
from gluon_car.store.architecture import Architecture
from gluon_car.training.backend import select_backend
from gluon_car.training.config import create_config
from gluon_car.training.migrations import has_current_split
from gluon_car.training.preparation import resolve_micro_batch_size
from gluon_car.training.run_directory import RunDirectory

type TrainKeywords = dict[str, Any]


@dataclass(frozen=True)
class ControlledConditions:
    """Options of `train` that affect results, but would otherwise depend on the row's model."""

    micro_batch: int  # BatchNorm normalizes each micro-batch separately
    frozen_stem: bool

    def merge_options(
        self, common_options: TrainKeywords, row_options: TrainKeywords
    ) -> TrainKeywords:
        """Return `common_options`, overridden by these conditions and then by `row_options`."""
        options = common_options | vars(self) | row_options
        return options if options["frozen_stem"] else options | {"stem_cache": None}

    def can_reuse_run(
        self, run_directory: RunDirectory, row_options: TrainKeywords, dataset: Dataset
    ) -> bool:
        """Return whether `run_directory` is unused, or has a run under these conditions.

        `row_options` override the conditions. An existing run must also split `dataset` as a new
        run would.
        """
        saved = run_directory.load_settings()
        if not saved.settings:
            return True
        return has_current_split(dataset, saved.version) and all(
            saved.settings[name] == row_options.get(name, value)
            for name, value in vars(self).items()
        )


def choose_conditions(
    common_options: TrainKeywords,
    options_by_row: dict[str, TrainKeywords],
    recorded_micro_batch_size: int | None,
    run_paths: Sequence[Path],
) -> ControlledConditions:
    """Return conditions that are valid for all of `options_by_row`, or raise UserError.

    The micro-batch size is the first available of: the one in `common_options`; the one recorded
    for this table; the largest in `run_paths` that fits in memory; the largest that fits.
    """
    is_stem_frozen = create_config(**common_options).recipe.frozen_stem
    requested_size = common_options.get("micro_batch") or recorded_micro_batch_size

    def resolve_row(name: str, is_stem_frozen: bool) -> tuple[int, Architecture]:
        """Return the micro-batch size and architecture of row `name` with `is_stem_frozen`."""
        row_options = options_by_row[name]
        try:
            conditions = ControlledConditions(1, is_stem_frozen)
            config = create_config(**conditions.merge_options(common_options, row_options))
            view_settings = config.view_settings
            config.architecture.validate_neighbor_counts(
                view_settings.views, view_settings.image_size
            )
            backend = select_backend(config.machine.engine, config.machine.devices)
            size = row_options.get("micro_batch", requested_size)
            return resolve_micro_batch_size(config, backend, size), config.architecture
        except UserError as error:
            raise UserError(
                t"row `{name}` cannot run: {error.message}", error.remediation
            ) from error

    is_stem_frozen = is_stem_frozen and all(
        _has_full_stem(resolve_row(name, True)[1]) for name in options_by_row
    )
    max_size = min(resolve_row(name, is_stem_frozen)[0] for name in options_by_row)
    existing_sizes = [
        RunDirectory(path).load_settings().settings.get("micro_batch") for path in run_paths
    ]
    reusable_sizes = [size for size in existing_sizes if size and size <= max_size]
    size = requested_size or max(reusable_sizes, default=max_size)
    return ControlledConditions(size, is_stem_frozen)


def _has_full_stem(architecture: Architecture) -> bool:
    """Return whether the stem of `architecture` spans CONV1 to RES3.

    The stem ends at the first added block.
    """
    return not architecture.get_added_block_count(2) and architecture.get_added_block_count(3) < 2
