"""Support for runs and models of format version 1.

Version 1 differs from the current format as follows:

- `settings.json` has no `chosen` section, and may lack the settings in `_IMPLICIT_SETTINGS`.
- The automatic split depends on file names, not on geometry.
- The model file has no signatures of its training shapes.
- The default recipe for a user's data is `paper`.

The checkpoint format is unchanged. A version 1 run stays at version 1 when it resumes.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gluon_car.base.errors import UserError
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.splits import TrainingSignatures, split_by_geometry, split_by_name
from gluon_car.store.model_file import ModelInfo
from gluon_car.training.config import TrainingConfig, create_config

if TYPE_CHECKING:
    from gluon_car.training.run_directory import RunSettings

_IMPLICIT_SETTINGS = {"sampled_views": 0, "balance": 0, "view_pooling": None}


def migrate_settings(document: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed `settings.json` in `document` with every key of the current format."""
    return {"chosen": {}} | document | {"settings": _IMPLICIT_SETTINGS | document["settings"]}


def split_dataset(
    dataset: Dataset, version: int, base_signatures: TrainingSignatures | None = None
) -> Dataset:
    """Split `dataset` by the rule of run format `version`.

    The current rule holds out no shape in `base_signatures`, which the base model was trained on.
    """
    return split_by_name(dataset) if version == 1 else split_by_geometry(dataset, base_signatures)


def has_current_split(dataset: Dataset, version: int) -> bool:
    """Return whether a run of format `version` splits `dataset` as a new run does."""
    return version > 1 or split_by_name(dataset).samples == split_by_geometry(dataset).samples


def should_store_signatures(version: int) -> bool:
    """Return whether the model of a run of format `version` stores its training signatures.

    Their absence tells evaluation to reconstruct the split from file names.
    """
    return version > 1


def reconstruct_signatures(info: ModelInfo, dataset: Dataset) -> TrainingSignatures | None:
    """Return the training signatures of a version 1 model, if it was trained on `dataset`."""
    if not dataset.has_automatic_split or info.about.get("data") != dataset.name:
        return None
    original_split = split_by_name(replace(dataset, selection=info.selection))
    return TrainingSignatures.from_dataset(original_split)


def check_default_recipe(
    config: TrainingConfig, dataset: Dataset, load_settings: Callable[[Path], RunSettings]
) -> None:
    """Detect a version 1 run of recipe `paper`, the former default, that `config` used to resume.

    Raises UserError if `out` is that run. Without `out`, the new run has another directory, so only
    a notice is printed. `load_settings` reads a run directory's settings.
    """
    if config.run.recipe or config.recipe.name != "auto" or not config.source.data:
        return
    directory = config.get_output_directory(dataset)
    if not config.run.out:
        if directory.exists() or not any(directory.parent.glob("*-paper*")):
            return
        paper_options = config.explicit_options | {"recipe": "paper", "stem_cache": None}
        directory = create_config(**paper_options).get_output_directory(dataset)
    saved = load_settings(directory)
    if saved.version > 1 or saved.settings["recipe"] != "paper":
        return
    message = f"{directory} is a run of recipe paper, but the default recipe is now auto"
    remediation = t"pass {Option('recipe', 'paper')} to resume it"
    if config.run.out:
        raise UserError(message, t"{remediation}, or a new {Option('out')}")
    print_notice(t"{message}; {remediation}. Starting a new run.")
