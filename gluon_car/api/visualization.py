"""Figures of a model's intermediate activations for one shape."""

from dataclasses import replace
from pathlib import Path

from gluon_car.base.atomic_write import create_signature_predicate, validate_output_path
from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.data.samples import collect_single_sample
from gluon_car.data.view_cache import create_views
from gluon_car.store.model_file import read_model_info
from gluon_car.store.registry import resolve_model_path

_FIGURE_NAMES = ("distances", "correspondences", "attention", "view_weights")


def visualize(
    file: str | Path,
    params: str | Path,
    out: str | Path,
    *,
    region: tuple[int, float, float] | None = None,
    up: str | None = None,
    force: bool = False,
) -> list[Path]:
    """Plot a model's feature distances, correspondences, attention and view weights for a shape.

    Only the figures that apply to the model's architecture are written. This needs MXNet.

    Args:
        file: The path of a mesh or a point cloud.
        params: The model, as for `Model`. It cannot be an ONNX file.
        out: The output directory.
        region: The source region as (view, x, y), with the view counted from 1, and x and y from
            0 to 1. By default, three salient regions.
        up: The up axis of `file`, such as "y" or "z". By default, the model's setting.
        force: Overwrite files in `out` even if this function did not write them.

    Returns:
        The paths of the written PNG files.

    Raises:
        UserError: The shape or the model cannot be read, the view of `region` does not exist, or
            `out` cannot be written.
    """
    model_path, output_directory = resolve_model_path(params), Path(out).expanduser()
    sample = collect_single_sample(file)
    is_generated_output = create_signature_predicate("gluon-car")
    for name in _FIGURE_NAMES:
        figure_path = output_directory / f"{name}.png"
        validate_output_path(figure_path, is_generated_output, sample.list_files(), force)
    settings = read_model_info(model_path).views
    views = create_views(sample, replace(settings, up=up or settings.up))
    position = None
    if region:
        view_number, x, y = region
        require(
            1 <= view_number <= len(views),
            t"{Option('region')} selects view {view_number}, but the model has {len(views)} views, "
            t"numbered from 1",
        )
        require(
            0 <= x <= 1 and 0 <= y <= 1,
            t"{Option('region')} must have x and y in [0, 1], got {x} and {y}",
        )
        position = (view_number - 1, x, y)

    from gluon_car.models.activations import write_visualizations
    from gluon_car.models.serialization import load_network

    return write_visualizations(load_network(model_path), views, position, output_directory)
