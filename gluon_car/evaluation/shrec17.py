"""SHREC17 ranked lists: ranking, file input and output, and the organizers' metrics."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.distances import iterate_squared_distance_blocks
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.base.paths import is_ignored_name
from gluon_car.data.shrec17_labels import Shrec17Label, normalize_shrec17_id
from gluon_car.evaluation.retrieval_metrics import (
    MetricAccumulator,
    RetrievalMetrics,
    compute_set_metrics,
)
from gluon_car.shapes.formats.tokenizer import strip_bom

MAX_LIST_LENGTH = 1000
LIST_NAME_GLOB = "[0-9]" * 6
_RANKS = np.arange(1, MAX_LIST_LENGTH + 1)
_DISCOUNTS = 1 / np.maximum(1, np.log2(_RANKS))

type RankedList = tuple[str, list[str]]  # a query's ID and its results' IDs, best first


def rank_in_two_stages(
    predicted_categories: Sequence[str], descriptors: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Rank the shapes of each query's predicted category by distance in `descriptors` (N, C).

    Yields the query's index, its results' indices, nearest first, and their distances.
    """
    categories = np.array(predicted_categories)
    for category in np.unique(categories):
        members = np.flatnonzero(categories == category)
        for first_query, block in iterate_squared_distance_blocks(descriptors[members]):
            for query, squared_distances in enumerate(block, first_query):
                squared_distances[query] = -1  # the query is the first result in its own list
                order = np.argsort(squared_distances, kind="stable")[:MAX_LIST_LENGTH]
                distances = np.sqrt(np.maximum(squared_distances[order], 0))
                yield members[query], members[order], distances


def write_list(
    directory: Path, query_id: str, result_ids: Sequence[str], distances: np.ndarray
) -> None:
    """Write the file `directory / query_id`, with a line of ID and distance for each result."""
    results = zip(result_ids, distances.tolist(), strict=True)
    lines = [f"{result_id} {distance:.6g}\n" for result_id, distance in results]
    write_bytes(directory / query_id, "".join(lines).encode(), durable=False)


def get_list_directory_name(split: str, perturbed: bool) -> str:
    """Return the contest's directory name for a split's lists, such as "test_normal"."""
    return f"{split}_{'perturbed' if perturbed else 'normal'}"


def resolve_list_directory(directory: Path, split: str, perturbed: bool) -> Path:
    """Return the subdirectory of `directory` for `split` and `perturbed`, or else `directory`.

    Raises UserError if `directory` is not a directory.
    """
    require(
        directory.is_dir(),
        t"{Option('lists', str(directory))} is not a directory, "
        t"expected a directory with one ranked list per query",
    )
    subdirectory = directory / get_list_directory_name(split, perturbed)
    return subdirectory if subdirectory.is_dir() else directory


def get_method_name(list_directory: Path) -> str:
    """Return the name of `list_directory`, or of its parent if it is named after a split."""
    list_directory = list_directory.resolve()
    is_split_directory = list_directory.name.endswith(("_normal", "_perturbed"))
    return list_directory.parent.name if is_split_directory else list_directory.name


def read_lists(directory: Path, labels: dict[str, Shrec17Label]) -> Iterator[RankedList]:
    """Yield the list in each file of `directory` whose name is an ID in `labels`.

    Raises UserError if there is no such file, or if two files have the same ID.
    """
    paths_by_id: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        query_id = normalize_shrec17_id(path.stem)
        if query_id in labels and not is_ignored_name(path.name) and path.is_file():
            if paths_by_id.setdefault(query_id, path) != path:
                raise UserError(
                    f"{paths_by_id[query_id]} and {path} are both lists for query {query_id}, "
                    "expected 1",
                    "remove one of them",
                )
            lines = strip_bom(path.read_bytes())[:].decode(errors="replace").splitlines()
            rows = (line.replace(",", " ").split(None, 1) for line in lines[:MAX_LIST_LENGTH])
            yield query_id, [row[0] for row in rows if row]
    require(
        paths_by_id,
        t"{Option('lists', str(directory))} has no file named by an ID in the label file, "
        t"such as 000772",
    )


