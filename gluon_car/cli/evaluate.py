"""The `evaluate` and `retrieval` commands."""

from statistics import mean
from typing import TYPE_CHECKING, Any

import click

from gluon_car.cli import options
from gluon_car.cli.output import (
    METRIC_DISPLAY_NAMES,
    format_interval,
    format_percent,
    format_provenance,
    print_json,
    print_leakage_warning,
    print_table,
)

if TYPE_CHECKING:
    from gluon_car.evaluation.results import Comparison, Evaluation


@click.command()
@options.make_params_option(required=True, multiple=True)
@click.option(
    "--against",
    metavar="Q",
    multiple=True,
    help="A baseline model. Repeat it and --params to compare means over seeds.",
)
@options.dataset_options
@options.split_option
@click.option("--noise", type=float, default=0.0, help="Vertex noise, in the files' units.")
@options.make_out_option("Also write scores.json and confusion.png to this directory.")
@options.force_option
@options.skip_bad_option
@options.inference_options
@options.json_option
def evaluate(as_json: bool, **flags: Any) -> None:
    """Measure a model's accuracy, or compare it with a baseline."""
    from gluon_car.api import evaluation

    result = evaluation.evaluate(**flags)
    if as_json:
        print_json(result.to_json())
        return
    if result.comparison:
        _print_comparison(result.comparison, result.shapes)
    else:
        _print_evaluation(result)
    print_leakage_warning(result.twins, result.shapes, result.accuracy_without_twins)


def _print_evaluation(result: Evaluation) -> None:
    class_rows = [
        [class_name, metrics.shapes, format_percent(metrics.accuracy)]
        for class_name, metrics in result.per_class.items()
    ]
    print_table([["class", "shapes", "accuracy"], *class_rows])
    click.echo("\nConfusion matrix: rows are true classes, columns are predicted classes.")
    counts_by_class = zip(result.classes, result.confusion, strict=True)
    confusion_rows = [
        [f"{class_number} {class_name}", *(count or "." for count in counts)]
        for class_number, (class_name, counts) in enumerate(counts_by_class, 1)
    ]
    print_table([["", *range(1, len(confusion_rows) + 1)], *confusion_rows])
    click.echo(
        f"\nAccuracy {format_percent(result.accuracy)}% "
        f"(95% interval {format_interval(result.accuracy_interval)}), "
        f"class accuracy {format_percent(result.class_accuracy)}%, on {result.shapes} shapes "
        f"({format_provenance(result.to_json())})."
    )


def _print_comparison(comparison: Comparison, shape_count: int) -> None:
    rows = [
        [
            display_name,
            format_percent(mean(metric.params)),
            format_percent(mean(metric.against)),
            f"{100 * metric.difference:+.2f}",
            format_interval(metric.interval, signed=True),
        ]
        for metric_name, display_name in METRIC_DISPLAY_NAMES.items()
        if (metric := comparison.get(metric_name))
    ]
    print_table([["", "params", "against", "difference", "95% interval"], *rows])
    precisions = ", ".join(sorted(set(comparison.precisions)))
    click.echo(
        f"\nPaired on {shape_count} shapes, in {precisions}. Confidence intervals cover the "
        "sampling of test shapes, not the variance between training runs."
    )


@click.command()
@options.make_params_option()
@click.option(
    "--rerank", metavar="P", help="A subcategory model, for SHREC17's two-stage re-ranking."
)
@click.option(
    "--lists",
    type=options.PATH,
    help="Score these SHREC17 ranked lists instead of a model; requires --labels.",
)
@options.dataset_options
@options.split_option
@click.option("--unit-length", is_flag=True, help="L2-normalize descriptors before ranking.")
@options.make_out_option(
    "The directory for curves, scores and lists. [retrieval, inside the run directory if any]"
)
@options.force_option
@options.plot_format_option
@click.option("--name", help="This method's name in the plots.")
@click.option(
    "--compare", type=options.PATH, multiple=True, help="Also plot this earlier --out directory."
)
@options.skip_bad_option
@options.inference_options
@options.json_option
def retrieval(as_json: bool, **flags: Any) -> None:
    """Evaluate retrieval on a split, or score ranked lists; plot micro and macro PR curves."""
    from gluon_car.api import evaluation

    result = evaluation.retrieval(**flags)
    if as_json:
        print_json(result.to_json())
        return
    rows = [
        [average, *map(format_percent, result[average].values())] for average in ("micro", "macro")
    ]
    print_table([["", "precision", "recall", "F1", "mAP", "NDCG"], *rows])
    query_counts = ", ".join(
        f"{result[key]} {key.replace('_', ' ')}"
        for key in ("queries", "queries_alone_in_class", "missing_queries")
        if result.get(key)
    )
    provenance = f" ({format_provenance(result.to_json())})" if result.engine else ""
    output_directory = evaluation.resolve_retrieval_directory(flags["params"], flags["out"])
    click.echo(f"{query_counts}{provenance}. The curves are in {output_directory}.")
    print_leakage_warning(result.twins, result.queries + (result.queries_alone_in_class or 0))


COMMANDS = (evaluate, retrieval)
