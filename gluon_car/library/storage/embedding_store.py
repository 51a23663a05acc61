"""The embedding tables of an index. Call everything but `refit_projections` in a transaction."""

import json
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

from gluon_car.base.errors import require
from gluon_car.library.storage import schema
from gluon_car.library.storage.compression import (
    COMPRESSION_CONFIGS,
    PcaProjection,
    mean_pool,
    quantize_to_int8,
    to_unit_vectors,
)
from gluon_car.library.storage.database import IndexDatabase

# The projection is fitted to this many shapes: those with the smallest content hashes. That is a
# uniform sample that depends only on the library's content, and not on the order of updates.
PCA_SAMPLE_SIZE = 1024
# Raw embeddings, from which a refit recomputes the codes, are kept for this many shapes.
MAX_RAW_SHAPES = 8192
# The fraction of the sample that may change before a refit, if every raw embedding is stored.
_MAX_SAMPLE_TURNOVER = 0.05
# Otherwise a refit encodes files again, so it waits until the sample's mean code moves this far.
_MAX_MEAN_CODE_DRIFT = 0.12
_HASH_PREFIX_LENGTH = 8
_BATCH_SIZE = 32  # shapes that are compressed together; their embeddings fit in the CPU's cache
# The entry ID of the row `stored` of an embedding table, which may be a part's.
_ENTRY_ID = f"max(stored.id, -stored.id / {schema.PART_ID_STRIDE})"


def get_embedding_stores(database: IndexDatabase) -> dict[str, EmbeddingStore]:
    """Return the stores by encoder name, in the order in which they were added.

    Raises UserError if the index has an encoder that this version does not support.
    """
    vector_counts = _get_vector_counts(database)
    unknown_names = sorted(vector_counts.keys() - COMPRESSION_CONFIGS.keys())
    require(
        not unknown_names,
        f"the index {database.directory} is from a newer gluon-car: "
        f"expected encoders among {list(COMPRESSION_CONFIGS)}, got {unknown_names}",
        "upgrade gluon-car to open it",
    )
    return {name: EmbeddingStore(database, name, count) for name, count in vector_counts.items()}


def add_embedding_store(database: IndexDatabase, encoder_name: str, vector_count: int) -> None:
    """Create empty tables for an encoder that outputs `vector_count` vectors per shape."""
    for statement in schema.build_encoder_statements(encoder_name):
        database.connection.execute(statement)
    vector_counts = _get_vector_counts(database) | {encoder_name: vector_count}
    database.set_setting("encoders", json.dumps(vector_counts))


def refit_projections(database: IndexDatabase) -> bool:
    """Refit the projections that need it, and return whether embeddings are now stale."""
    with database.open_transaction(write=True):
        stores = get_embedding_stores(database).values()
        for store in stores:
            store.refit_projection()
        return any(store.has_stale_embeddings() for store in stores)


def _get_vector_counts(database: IndexDatabase) -> dict[str, int]:
    return json.loads(database.get_setting("encoders") or "{}")


