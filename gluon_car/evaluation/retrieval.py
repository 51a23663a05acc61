"""Retrieval evaluation of a model, by the ModelNet protocol or SHREC17's two-stage ranking."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gluon_car.base.distances import find_nearest_neighbors, l2_normalize
from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.data.dataset import Dataset
from gluon_car.data.layouts import parse_shrec17_id
from gluon_car.data.shrec17_labels import Shrec17Label, read_labels, write_labels
from gluon_car.data.view_cache import ViewCache
from gluon_car.evaluation import shrec17
from gluon_car.evaluation.classification import predict_dataset
from gluon_car.evaluation.report_writer import ReportWriter, to_retrieval_result
from gluon_car.evaluation.results import Retrieval
from gluon_car.evaluation.retrieval_metrics import RetrievalMetrics, compute_retrieval_metrics
from gluon_car.evaluation.split_selection import EvaluationSplit, find_training_duplicates
from gluon_car.reports.visualizations import plot_matches
from gluon_car.runtime.classifier import ShapeClassifier

_EXAMPLE_QUERY_COUNT, _EXAMPLE_MATCH_COUNT = 10, 8  # in matches.png


@dataclass(frozen=True)
class RetrievalEvaluator:
    """Ranks and scores a split, and writes the ranked lists and matches.png to the report."""

    evaluation_split: EvaluationSplit
    report_writer: ReportWriter
    unit_length: bool = False  # L2-normalize the descriptors before ranking

    def evaluate_model(
        self, model: ShapeClassifier, rerank_model: ShapeClassifier | None
    ) -> tuple[RetrievalMetrics, Retrieval]:
        """Return the retrieval metrics of `model`, and the `Retrieval` result that reports them.

        With `rerank_model` or SHREC17 labels, `model` predicts each query's category, and the
        descriptors of `rerank_model`, if given, rank the shapes in it. Raises UserError if the
        models are incompatible or an output would overwrite a protected file.
        """
        split, writer = self.evaluation_split, self.report_writer
        if rerank_model:
            _validate_rerank_model(model, rerank_model)
        writer.check_outputs("retrieval", ["matches.png"])
        dataset, skipped = split.select_samples(
            [model, rerank_model] if rerank_model else [model], allow_unknown_classes=True
        )
        is_shrec17 = bool(rerank_model or dataset.shrec17_labels)
        list_directory_name = shrec17.get_list_directory_name(split.split, split.source.perturbed)
        if is_shrec17:
            require(
                split.split != "all",
                t"{Option('split')} must be train, val or test for SHREC17, got {split.split!r}",
            )
            writer.check_list_outputs(list_directory_name, with_labels=not dataset.shrec17_labels)
        predictions = predict_dataset(model, dataset, dataset.samples)
        descriptors = predictions.descriptors
        if rerank_model:
            descriptors = predict_dataset(rerank_model, dataset, dataset.samples).descriptors
        if self.unit_length:
            descriptors = l2_normalize(descriptors)
        predicted_labels = predictions.predicted_labels
        if is_shrec17:
            list_directory = writer.directory / list_directory_name
            metrics = _run_shrec17_protocol(dataset, predicted_labels, descriptors, list_directory)
        else:
            true_labels = predictions.true_labels
            metrics = compute_retrieval_metrics(descriptors, true_labels, predicted_labels)
        _plot_example_matches(model, dataset, descriptors, writer.directory / "matches.png")
        is_duplicate = find_training_duplicates(model, dataset)
        return metrics, replace(
            to_retrieval_result(metrics),
            protocol="shrec17" if is_shrec17 else "modelnet",
            data=dataset.name,
            unit_length=self.unit_length,
            skipped=skipped,
            twins=None if is_duplicate is None else int(is_duplicate.sum()),
            engine=model.engine.name,
            precision=model.engine.precision,
            rerank_precision=rerank_model.engine.precision if rerank_model else None,
        )


def _validate_rerank_model(model: ShapeClassifier, rerank_model: ShapeClassifier) -> None:
    require(
        model.info.selection.level == "category",
        t"{Option('params')} must be a category model, got a {model.info.selection.level} model",
        t"pass the subcategory model as {Option('rerank')}",
    )
    for name in ("split_seed", "classes"):
        expected = getattr(model.info.selection, name)
        actual = getattr(rerank_model.info.selection, name)
        require(
            actual == expected,
            t"{Option('params')} and {Option('rerank')} were trained with different "
            t"{Option(name)}: {expected!r} and {actual!r}, expected equal values",
        )


def _run_shrec17_protocol(
    dataset: Dataset, predicted_labels: list[str], descriptors: np.ndarray, list_directory: Path
) -> RetrievalMetrics:
    """Write a ranked list for each sample of `dataset` to `list_directory`, and score the lists.

    A query's list has the samples with the same entry in `predicted_labels`, sorted by distance in
    `descriptors`. Returns the SHREC17 metrics.
    """
    samples = dataset.samples
    if dataset.shrec17_labels:
        shape_ids = [str(parse_shrec17_id(sample)) for sample in samples]
        labels = read_labels(dataset.shrec17_labels)
    else:
        shape_ids = [f"{index:06}" for index in range(len(samples))]
        labels = {
            shape_id: Shrec17Label(sample.label, sample.sublabel, sample.split)
            for shape_id, sample in zip(shape_ids, samples, strict=True)
        }
        names = [sample.name for sample in samples]
        write_labels(list_directory.parent / "labels.csv", labels, names)
    # Lists from an earlier run would be scored together with the new ones.
    for stale_path in list_directory.glob(shrec17.LIST_NAME_GLOB):
        stale_path.unlink()

    def write_and_yield_lists() -> Iterator[shrec17.RankedList]:
        for query, indices, distances in shrec17.rank_in_two_stages(predicted_labels, descriptors):
            result_ids = [shape_ids[index] for index in indices.tolist()]
            shrec17.write_list(list_directory, shape_ids[query], result_ids, distances)
            yield shape_ids[query], result_ids

    return shrec17.score_lists(write_and_yield_lists(), labels)


def _plot_example_matches(
    model: ShapeClassifier, dataset: Dataset, descriptors: np.ndarray, path: Path
) -> None:
    """Plot the nearest neighbors in `descriptors` of one query per class to `path`.

    Queries are sampled with a fixed seed, independently of their scores.
    """
    view_cache, samples = ViewCache(model.view_settings), dataset.samples
    labels = list(map(dataset.get_target, samples))
    order = np.random.default_rng(0).permutation(len(samples))
    queries = list({labels[index]: index for index in order}.values())[:_EXAMPLE_QUERY_COUNT]
    view_count = model.view_settings.views
    view_index = min(1, view_count - 1) if view_count != 20 else 0
    rows = []
    for query in sorted(queries):
        matches, distances = find_nearest_neighbors(descriptors, query, _EXAMPLE_MATCH_COUNT)
        rows.append(
            [
                (view_cache.load_views(samples[index])[view_index], labels[index], distance)
                for index, distance in zip([query, *matches], [0.0, *distances], strict=True)
            ]
        )
    plot_matches(rows, path)
