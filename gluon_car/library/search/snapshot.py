"""The in-memory cache of one revision of an index."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from gluon_car.library.constants import SIGLIP
from gluon_car.library.search import ranking
from gluon_car.library.search.ranking import Codes
from gluon_car.library.storage.compression import PcaProjection, mean_pool, to_unit_vectors
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import get_embedding_stores
from gluon_car.library.storage.entry_repository import EntryRepository, create_missing_entry_error
from gluon_car.library.storage.faiss_index import QuantizedIndex
from gluon_car.library.storage.migrations import SPHERE_RENDERING_SETTING, VERSION_1_PRECISION
from gluon_car.library.storage.name_index import NameIndex
from gluon_car.library.storage.search_blocks import (
    POOLED,
    SearchBlocks,
    concatenate_weighted,
    is_quantized,
)
from gluon_car.library.thresholds import RERANK_SIZE, SHORTLIST_SIZE
from gluon_car.library.types import Entry, compute_size_mask, convert_extents

_EXTRA_FAISS_ROWS = 200  # added to an approximate shortlist before it is rescored exactly
_VOCABULARY_BLOCK_ROWS = 8192
_UNUSED_ENTRY_ID = -1


class RankedRows(NamedTuple):
    """Rows sorted by their distance from a query."""

    rows: np.ndarray
    distances: np.ndarray  # after re-ranking
    initial_distances: np.ndarray  # before re-ranking


class PartMatch(NamedTuple):
    """The object of a multi-object file that is nearest to a query."""

    row: int  # of the file's entry
    name: str
    distance: float  # as from `Snapshot.compute_distances`
    extents: list[float]  # of the object, in the unit of `Entry.extents`


class EmbeddingMatrix:
    """A lazily loaded matrix with one unit vector per entry, or zeros if it is not yet encoded.

    `read_vectors` returns the vectors (N, D) of N entry IDs. Without `load_quantized_index`, the
    scan is exact at any size.
    """

    def __init__(
        self,
        entry_ids: np.ndarray,
        read_vectors: Callable[[list[int]], np.ndarray],
        load_quantized_index: Callable[[], QuantizedIndex] | None = None,
    ) -> None:
        self._load_quantized_index = load_quantized_index
        self._entry_ids = entry_ids
        self._read_vectors = read_vectors

    @cached_property
    def array(self) -> np.ndarray:
        """The whole matrix (N, D)."""
        return self._read_vectors(self._entry_ids.tolist())

    @cached_property
    def _quantized_index(self) -> QuantizedIndex | None:
        load = self._load_quantized_index
        return load() if load and is_quantized(len(self._entry_ids)) else None

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors (N, D) of `rows` from the database, without loading the matrix."""
        return self._read_vectors(self._entry_ids[rows].tolist())

    def select_shortlist(self, query: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` of `rows` nearest to `query` (D,), in row order.

        This is the only step of a search that scans the whole library.
        """
        if count >= len(rows):
            return rows
        if self._quantized_index:
            rows = self._quantized_index.find_nearest_rows(query, rows, count + _EXTRA_FAISS_ROWS)
            similarities = self.read_rows(rows) @ query
            return rows[ranking.select_top_rows(similarities, np.arange(len(rows)), count)]
        similarities = self.array @ query
        similarities[similarities == 0] = -1  # shapes that are not yet encoded rank last
        return ranking.select_top_rows(similarities, rows, count)


class Snapshot:
    """Lazily loaded arrays with one row per entry, sorted by ID. Use it inside a transaction."""

    def __init__(self, database: IndexDatabase) -> None:
        self.revision = database.revision
        self.library = database.get_library()
        self.repository = EntryRepository(database)
        self.names = NameIndex(database)
        self.identity: str | None = database.get_setting("identity")
        self.stores = get_embedding_stores(database)
        self.precision = database.get_setting("precision") or VERSION_1_PRECISION
        self.use_surfels = not database.get_setting(SPHERE_RENDERING_SETTING)
        self._blocks = SearchBlocks(database)
        self._vocabulary_similarities: np.ndarray | None = None

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(self.repository.list_entries())

    @cached_property
    def entry_ids(self) -> np.ndarray:
        return self._size_table[:, 0].astype(np.int64)

    @cached_property
    def extents(self) -> np.ndarray:
        """Each entry's `Entry.extents` (N, 3)."""
        return self._size_table[:, 3:6] * np.nan_to_num(self._size_table[:, 2:3] * 1000, nan=1)

    @cached_property
    def is_missing(self) -> np.ndarray:
        """Each entry's `Entry.is_missing` (N,)."""
        return self._size_table[:, 6] > 0

    @cached_property
    def encoder_weights(self) -> dict[str, float]:
        """The weights of the encoders that contribute to shape similarity and have embeddings."""
        return self._blocks.encoder_weights

    @property
    def has_siglip_embeddings(self) -> bool:
        return SIGLIP in self._projections

    # The readers of the two matrices do not capture `self`: a reference cycle would keep a
    # replaced snapshot's arrays in memory until the next garbage collection.

    @cached_property
    def pooled_embeddings(self) -> EmbeddingMatrix:
        """Vectors whose inner products approximate the combined Chamfer similarity."""
        return EmbeddingMatrix(
            self.entry_ids,
            self._blocks.read_pooled,
            partial(self._blocks.load_quantized_index, POOLED),
        )

    @cached_property
    def siglip_embeddings(self) -> EmbeddingMatrix:
        """Uncompressed SigLIP embeddings, for text and image queries, from color views if any."""
        return EmbeddingMatrix(
            self.entry_ids,
            self._blocks.read_siglip,
            partial(self._blocks.load_quantized_index, SIGLIP),
        )

    @cached_property
    def _size_table(self) -> np.ndarray:
        return self._blocks.size_table

    @cached_property
    def _part_table(self) -> np.ndarray:
        return self.repository.read_part_table()

    @cached_property
    def _part_embeddings(self) -> EmbeddingMatrix:
        part_ids = self._part_table[:, 0].astype(np.int64)
        return EmbeddingMatrix(part_ids, self._blocks.read_pooled)

    @cached_property
    def _projections(self) -> dict[str, PcaProjection]:
        return {
            name: projection
            for name, store in self.stores.items()
            if (projection := store.load_projection())
        }

    def get_vocabulary_similarities(self, vocabulary: np.ndarray) -> np.ndarray:
        """Return each shape's largest cosine similarity (N,) to the rows of `vocabulary` (T, C).

        The result is cached, so `vocabulary` must be the same in every call.
        """
        if self._vocabulary_similarities is None:
            block_count = len(self.entry_ids) // _VOCABULARY_BLOCK_ROWS + 1
            blocks = np.array_split(self.siglip_embeddings.array, block_count)
            self._vocabulary_similarities = np.concatenate(
                [(block @ vocabulary.T).max(axis=1) for block in blocks]
            )
        return self._vocabulary_similarities

    def is_encoded(self, entry_id: int) -> bool:
        """Return whether `entry_id` has embeddings. An update can store its thumbnail first."""
        return self.repository.is_encoded(entry_id)

    def find_rows(self, entry_ids: Sequence[int]) -> np.ndarray:
        """Return the row of each of `entry_ids`. Raises UserError if one is not in the index."""
        is_indexed = np.isin(entry_ids, self.entry_ids)
        if not is_indexed.all():
            raise create_missing_entry_error(entry_ids[int(is_indexed.argmin())])
        return np.searchsorted(self.entry_ids, entry_ids)

    def filter_rows(
        self,
        allowed_ids: Collection[int] | None,
        size_within: float | None = None,
        query_radius: float = 1,
        query_unit: float | None = None,
    ) -> np.ndarray:
        """Return the rows that are in `allowed_ids` and pass the size filter.

        A row's radius must be within a factor of 1 + `size_within` of `query_radius`, after
        conversion to `query_unit` if both files declare a unit. None disables either filter.
        """
        radii, units = self._size_table[:, 1:3].T
        radii = radii * np.nan_to_num(units / (query_unit or np.nan), nan=1)
        mask = compute_size_mask(radii, query_radius, size_within)
        if allowed_ids is not None:
            mask &= np.isin(self.entry_ids, list(allowed_ids))
        return np.flatnonzero(mask)

    def compress_embeddings(self, embeddings: Mapping[str, np.ndarray]) -> Codes:
        """Project one shape's `embeddings` to PCA codes. Both are keyed by encoder name.

        Each array (vectors, dimension) becomes (1, vectors, components). The codes are zero for an
        encoder that a concurrent update added after the shape was encoded.
        """
        return {
            name: to_unit_vectors(self._projections[name].compress(embeddings[name]))[None]
            if name in embeddings
            else self.stores[name].read_codes([_UNUSED_ENTRY_ID])
            for name in self.encoder_weights
        }

    def read_codes(self, rows: np.ndarray, encoder_names: Collection[str] | None = None) -> Codes:
        """Return the codes of `rows` for `encoder_names`, by default all weighted encoders."""
        entry_ids = self.entry_ids[rows].tolist()
        names = encoder_names or self.encoder_weights
        return {name: self.stores[name].read_codes(entry_ids) for name in names}

    def pool_codes(self, codes: Codes) -> np.ndarray:
        """Return `codes` as vectors (N, D) in the space of `pooled_embeddings`."""
        pooled = {name: mean_pool(array) for name, array in codes.items()}
        return concatenate_weighted(pooled, self.encoder_weights)

    def compute_distances(self, query: Codes, rows: np.ndarray) -> np.ndarray:
        """Return the distances (N,) from the one shape in `query` to `rows`, before re-ranking."""
        batch_distances = (
            ranking.compute_distances(query, self.read_codes(np.array(batch), query.keys()))
            for batch in batched(rows, SHORTLIST_SIZE, strict=False)
        )
        return np.concatenate([[], *batch_distances])

    def rank_rows(self, query: Codes, rows: np.ndarray, top: int) -> RankedRows:
        """Shortlist at least `top` of `rows`, and return them sorted by distance from `query`.

        The nearest `RERANK_SIZE` rows are re-ranked by diffusion.
        """
        if not self.encoder_weights:  # the first update has stored only previews
            return RankedRows(rows[:0], np.empty(0), np.empty(0))
        pooled_query = self.pool_codes(query)[0]
        rows = self.pooled_embeddings.select_shortlist(pooled_query, rows, max(top, SHORTLIST_SIZE))
        if len(rows := rows[self.pooled_embeddings.read_rows(rows).any(axis=1)]) == 0:
            return RankedRows(rows, np.empty(0), np.empty(0))  # no candidate is encoded yet
        initial_distances = self.compute_distances(query, rows)
        nearest = np.argsort(initial_distances, kind="stable")[:RERANK_SIZE]
        distances = initial_distances.copy()
        distances[nearest] = ranking.rerank_by_diffusion(
            initial_distances[nearest], self.read_codes(rows[nearest])
        )
        order = np.argsort(distances, kind="stable")
        return RankedRows(rows[order], distances[order], initial_distances[order])

    def find_nearest_parts(
        self,
        query: Codes,
        rows: np.ndarray,
        count: int,
        size_within: float | None = None,
        query_radius: float = 1,
        query_unit: float | None = None,
    ) -> list[PartMatch]:
        """Return the part nearest to `query` in each of up to `count` files in `rows`.

        The result is sorted by distance. `size_within`, `query_radius` and `query_unit` filter the
        parts by size, as in `filter_rows`.
        """
        part_ids, entry_ids, radii = self._part_table[:, :3].T
        entry_rows = np.searchsorted(self.entry_ids, entry_ids)
        units = self._size_table[entry_rows, 2]
        radii = radii * np.nan_to_num(units / (query_unit or np.nan), nan=1)
        mask = compute_size_mask(radii, query_radius, size_within) & np.isin(entry_rows, rows)
        if not mask.any():
            return []
        shortlist = self._part_embeddings.select_shortlist(
            self.pool_codes(query)[0], np.flatnonzero(mask), max(count, SHORTLIST_SIZE)
        )
        shortlist_ids = part_ids[shortlist].astype(np.int64).tolist()
        codes = {name: self.stores[name].read_codes(shortlist_ids) for name in query}
        distances = ranking.compute_distances(query, codes)
        matches: dict[int, PartMatch] = {}
        for index in np.argsort(distances, kind="stable"):
            part_row = shortlist[index]
            if (row := int(entry_rows[part_row])) not in matches and len(matches) < count:
                unit = float(np.nan_to_num(units[part_row]))
                matches[row] = PartMatch(
                    row,
                    self.repository.get_part_name(shortlist_ids[index]),
                    float(distances[index]),
                    convert_extents(self._part_table[part_row, 3:].tolist(), unit),
                )
        return list(matches.values())