class EmbeddingStore:
    """One encoder's embeddings of entries and parts. A read returns zeros for an unknown ID."""

    def __init__(self, database: IndexDatabase, encoder_name: str, vector_count: int) -> None:
        self._database = database
        self._connection = database.connection
        self._encoder_name = encoder_name
        self._vector_count = vector_count
        self._config = COMPRESSION_CONFIGS[encoder_name]
        self._tables = [f"{encoder_name}_{suffix}" for suffix in schema.EMBEDDING_TABLE_SUFFIXES]
        self._raw_table, _, self._pooled_table = self._tables

    def load_projection(self) -> PcaProjection | None:
        """Return the fitted projection, or None if no shape has been encoded."""
        data = self._get_setting("basis")
        return None if data is None else PcaProjection.from_bytes(data)

    def has_projection(self) -> bool:
        query = "SELECT 1 FROM settings WHERE name = ?"
        return bool(self._database.fetch_value(query, f"{self._encoder_name}_basis"))

    def read_raw(self, entry_ids: Sequence[int]) -> np.ndarray:
        """Return the uncompressed embeddings of `entry_ids` as float16 (N, V, D)."""
        return self._read_table("raw", np.float16, entry_ids, self._vector_count)

    def read_codes(self, entry_ids: Sequence[int]) -> np.ndarray:
        """Return the compressed embeddings of `entry_ids` as unit vectors (N, V, K)."""
        return to_unit_vectors(self._read_table("codes", np.int8, entry_ids, self._vector_count))

    def read_pooled(self, entry_ids: Sequence[int]) -> np.ndarray:
        """Return the mean-pooled codes of `entry_ids` as unit vectors (N, K)."""
        return to_unit_vectors(self._read_table("summaries", np.int8, entry_ids, 1)[:, 0])

    def has_embeddings(self, entry_id: int) -> bool:
        query = f"SELECT 1 FROM {self._pooled_table} WHERE id = ?"
        return bool(self._database.fetch_value(query, entry_id))

    def has_stale_embeddings(self) -> bool:
        query = "SELECT 1 FROM stale_embeddings WHERE encoder = ?"
        return bool(self._database.fetch_value(query, self._encoder_name))

    def find_pending_ids(self) -> set[int]:
        """Return the IDs of the entries whose embeddings are absent or stale."""
        return set(
            self._list_values(
                f"SELECT id FROM entries WHERE id NOT IN (SELECT id FROM {self._pooled_table}) "
                "UNION ALL SELECT id FROM stale_embeddings WHERE encoder = ?",
                self._encoder_name,
            )
        )

    def write_embeddings(self, embeddings: Mapping[int, np.ndarray]) -> None:
        """Store `embeddings` (V, D) by entry or part ID, refitting the PCA as its sample grows."""
        projection = self.load_projection()
        for ids in batched(embeddings, _BATCH_SIZE, strict=False):
            raw = np.stack([embeddings[id_] for id_ in ids], dtype=np.float16)
            self._write_table("raw", ids, raw)
            if projection:
                self._write_codes(ids, projection.compress(raw))
        self._connection.executemany(
            "DELETE FROM stale_embeddings WHERE encoder = ? AND id = ?",
            [(self._encoder_name, entry_id) for entry_id in embeddings],
        )
        if not projection:
            self._fit_projection([id_ for id_ in embeddings if id_ > 0][:PCA_SAMPLE_SIZE])
        fitted_count = self._get_setting("basis_shapes")
        if fitted_count < PCA_SAMPLE_SIZE and len(self._select_sample()) >= min(
            2 * fitted_count, PCA_SAMPLE_SIZE
        ):
            self.refit_projection()
        self._discard_excess_raw()

    def copy_embeddings(self, source_id: int, target_id: int) -> None:
        """Replace the embeddings of `target_id` and its parts with those of `source_id`."""
        self.remove_embeddings(target_id)
        part_id_offset = schema.get_part_id(target_id, 0) - schema.get_part_id(source_id, 0)
        for table in self._tables:
            statement = (
                f"INSERT INTO {table} SELECT id + ?, data FROM {table} WHERE id BETWEEN ? AND ?"
            )
            self._connection.execute(statement, [target_id - source_id, source_id, source_id])
            self._connection.execute(
                statement, [part_id_offset, *schema.get_part_id_range(source_id)]
            )
        self._connection.execute(
            "INSERT INTO stale_embeddings SELECT encoder, ? FROM stale_embeddings "
            "WHERE encoder = ? AND id = ?",
            [target_id, self._encoder_name, source_id],
        )

    def remove_embeddings(self, entry_id: int) -> None:
        """Delete the embeddings of `entry_id` and of its parts."""
        for table in self._tables:
            self._connection.execute(f"DELETE FROM {table} WHERE id = ?", [entry_id])
        self._connection.execute(
            "DELETE FROM stale_embeddings WHERE encoder = ? AND id = ?",
            [self._encoder_name, entry_id],
        )
        self.remove_part_embeddings(entry_id)

    def remove_part_embeddings(self, entry_id: int) -> None:
        for table in self._tables:
            statement = f"DELETE FROM {table} WHERE id BETWEEN ? AND ?"
            self._connection.execute(statement, schema.get_part_id_range(entry_id))

    def clear(self) -> None:
        """Delete every embedding and the projection."""
        for table in self._tables:
            self._connection.execute(f"DELETE FROM {table}")
        self._connection.execute(
            "DELETE FROM stale_embeddings WHERE encoder = ?", [self._encoder_name]
        )
        self._connection.execute(
            "DELETE FROM settings WHERE name GLOB ?", [f"{self._encoder_name}_basis*"]
        )

    def refit_projection(self) -> None:
        """Refit the PCA projection if the current sample has diverged from the fitted sample.

        Entries without raw embeddings become stale; see `find_pending_ids`. If the sample has such
        entries, call this method again after they are encoded.
        """
        sample = self._select_sample()
        if not sample:
            return
        fitted_hashes = set(json.loads(self._get_setting("basis_sample") or "[]"))
        sample_hashes = {sha256[:_HASH_PREFIX_LENGTH] for sha256 in sample}
        if len(fitted_hashes ^ sample_hashes) <= 2 * _MAX_SAMPLE_TURNOVER * len(sample):
            return
        sample_ids = list(sample.values())
        if self._find_ids_without_raw(limit=1):
            if self._measure_drift(sample_ids) <= _MAX_MEAN_CODE_DRIFT:
                return
            if sample_ids_without_raw := set(self._find_ids_without_raw()).intersection(sample_ids):
                self._mark_stale(sorted(sample_ids_without_raw))
                return
        self._fit_projection(sample_ids)
        self._set_setting("basis_sample", json.dumps(sorted(sample_hashes)))

    def _select_sample(self) -> dict[str, int]:
        """Return an encoded entry's ID for each of the smallest content hashes.

        A missing file cannot be encoded again, so it qualifies only with its raw embeddings.
        """
        query = (
            "SELECT sha256, min(id) FROM entries"
            f" WHERE +id IN (SELECT id FROM {self._pooled_table})"  # `+` keeps the hash order
            f" AND (missing IS NULL OR +id IN (SELECT id FROM {self._raw_table}))"
            " GROUP BY sha256 ORDER BY sha256 LIMIT ?"
        )
        return dict(self._connection.execute(query, [PCA_SAMPLE_SIZE]))

    def _measure_drift(self, sample_ids: list[int]) -> float:
        """Return the distance between the mean codes of `sample_ids` and of the fitted sample."""
        if data := self._get_setting("basis_mean_code"):
            fitted_mean = np.frombuffer(data, "<f4")
        else:  # earlier versions fitted the projection to the first shapes
            query = f"SELECT id FROM {self._pooled_table} WHERE id > 0 ORDER BY id LIMIT ?"
            fitted_mean = self._compute_mean_code(self._list_values(query, PCA_SAMPLE_SIZE))
            self._set_setting("basis_mean_code", fitted_mean.tobytes())
        return float(np.linalg.norm(self._compute_mean_code(sample_ids) - fitted_mean))

    def _compute_mean_code(self, entry_ids: list[int]) -> np.ndarray:
        return self.read_codes(entry_ids).mean(axis=(0, 1)).astype("<f4")

    def _fit_projection(self, sample_ids: list[int]) -> None:
        """Fit the projection to the raw embeddings of `sample_ids`, and recompute every code."""
        previous = self.load_projection()
        projection = PcaProjection.fit(self.read_raw(sample_ids), self._config)
        if not previous or projection.arrays:  # the identity leaves the codes unchanged
            raw_ids = self._list_values(f"SELECT id FROM {self._raw_table}")
            for batch in batched(raw_ids, _BATCH_SIZE, strict=False):
                self._write_codes(batch, projection.compress(self.read_raw(batch)))
        if previous and projection.arrays:
            # These codes are approximate, but keep their shapes searchable until they are replaced.
            ids_without_raw = self._find_ids_without_raw()
            for batch in batched(ids_without_raw, _BATCH_SIZE, strict=False):
                codes = projection.compress(previous.reconstruct(self.read_codes(batch)))
                self._write_codes(batch, codes)
            self._mark_stale(ids_without_raw)
        self._set_setting("basis", projection.to_bytes())
        self._set_setting("basis_shapes", len(sample_ids))
        self._set_setting("basis_mean_code", self._compute_mean_code(sample_ids).tobytes())

    def _discard_excess_raw(self) -> None:
        """Keep the raw embeddings of only the `MAX_RAW_SHAPES` smallest content hashes."""
        if self._config.keeps_raw:
            return
        query = "SELECT DISTINCT sha256 FROM entries ORDER BY sha256 LIMIT 1 OFFSET ?"
        if not (max_sha256 := self._database.fetch_value(query, MAX_RAW_SHAPES)):
            return
        if not self._find_ids_without_raw(limit=1):
            self.refit_projection()  # the last refit that needs no encoding
        self._connection.execute(
            f"DELETE FROM {self._raw_table} AS stored "
            f"WHERE (SELECT sha256 FROM entries WHERE id = {_ENTRY_ID}) > ?",
            [max_sha256],
        )

    def _find_ids_without_raw(self, limit: int = -1) -> list[int]:
        return self._list_values(
            f"SELECT id FROM {self._pooled_table} "
            f"WHERE id NOT IN (SELECT id FROM {self._raw_table}) LIMIT ?",
            limit,
        )

    def _mark_stale(self, ids: list[int]) -> None:
        rows = [(self._encoder_name, id_) for id_ in ids if id_ > 0]  # parts follow their entry
        self._connection.executemany("INSERT OR IGNORE INTO stale_embeddings VALUES (?, ?)", rows)

    def _get_setting(self, suffix: str) -> Any:
        return self._database.get_setting(f"{self._encoder_name}_{suffix}")

    def _set_setting(self, suffix: str, value: object) -> None:
        self._database.set_setting(f"{self._encoder_name}_{suffix}", value)

    def _list_values(self, query: str, *parameters: object) -> list[int]:
        return [value for (value,) in self._connection.execute(query, parameters)]

    def _write_codes(self, ids: Sequence[int], codes: np.ndarray) -> None:
        self._write_table("codes", ids, codes)
        self._write_table("summaries", ids, quantize_to_int8(mean_pool(codes)))

    def _write_table(self, suffix: str, ids: Sequence[int], arrays: np.ndarray) -> None:
        table = f"{self._encoder_name}_{suffix}"
        rows = ((id_, array.tobytes()) for id_, array in zip(ids, arrays, strict=True))
        self._connection.executemany(f"REPLACE INTO {table} VALUES (?, ?)", rows)

    def _read_table(
        self, suffix: str, dtype: type, entry_ids: Sequence[int], vector_count: int
    ) -> np.ndarray:
        table = f"{self._encoder_name}_{suffix}"
        blob_size = self._database.fetch_value(f"SELECT length(data) FROM {table} LIMIT 1") or 0
        query = f"SELECT (SELECT data FROM {table} WHERE id = value) FROM json_each(?)"
        rows = self._connection.execute(query, [json.dumps(list(entry_ids))])
        data = b"".join(blob or bytes(blob_size) for (blob,) in rows)
        dimension = blob_size // np.dtype(dtype).itemsize // vector_count
        return np.frombuffer(data, dtype).reshape(len(entry_ids), vector_count, dimension)
