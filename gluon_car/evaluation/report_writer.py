"""The report directories of `evaluate` and `retrieval`: scores.json, curves and figures."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.atomic_write import (
    create_signature_predicate,
    validate_output_path,
    write_csv,
    write_json,
)
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.evaluation.results import Evaluation, Retrieval, RetrievalScores
from gluon_car.evaluation.retrieval_metrics import RetrievalMetrics
from gluon_car.evaluation.shrec17 import LIST_NAME_GLOB
from gluon_car.reports import is_generated_figure, list_plot_suffixes

AVERAGES = ("micro", "macro")
type Curves = dict[str, np.ndarray]  # rows of (recall, precision), for each of AVERAGES


class _ReportLayout(NamedTuple):
    file_names: list[str]  # in addition to scores.json
    score_keys: set[str]  # the keys that identify scores.json as this command's


_REPORT_LAYOUTS = {
    "evaluate": _ReportLayout(
        ["confusion.png"], {"accuracy", "class_accuracy", "confusion", "engine"}
    ),
    "retrieval": _ReportLayout(
        [f"pr_{average}.{suffix}" for average in AVERAGES for suffix in ("csv", "png")],
        {"micro", "macro", "per_class", "queries"},
    ),
}
_CURVE_HEADER = "recall,precision,method"
# Text near the start of a generated file, by suffix.
_SIGNATURES = {
    ".png": ["gluon-car"],
    ".csv": [_CURVE_HEADER, "id,synsetId,subSynsetId,split,modelId"],
}


@dataclass(frozen=True)
class ReportWriter:
    """Writes a report to `directory`.

    It never overwrites `input_paths`, and overwrites other files only if the same command generated
    them or `force` is true.
    """

    directory: Path
    input_paths: Sequence[str | Path] = ()
    force: bool = False
    plot_format: str | None = None  # of the precision-recall curves, in addition to PNG

    def check_outputs(self, command: str, extra_file_names: Sequence[str] = ()) -> None:
        """Raise UserError if the report of `command` would overwrite a protected file."""
        require(
            not self.directory.is_file(),
            t"{Option('out', str(self.directory))} is a file, expected a directory",
        )
        layout = _REPORT_LAYOUTS[command]
        has_previous_report = layout.score_keys <= self._read_previous_scores().keys()

        def is_generated_output(path: Path) -> bool:
            if path.suffix == ".json":
                return has_previous_report
            if path.suffix not in _SIGNATURES:
                return is_generated_figure(path)
            predicates = map(create_signature_predicate, _SIGNATURES[path.suffix])
            return any(has_signature(path) for has_signature in predicates)

        vector_suffixes = list_plot_suffixes(self.plot_format)[1:]
        vector_names = [
            f"pr_{average}{suffix}" for average in AVERAGES for suffix in vector_suffixes
        ]
        for name in ("scores.json", *layout.file_names, *vector_names, *extra_file_names):
            path = self.directory / name
            validate_output_path(path, is_generated_output, self.input_paths, self.force)

    def check_list_outputs(self, list_directory_name: str, with_labels: bool) -> None:
        """Raise UserError if writing lists to `list_directory_name` would overwrite a user's file.

        `with_labels` also checks labels.csv. Ranked lists have no signature, so they count as
        generated if scores.json has the key "protocol".
        """
        self.check_outputs("retrieval", ["labels.csv"] if with_labels else [])
        are_generated = "protocol" in self._read_previous_scores()
        for path in (self.directory / list_directory_name).glob(LIST_NAME_GLOB):
            validate_output_path(path, lambda _: are_generated, self.input_paths, self.force)

    def write_evaluation(self, result: Evaluation) -> None:
        """Write `result` to scores.json, and its confusion matrix to confusion.png."""
        from gluon_car.reports.metric_plots import plot_confusion_matrix

        write_json(self.directory / "scores.json", result.to_json())
        plot_confusion_matrix(result.confusion, result.classes, self.directory / "confusion.png")

    def write_retrieval(
        self,
        metrics: RetrievalMetrics,
        result: Retrieval,
        method_name: str,
        other_curves: dict[str, Curves],
    ) -> None:
        """Write `result` to scores.json, and the precision-recall curves of `metrics`.

        Each curve is written as CSV and as a plot, labeled `method_name`. The plots also show
        `other_curves`, which are keyed by method name.
        """
        from gluon_car.reports.metric_plots import plot_precision_recall

        write_json(self.directory / "scores.json", result.to_json())
        for average in AVERAGES:
            csv_path = self.directory / f"pr_{average}.csv"
            rows = [[*point, method_name] for point in metrics.curves[average].tolist()]
            write_csv(csv_path, [_CURVE_HEADER.split(","), *rows])
            lines = {method_name: metrics.curves[average]}
            for name, curves in other_curves.items():
                lines[f"{name} (2)" if name == method_name else name] = curves[average]
            title = f"{average.capitalize()} average"
            for suffix in list_plot_suffixes(self.plot_format):
                plot_precision_recall(lines, title, csv_path.with_suffix(suffix))

    def _read_previous_scores(self) -> dict[str, Any]:
        try:
            return {**json.loads((self.directory / "scores.json").read_bytes())}
        except OSError, ValueError, TypeError:
            return {}


def to_retrieval_result(metrics: RetrievalMetrics) -> Retrieval:
    """Convert `metrics` to the public result type, without its provenance fields."""
    per_class = {label: RetrievalScores(**values) for label, values in metrics.per_class.items()}
    counts: dict[str, Any] = metrics.counts
    return Retrieval(
        RetrievalScores(**metrics.micro), RetrievalScores(**metrics.macro), per_class, **counts
    )


def get_curve_paths(directories: Sequence[Path]) -> list[Path]:
    """Return the CSV files that `read_curves` reads from `directories`."""
    return [directory / f"pr_{average}.csv" for directory in directories for average in AVERAGES]


def read_curves(directories: Sequence[Path]) -> dict[str, Curves]:
    """Return the curves of the retrieval reports in `directories`, by method name.

    Raises UserError if a curve file is missing or invalid.
    """
    curves_by_method: dict[str, Curves] = {}
    for directory in directories:
        curves = {}
        for average, path in zip(AVERAGES, get_curve_paths([directory]), strict=True):
            require(
                path.is_file(),
                t"{Option('compare', str(directory))} has no {path.name}, "
                t"expected a retrieval report directory",
                "pass the output directory of a retrieval evaluation",
            )
            try:
                rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
                points = [[row["recall"], row["precision"]] for row in rows]
                curves[average] = np.array(points, float)
                method_name = rows[0]["method"]
            except (ValueError, LookupError, TypeError) as error:
                raise UserError(
                    f"{path} is not a precision-recall curve: expected rows of {_CURVE_HEADER}"
                ) from error
        if method_name in curves_by_method:
            method_name = str(directory)
        curves_by_method[method_name] = curves
    return curves_by_method
