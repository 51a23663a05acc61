"""The public query interface of an index."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np

from gluon_car.base.errors import BadFileError, require_choice
from gluon_car.library.constants import SIGLIP
from gluon_car.library.label_prediction import (
    Category,
    LabeledShape,
    LabelPredictions,
    label_shapes,
    predict_labels,
)
from gluon_car.library.search.filters import FilterKeywords, ShapeFilter
from gluon_car.library.search.query import run_queries, run_query, validate_query, warm_up
from gluon_car.library.search.reader import IndexReader
from gluon_car.library.storage.compression import COMPRESSION_CONFIGS, to_unit_vectors
from gluon_car.library.types import (
    Embeddings,
    Entry,
    Match,
    Query,
    SearchOptions,
    SearchResult,
    Words,
)
from gluon_car.shapes.file_access import compute_content_hash, get_stat_signature
from gluon_car.shapes.loader import wrap_file_errors

if TYPE_CHECKING:
    from gluon_car.library.duplicates import DuplicateMember


class Index:
    """The query interface of the index that `build_index` wrote to the directory `folder`.

    It is thread-safe, and each call sees the latest committed update. With `isolated`, query files
    are read in a subprocess, so that a reader crash fails only that query. Raises UserError if
    `folder` is not an index, is corrupt, or has a newer format version.
    """

    def __init__(self, folder: str | Path, *, isolated: bool = False) -> None:
        self.folder = Path(folder).expanduser()
        self._reader = IndexReader(self.folder, isolated)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self._reader.open_snapshot() as snapshot:
            return snapshot.repository.count_entries()

    def close(self) -> None:
        self._reader.close()

    def warm_up(self) -> None:
        """Load the embeddings and compile the encoders, so that the first query is fast."""
        warm_up(self._reader)

    def search(
        self,
        path: str | Path,
        top: int = 10,
        size_within: float | None = None,
        **filters: Unpack[FilterKeywords],
    ) -> list[Match]:
        """Return the `top` shapes nearest to the mesh, point cloud or image at `path`.

        `size_within=0.2` keeps only shapes up to 1.2 times larger or smaller than the query. See
        `ask` for `filters`. Raises BadFileError if the file cannot be read.
        """
        return self.ask(Path(path).expanduser(), top, size_within, **filters).matches

    def search_text(
        self, words: str, top: int = 10, **filters: Unpack[FilterKeywords]
    ) -> list[Match]:
        """Return the `top` shapes whose path, label and appearance best match `words`.

        Without SigLIP embeddings, only paths and labels match. See `ask` for `filters`.
        """
        return self.ask(Words(words), top, **filters).matches

    def ask(
        self,
        query: Query,
        top: int = 10,
        size_within: float | None = None,
        among: Collection[int] | None = None,
        *,
        labels: Mapping[int, str] | None = None,
        **filters: Unpack[FilterKeywords],
    ) -> SearchResult:
        """Return the full result for `query`, which is a Path, `Words` or an `Entry`.

        An `Entry` query uses its stored embeddings, and is excluded from its own matches. `among`
        restricts the search to those entry IDs. `labels`, by entry ID, replaces the labels that the
        user set in the web UI. The `filters` are `folder`, `format`, `label`, and `smallest` and
        `largest`, which bound the longest extent. Raises UserError if a filter cannot apply.
        """
        options = SearchOptions(top, size_within, among)
        options = self._build_search_options([query], options, ShapeFilter(**filters), labels)
        return run_query(self._reader, query, options)

    def search_batch(
        self,
        queries: Sequence[Query],
        top: int = 10,
        size_within: float | None = None,
        **filters: Unpack[FilterKeywords],
    ) -> Iterator[SearchResult | BadFileError]:
        """Run `queries` in parallel, and yield a `SearchResult` or BadFileError for each, in order.

        `top`, `size_within` and `filters` apply to every query, and are as in `search`.
        """
        options = self._build_search_options(
            queries, SearchOptions(top, size_within), ShapeFilter(**filters)
        )
        return run_queries(self._reader, queries, options)

    def _build_search_options(
        self,
        queries: Sequence[Query],
        options: SearchOptions,
        shape_filter: ShapeFilter,
        labels: Mapping[int, str] | None = None,
    ) -> SearchOptions:
        """Validate `queries`, and return `options` restricted to the entries in `shape_filter`.

        The result includes `labels`. If that is None, the user's labels are read where needed.
        """
        for query in queries:
            validate_query(query, options)
        has_text_query = any(isinstance(query, Words) for query in queries)
        if labels is None and (has_text_query or shape_filter.label is not None):
            from gluon_car.library.annotations import read_user_labels  # it imports this module

            labels = read_user_labels(self)
        options = replace(options, labels=labels or {})
        if not shape_filter.is_active:
            return options
        entries = self.list_entries()
        shape_filter.require_applicable(entries, options.labels)
        entry_ids = {entry.id for entry in shape_filter.select_entries(entries, options.labels)}
        if options.among is not None:
            entry_ids.intersection_update(options.among)
        return replace(options, among=entry_ids)

    def label(
        self, classes: Sequence[str] = (), examples: str | Path | None = None
    ) -> list[LabeledShape]:
        """Predict a label for every shape, from class names or from example files.

        `examples` is a directory with one subdirectory of shapes per class. Raises UserError unless
        exactly one of `classes` and `examples` is given.
        """
        examples_directory = Path(examples).expanduser() if examples else None
        return label_shapes(self._reader, classes, examples_directory)

    def predict_labels(self, categories: Sequence[Category]) -> LabelPredictions:
        """Return each shape's predictions for `categories` as arrays, from stored embeddings."""
        return predict_labels(self._reader, categories)

    def duplicates(
        self,
        within: float | None = None,
        size_within: float | None = None,
        *,
        related: bool = False,
    ) -> list[list[DuplicateMember]]:
        """Return groups of geometrically verified duplicates, each with the file to retain first.

        `related` adds scaled and mirrored copies. `within` (an embedding distance) and
        `size_within` exclude members.
        """
        # Imported lazily, because a search does not need the mesh comparison code.
        from gluon_car.library.duplicates import find_duplicates

        return find_duplicates(self, related=related, within=within, size_within=size_within).groups

    def compute_distances(self, entry: Entry, other_entries: Sequence[Entry]) -> np.ndarray:
        """Return the embedding distances (N,) from `entry` to `other_entries`, without re-ranking.

        SigLIP is excluded, because its single view depends on the pose.
        """
        with self._reader.open_snapshot() as snapshot:
            encoder_names = snapshot.encoder_weights.keys() - {SIGLIP}
            query_codes = snapshot.read_codes(snapshot.find_rows([entry.id]), encoder_names)
            rows = snapshot.find_rows([other.id for other in other_entries])
            return snapshot.compute_distances(query_codes, rows)

    @property
    def library(self) -> Path:
        """The directory of the indexed files."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.library

    def get_revision(self) -> int:
        """Return a counter that changes whenever the index is modified."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.revision

    def get_identity(self) -> str | None:
        """Return the index's random unique ID, or None if its format version is below 3."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.identity

    def list_entries(self) -> tuple[Entry, ...]:
        """Return all entries, sorted by ID."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.entries

    def get_entry(self, entry_id: int) -> Entry:
        """Return the entry with `entry_id`, or raise UserError if it was removed."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.repository.list_entries([entry_id])[0]

    def get_path(self, entry: Entry) -> Path:
        """Return the path of the file of `entry`."""
        return self.library / entry.name

    def has_embeddings(self) -> bool:
        """Return whether any shape is encoded."""
        with self._reader.open_snapshot() as snapshot:
            return bool(snapshot.encoder_weights)

    def is_encoded(self, entry_id: int) -> bool:
        """Return whether `entry_id` has embeddings. `serve` stores a shape's thumbnail first."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.is_encoded(entry_id)

    def is_current(self, entry: Entry) -> bool:
        """Return whether the file of `entry` exists and still has the indexed content."""
        path = self.get_path(entry)
        try:
            with wrap_file_errors(path):
                return (
                    get_stat_signature(path) == entry.stat_signature
                    or compute_content_hash(path) == entry.sha256
                )
        except BadFileError:
            return False

    def get_thumbnail(self, entry_id: int) -> bytes:
        """Return the PNG thumbnail of the shape with `entry_id`, in its upright pose."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.repository.get_thumbnail(entry_id)

    def get_upright_rotation(self, entry_id: int) -> np.ndarray:
        """Return the rotation (3, 3) from the file axes of `entry_id` to its +Z-up pose."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.repository.get_upright_rotations([entry_id])[0]

    def list_skipped_files(self) -> list[BadFileError]:
        """Return the error of each file that the last update skipped."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.repository.list_skipped_files(snapshot.library)

    def list_unsupported_files(self) -> list[str]:
        """Return the paths, relative to the library, of the files in unsupported formats."""
        with self._reader.open_snapshot() as snapshot:
            return snapshot.repository.list_unsupported_names()

    def encoders(self) -> list[str]:
        """Return the names of the index's encoders."""
        with self._reader.open_snapshot() as snapshot:
            return list(snapshot.stores)

    def vectors(self, encoder: str) -> Embeddings:
        """Return every shape's path and its embeddings from `encoder`, one of `encoders()`.

        The embeddings of "siglip" and "model" are in the encoder's own space, and the others in
        the library's PCA space. A shape that an update has not yet encoded has zeros.
        """
        with self._reader.open_snapshot() as snapshot:
            require_choice("encoder", encoder, snapshot.stores)
            store, entry_ids = snapshot.stores[encoder], snapshot.entry_ids.tolist()
            if COMPRESSION_CONFIGS[encoder].keeps_raw:
                array = to_unit_vectors(store.read_raw(entry_ids))
            else:
                array = store.read_codes(entry_ids)
            return Embeddings([snapshot.library / entry.name for entry in snapshot.entries], array)
