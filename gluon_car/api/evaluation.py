"""Classification and retrieval metrics of models on a labeled dataset."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gluon_car.api.models import Model
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.data.selection import DatasetSource
from gluon_car.data.shrec17_labels import read_labels
from gluon_car.evaluation import shrec17
from gluon_car.evaluation.classification import evaluate_models
from gluon_car.evaluation.report_writer import (
    ReportWriter,
    get_curve_paths,
    read_curves,
    to_retrieval_result,
)
from gluon_car.evaluation.results import Evaluation, Retrieval
from gluon_car.evaluation.split_selection import EvaluationSplit

type ModelReference = str | Path  # any value of `Model`'s `params`


def evaluate(
    params: ModelReference | Sequence[ModelReference],
    data: str | Path | None = None,
    *,
    against: ModelReference | Sequence[ModelReference] = (),
    labels: str | Path | None = None,
    perturbed: bool = False,
    split: str = "test",
    noise: float = 0.0,
    out: str | Path | None = None,
    force: bool = False,
    skip_bad: bool = False,
    engine: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    up: str | None = None,
) -> Evaluation:
    """Measure a model's classification accuracy, optionally in a paired comparison with another.

    Args:
        params: The model, as for `Model`. With `against`, either can be a list of models, such as
            runs with different seeds, and their means are compared.
        data: A dataset directory, "modelnet10" or "modelnet40". If this and `labels` are None,
            the built-in synthetic dataset.
        against: The baseline model or models, evaluated on the same shapes. A `precision` of
            "auto" then means float32, so that quantization does not count as a difference.
        labels: A CSV file of `path,label` rows, or SHREC17's all.csv.
        perturbed: Use SHREC17's randomly rotated variant.
        split: The dataset split to evaluate.
        noise: The standard deviation of Gaussian vertex noise, in the files' units.
        out: A directory in which to write scores.json and confusion.png.
        force: Overwrite files in `out` even if this function did not write them.
        skip_bad: Skip unreadable files and list them in the result, instead of raising.
        engine, precision, device, up: As for `Model`.

    Returns:
        The accuracy with its 95% confidence interval, per-class accuracies, the confusion matrix
        and, with `against`, the `comparison`. Scores are fractions.

    Raises:
        UserError: An argument, a model or the dataset is invalid, or `out` cannot be written.
    """
    references, baseline_references = _to_list(params), _to_list(against)
    require(references, t"{Option('params')} must name at least one model, got none")
    require(0 <= noise < math.inf, t"{Option('noise')} must be finite and at least 0, got {noise}")
    if baseline_references and precision == "auto":
        precision = "float32"
    writer = ReportWriter(Path(out).expanduser(), _to_paths(labels), force) if out else None
    if writer:
        writer.check_outputs("evaluate")
    load_model = partial(Model, engine=engine, precision=precision, device=device, up=up)
    evaluation_split = EvaluationSplit(DatasetSource(data, labels, perturbed), split, skip_bad)
    models = list(map(load_model, references))
    baseline_models = list(map(load_model, baseline_references))
    result = evaluate_models(models, evaluation_split, baseline_models, noise)
    if writer:
        writer.write_evaluation(result)
    return result


def retrieval(
    params: ModelReference | None = None,
    data: str | Path | None = None,
    *,
    rerank: ModelReference | None = None,
    lists: str | Path | None = None,
    labels: str | Path | None = None,
    perturbed: bool = False,
    split: str = "test",
    unit_length: bool = False,
    out: str | Path | None = None,
    name: str | None = None,
    compare: str | Path | Sequence[str | Path] = (),
    plot_format: str | None = None,
    force: bool = False,
    skip_bad: bool = False,
    engine: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    up: str | None = None,
) -> Retrieval:
    """Measure retrieval, with each shape of a split as a query, and write the scores and curves.

    Pass either `params`, to rank with a model, or `lists`, to score existing rankings.

    Args:
        params: The model whose descriptors rank the shapes, as for `Model`.
        data, labels, perturbed, split, skip_bad: The dataset, as for `evaluate`.
        rerank: A subcategory model, for the second stage of SHREC17's two-stage ranking.
        lists: A directory of ranked lists in SHREC17's format. It requires `labels`, and excludes
            `data`, `rerank` and `unit_length`.
        unit_length: L2-normalize the descriptors before computing distances.
        out: The output directory. By default it is "retrieval", inside `params` if that is a run
            directory, and otherwise inside the working directory.
        name: This method's name in the plots.
        compare: The output directories of earlier calls, whose curves are added to the plots.
        plot_format: "pdf" or "svg", to write the plots in that format as well as PNG.
        force: Overwrite files in `out` even if this function did not write them.
        engine, precision, device, up: As for `Model`.

    Returns:
        Precision, recall, F1, mAP and NDCG as fractions: averaged over queries (`micro`), averaged
        over classes (`macro`), and `per_class`.

    Raises:
        UserError: An argument, a model or the dataset is invalid, or `out` cannot be written.
    """
    require(
        bool(params) != bool(lists),
        t"expected either {Option('params')} or {Option('lists')}, "
        t"got {'both' if params else 'neither'}",
    )
    compared_directories = [Path(path).expanduser() for path in _to_list(compare)]
    compared_curves = read_curves(compared_directories)
    input_paths = [*_to_paths(labels), *get_curve_paths(compared_directories)]
    writer = ReportWriter(resolve_retrieval_directory(params, out), input_paths, force, plot_format)
    writer.check_outputs("retrieval")
    if lists:
        require(
            not (data or rerank or unit_length),
            t"{Option('lists')} cannot be combined with {Option('data')}, {Option('rerank')} or "
            t"{Option('unit_length')}",
        )
        if labels is None:
            raise UserError(
                t"{Option('lists')} requires the path of SHREC17's all.csv in {Option('labels')}, "
                t"got none"
            )
        true_labels = read_labels(Path(labels).expanduser())
        list_directory = shrec17.resolve_list_directory(Path(lists).expanduser(), split, perturbed)
        metrics = shrec17.score_lists(shrec17.read_lists(list_directory, true_labels), true_labels)
        result = to_retrieval_result(metrics)
        name = name or shrec17.get_method_name(list_directory)
    else:
        from gluon_car.evaluation.retrieval import RetrievalEvaluator

        load_model = partial(Model, engine=engine, precision=precision, device=device, up=up)
        model = load_model(str(params))
        evaluation_split = EvaluationSplit(DatasetSource(data, labels, perturbed), split, skip_bad)
        evaluator = RetrievalEvaluator(evaluation_split, writer, unit_length)
        metrics, result = evaluator.evaluate_model(model, load_model(rerank) if rerank else None)
        name = name or f"{model.info.architecture.model}, {model.view_settings.views} views"
    writer.write_retrieval(metrics, result, name, compared_curves)
    return result


def resolve_retrieval_directory(params: ModelReference | None, out: str | Path | None) -> Path:
    """Return the directory that `retrieval` writes to, given the same `params` and `out`."""
    if out:
        return Path(out).expanduser()
    run_directory = Path(params).expanduser() if params else Path()
    return Path(run_directory if run_directory.is_dir() else "", "retrieval")


def _to_list(paths: str | Path | Sequence[str | Path] | None) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths or ())


def _to_paths(optional_path: str | Path | None) -> list[Path]:
    return [Path(optional_path).expanduser()] if optional_path else []