def score_lists(lists: Iterable[RankedList], labels: dict[str, Shrec17Label]) -> RetrievalMetrics:
    """Return the metrics of the ranked `lists` against `labels`.

    They match the organizers' script of 2017-02-23, except that an empty list scores 0, not NaN.
    Raises UserError if there are no lists, or if the queries are from several splits.
    """
    accumulator, scorer = MetricAccumulator(), None
    for query_id, result_ids in lists:
        label = labels[query_id]
        scorer = scorer or _ListScorer(labels, label.split)
        require(
            label.split == scorer.split,
            f"query {query_id} is in the {label.split} split, expected {scorer.split}",
            "score one split at a time",
        )
        accumulator.add_query(label.category, query_id, *scorer.score_list(query_id, result_ids))
    if scorer is None:
        raise UserError(
            f"expected at least 1 ranked list for the {len(labels)} labeled shapes, got 0"
        )
    return accumulator.compute_metrics(missing_queries=scorer.shape_count - accumulator.query_count)


class _ListScorer:
    """Scores ranked lists against the `labels` of the split named `split`."""

    def __init__(self, labels: dict[str, Shrec17Label], split: str) -> None:
        labels = {shape_id: label for shape_id, label in labels.items() if label.split == split}
        self.split, self.shape_count = split, len(labels)
        rows = {shape_id: row for row, shape_id in enumerate(labels)}
        # Spreadsheets and scripts may drop an ID's leading zeros.
        unpadded_rows = {shape_id.lstrip("0") or "0": row for shape_id, row in rows.items()}
        self._rows_by_id = unpadded_rows | rows
        names = [(label.category, label.subcategory) for label in labels.values()]
        class_indices = np.unique(names, return_inverse=True)[1].reshape(-1, 2)
        self._categories, self._subcategories = class_indices.T
        self._ideal_dcg_cache: dict[tuple[int, int], tuple[int, float]] = {}

    def score_list(self, query_id: str, result_ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the metrics and the precision-recall curve of `result_ids` for `query_id`.

        The metrics are in the order of METRIC_NAMES. The curve has a row of (recall, precision) for
        each rank up to MAX_LIST_LENGTH. Unknown and repeated IDs are ignored.
        """
        rows = dict.fromkeys(map(self._rows_by_id.get, result_ids[:MAX_LIST_LENGTH]))
        rows.pop(None, None)
        if not rows:
            return np.zeros(5), np.zeros((MAX_LIST_LENGTH, 2))
        query_row = self._rows_by_id[query_id]
        query_class = self._categories[query_row], self._subcategories[query_row]
        gains = self._compute_gains(np.fromiter(rows, int, len(rows)), *query_class)
        relevant_count, ideal_dcg = self._get_ideal_dcg(*query_class)
        hit_counts = np.cumsum(gains > 0)
        precisions = hit_counts / _RANKS[: len(hit_counts)]
        metrics = [
            *compute_set_metrics(hit_counts[-1], len(hit_counts), relevant_count),
            precisions[gains > 0].sum() / relevant_count,
            _compute_dcg(gains[:relevant_count]) / ideal_dcg,
        ]
        curve = np.stack([hit_counts / relevant_count, precisions], axis=1)
        return np.array(metrics), curve[np.minimum(_RANKS, len(curve)) - 1]

    def _compute_gains(self, rows: np.ndarray, category: int, subcategory: int) -> np.ndarray:
        """Return the graded relevance of the shapes at `rows` to a query of the given class.

        The gain is 0 outside `category`. Inside it, the gain is 3 for `subcategory`, 2 for the
        subcategory whose ID equals `category`, and otherwise 1.
        """
        subcategories = self._subcategories[rows]
        gains = np.where(subcategories == subcategory, 3, np.where(subcategories == category, 2, 1))
        return gains * (self._categories[rows] == category)

    def _get_ideal_dcg(self, category: int, subcategory: int) -> tuple[int, float]:
        """Return the relevant count and the ideal DCG for a query of `category` and `subcategory`.

        The organizers truncate a category to 1000 shapes before sorting it, so NDCG can exceed 1.
        """
        if (category, subcategory) not in self._ideal_dcg_cache:
            rows = np.flatnonzero(self._categories == category)[:MAX_LIST_LENGTH]
            gains = np.sort(self._compute_gains(rows, category, subcategory))[::-1]
            self._ideal_dcg_cache[category, subcategory] = len(rows), _compute_dcg(gains)
        return self._ideal_dcg_cache[category, subcategory]


def _compute_dcg(gains: np.ndarray) -> float:
    return float(gains @ _DISCOUNTS[: len(gains)])
