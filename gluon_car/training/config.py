"""The configuration of a training run: the user's options merged with the recipe's defaults."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.base.options import select_options, validate_options
from gluon_car.data.dataset import Dataset
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.data.validation import adapt_view_settings, find_most_common_view_count
from gluon_car.models import registry
from gluon_car.rendering.settings import ViewSettings
from gluon_car.store.architecture import Architecture, CAROptions
from gluon_car.store.model_file import ModelInfo, read_model_info
from gluon_car.store.registry import resolve_model_path
from gluon_car.training.options import ClusterOptions, MachineOptions, RunOptions, TrainingOptions
from gluon_car.training.recipes import RECIPE_VIEW_SETTINGS, RECIPES, Recipe


@dataclass(frozen=True)
class TrainingConfig:
    """The validated options of one `train` call, grouped by topic."""

    explicit_options: dict[str, Any]  # only those that the caller passed
    run: RunOptions
    source: DatasetSource
    selection: Selection
    architecture: Architecture
    view_settings: ViewSettings
    recipe: Recipe
    machine: MachineOptions
    cluster: ClusterOptions | None
    base_model_path: Path | None  # the model to fine-tune

    def __post_init__(self) -> None:
        require(
            not self.machine.stem_cache or (self.recipe.frozen_stem and not self.recipe.stretch),
            t"{Option('stem_cache')} requires a frozen stem, as in {Option('recipe', 'quick')}, "
            t"and {Option('stretch', 0)}, got {Option('frozen_stem', self.recipe.frozen_stem)} and "
            t"{Option('stretch', self.recipe.stretch)}",
        )

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that must not change when a run resumes, by option name."""
        architecture, recipe = asdict(self.architecture), asdict(self.recipe)
        return {
            "recipe": recipe.pop("name"),
            **architecture.pop("car"),
            **architecture,
            **recipe,
            **asdict(self.view_settings),
            **asdict(self.selection),
            "seed": self.run.seed,
        }

    def get_inputs(self) -> dict[str, Any]:
        """Return the `inputs` section of `settings.json`: data and weight sources, and plugins."""

        def to_absolute(reference: Any) -> str:
            path = Path(reference).expanduser()
            return str(path.absolute() if path.exists() else reference)

        options = self.explicit_options
        names = [name for name in ("data", "labels", "params", "imagenet") if name in options]
        return {name: to_absolute(options[name]) for name in names} | {
            "perturbed": self.source.perturbed,
            "skip_bad": self.run.skip_bad,
            "calibrate": self.run.calibrate,
            "plugins": [str(registry.find_plugin_file(name) or name) for name in self.run.plugins],
        }

    def get_output_directory(self, dataset: Dataset) -> Path:
        """Return `out`, or by default `runs/<dataset>-<model>-<views>v-<recipe>[-seed<seed>]`."""
        view_count = self._choose_view_count(dataset)
        name = f"{dataset.name}-{self.architecture.model}-{view_count}v-{self.recipe.name}"
        if self.run.seed:
            name += f"-seed{self.run.seed}"
        return Path(self.run.out or Path("runs", name))

    def adapt_to_dataset(self, dataset: Dataset) -> Self:
        """Return a copy whose view settings match the meshes, point clouds or images of `dataset`.

        Raises UserError if the architecture or the recipe cannot use those views.
        """
        view_settings = replace(
            adapt_view_settings(self.view_settings, dataset), views=self._choose_view_count(dataset)
        )
        if view_settings.source == "images" and not self.base_model_path:
            # The recipe's style and cropping cannot be applied to pre-rendered views.
            view_settings = replace(
                view_settings,
                style=self.explicit_options.get("style", "grey"),
                crop=self.explicit_options.get("crop", False),
            )
        self.architecture.validate_neighbor_counts(view_settings.views, view_settings.image_size)
        require(
            not self.recipe.stretch or view_settings.source != "images",
            t"{Option('stretch', self.recipe.stretch)} requires meshes or point clouds, but "
            t"{dataset.name} contains pre-rendered views",
        )
        min_view_count = self.architecture.get_min_view_count(view_settings.image_size)
        sampled_views = self.recipe.sampled_views and max(self.recipe.sampled_views, min_view_count)
        recipe = replace(self.recipe, sampled_views=sampled_views)
        return replace(self, view_settings=view_settings, recipe=recipe)

    def _choose_view_count(self, dataset: Dataset) -> int:
        if "views" in self.explicit_options or self.base_model_path:
            return self.view_settings.views
        return find_most_common_view_count(dataset) or self.view_settings.views


def create_config(**options: Any) -> TrainingConfig:
    """Return the configuration for the keywords of `train`. None selects an option's default.

    Raises UserError for an unknown, invalid or contradictory option.
    """
    options = validate_options(TrainingOptions, options)

    def create_group[T](group_class: type[T]) -> T:
        return group_class(**select_options(group_class, options))

    run, source = create_group(RunOptions), create_group(DatasetSource)
    registry.import_plugins(run.plugins)
    recipe_name = run.recipe or ("quick" if source.is_built_in() else "auto")
    base_model_path = resolve_model_path(run.params) if run.params else None
    architecture_options = select_options(Architecture, options)
    if base_model_path:
        info = read_model_info(base_model_path)
        _require_same_architecture(info, architecture_options | select_options(CAROptions, options))
        architecture = info.architecture
        default_view_settings = replace(info.views, source="any", points=None)
    else:
        require(
            recipe_name in RECIPE_VIEW_SETTINGS,
            t"{Option('recipe', recipe_name)} requires a trained model in {Option('params')}",
        )
        architecture = Architecture(**architecture_options, car=create_group(CAROptions))
        default_view_settings = RECIPE_VIEW_SETTINGS[recipe_name]
    registry.validate_names(architecture)
    return TrainingConfig(
        explicit_options=options,
        run=run,
        source=source,
        selection=create_group(Selection),
        architecture=architecture,
        view_settings=replace(default_view_settings, **select_options(ViewSettings, options)),
        recipe=replace(RECIPES[recipe_name], **select_options(Recipe, options)),
        machine=create_group(MachineOptions),
        cluster=create_group(ClusterOptions) if select_options(ClusterOptions, options) else None,
        base_model_path=base_model_path,
    )


def _require_same_architecture(info: ModelInfo, options: dict[str, Any]) -> None:
    saved_options = asdict(info.architecture) | asdict(info.architecture.car)
    for name, value in options.items():
        require(
            saved_options[name] == value,
            t"{Option(name, value)} contradicts the model in {Option('params')}, whose {name} is "
            t"{saved_options[name]}",
        )
