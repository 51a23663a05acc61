"""The `classify`, `embed` and `visualize` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gluon_car.base.errors import BadFileError
from gluon_car.cli import options
from gluon_car.cli.output import format_provenance, print_json, print_table, raise_file_errors
from gluon_car.runtime.constants import DEFAULT_MODEL

if TYPE_CHECKING:
    from gluon_car.runtime.prediction import Prediction


@click.command()
@click.argument("paths", nargs=-1, required=True, type=options.PATH)
@options.make_params_option(default=DEFAULT_MODEL, show_default=True)
@options.inference_options
@options.json_option
def classify(paths: tuple[Path, ...], params: str, as_json: bool, **flags: Any) -> None:
    """Predict the class of each file, or of every shape in a directory.

    The up axis is estimated unless --up or the file format specifies it.
    """
    from gluon_car.api.models import Model
    from gluon_car.base.progress import create_progress_bar
    from gluon_car.data.samples import collect_samples

    model = Model(params, **flags)
    samples = collect_samples(paths)
    outcomes = create_progress_bar(model.classify_all(samples), "Classifying", len(samples))
    predictions, errors = [], []
    for sample, outcome in zip(samples, outcomes, strict=True):
        if isinstance(outcome, BadFileError):
            errors.append(outcome)
        else:
            predictions.append((str(sample), outcome))
    provenance = model.get_provenance()
    if as_json:
        print_json([_serialize_prediction(*pair) | provenance for pair in predictions])
    elif predictions:
        rows = [_format_prediction_row(*pair) for pair in predictions]
        print_table([["path", "class", "up", "candidates"], *rows], left_column_count=4)
        click.echo(f"({format_provenance(provenance)})", err=True)
    raise_file_errors(errors)


def _serialize_prediction(path: str, prediction: Prediction) -> dict[str, Any]:
    return {
        "path": path,
        "label": prediction.label,
        "probability": prediction.probability,
        "up": prediction.up,
        "candidates": list(map(asdict, prediction.candidates)),
    }


def _format_prediction_row(path: str, prediction: Prediction) -> list[str]:
    candidates = ", ".join(
        f"{candidate.label} {candidate.probability:.0%}" for candidate in prediction.candidates
    )
    return [path, prediction.label or "unknown", prediction.up or "-", candidates]


@click.command()
@click.argument("paths", nargs=-1, required=True, type=options.PATH)
@options.make_params_option(default=DEFAULT_MODEL, show_default=True)
@options.make_out_option("The .npz file, with the arrays paths and descriptors.", required=True)
@options.force_option
@options.inference_options
@options.json_option
def embed(paths: tuple[Path, ...], out: Path, as_json: bool, **flags: Any) -> None:
    """Write the descriptor of each file, or of every shape in a directory."""
    from gluon_car.api import embedding

    result = embedding.embed(paths, out=out, **flags)
    shape_count, descriptor_size = result.descriptors.shape
    if as_json:
        file = str(out) if shape_count else None
        print_json({"file": file, "shapes": shape_count, "dimensions": descriptor_size})
    elif shape_count:
        click.echo(f"{out} has {shape_count} descriptors of {descriptor_size} dimensions.")
    raise_file_errors(result.errors)


@click.command()
@click.argument("file", type=options.PATH)
@options.make_params_option(required=True)
@options.make_out_option("The output directory for the images.", required=True)
@click.option(
    "--region",
    type=(click.IntRange(1), click.FloatRange(0, 1), click.FloatRange(0, 1)),
    metavar="VIEW X Y",
    help="The source region: a view number from 1, and x and y in 0..1. [three salient regions]",
)
@options.up_axis_option
@options.force_option
def visualize(file: Path, **flags: Any) -> None:
    """Plot one shape's correspondences, distance maps and view weights."""
    from gluon_car.api import visualization

    for image_path in visualization.visualize(file, **flags):
        click.echo(image_path)


COMMANDS = (classify, embed, visualize)
