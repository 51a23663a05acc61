"""The vectors that a search scans, and the memory-mapped files that cache them in a large index.

A block is a range of entry IDs. The table `search_blocks` names the files of each block that is up
to date, so a stale, absent or corrupt file only costs the time to read that block's rows.
"""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from gluon_car.base.atomic_write import replace_atomically
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.library.constants import SIGLIP
from gluon_car.library.storage import schema
from gluon_car.library.storage.compression import compute_encoder_weights, to_unit_vectors
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import get_embedding_stores
from gluon_car.library.storage.entry_repository import EntryRepository
from gluon_car.library.storage.faiss_index import QuantizedIndex, quantize_vectors

# Up to this many shapes, the float32 vectors are read from the database and scanned exactly.
MAX_EXACT_SEARCH_SHAPES = 50_000
POOLED, SIZES = "pooled", "sizes"  # with `SIGLIP`, the kinds of file that a block has
_DIRECTORY_NAME = "search-blocks"


def is_quantized(shape_count: int) -> bool:
    """Return whether an index of `shape_count` shapes is scanned through FAISS."""
    return shape_count > MAX_EXACT_SEARCH_SHAPES and bool(find_spec("faiss"))


def concatenate_weighted(
    pooled: Mapping[str, np.ndarray], weights: Mapping[str, float]
) -> np.ndarray:
    """Concatenate the `pooled` vectors (shapes, dimension) of each encoder, and L2-normalize them.

    Each encoder's vectors are scaled by the square root of its value in `weights`, so an inner
    product is the weighted sum of the encoders' inner products.
    """
    blocks = [pooled[name] * weight**0.5 for name, weight in weights.items()]
    return to_unit_vectors(np.concatenate(blocks, axis=1))


def write_search_blocks(database: IndexDatabase) -> None:
    """Update the search block files of `database`. The caller must hold the directory's lock."""
    with database.open_transaction():
        blocks = SearchBlocks(database)
    blocks.write_files()


class SearchBlocks:
    """Reads and writes the search arrays of one index revision. Read inside a transaction."""

    def __init__(self, database: IndexDatabase) -> None:
        self._database = database
        self._repository = EntryRepository(database)
        self._stores = get_embedding_stores(database)
        self._directory = database.directory / _DIRECTORY_NAME

    @cached_property
    def encoder_weights(self) -> dict[str, float]:
        """The weights of the encoders that contribute to shape similarity and have embeddings."""
        return compute_encoder_weights(self._encoded_names)

    @cached_property
    def size_table(self) -> np.ndarray:
        """The size table (N, 7) of all entries, as from `EntryRepository.read_size_table`."""
        if not self._tokens:
            return self._repository.read_size_table()
        return np.concatenate([self._load_size_table(block_id) for block_id in self._block_ids])

    def read_pooled(self, ids: list[int]) -> np.ndarray:
        """Return the pooled unit vectors (len(ids), dimension) of the entries or parts `ids`.

        Their inner products approximate the combined Chamfer similarity.
        """
        if not self.encoder_weights:
            return np.zeros((len(ids), 0), np.float32)
        pooled = {name: self._stores[name].read_pooled(ids) for name in self.encoder_weights}
        return concatenate_weighted(pooled, self.encoder_weights)

    def read_siglip(self, entry_ids: list[int]) -> np.ndarray:
        """Return the raw SigLIP embeddings (N, D) of `entry_ids`, from color views if stored."""
        vectors = to_unit_vectors(self._stores[SIGLIP].read_raw(entry_ids)[:, 0])
        for index, color_embedding in self._repository.read_color_embeddings(entry_ids).items():
            vectors[index] = to_unit_vectors(color_embedding)
        return vectors

    def load_quantized_index(self, kind: str) -> QuantizedIndex:
        """Return the index of all entries' vectors of `kind`, which is `POOLED` or `SIGLIP`."""
        entry_ids = self.size_table[:, 0].astype(np.int64)
        first_rows = np.flatnonzero(np.diff(entry_ids >> schema.BLOCK_ID_BITS)) + 1
        blocks = []
        for block_entry_ids in np.split(entry_ids, first_rows):
            data = self._load_file(int(block_entry_ids[0]) >> schema.BLOCK_ID_BITS, kind)
            if data is None:
                data = quantize_vectors(self._vector_readers[kind](block_entry_ids.tolist()))
            blocks.append((len(block_entry_ids), data))
        return QuantizedIndex(blocks)

    def write_files(self) -> None:
        """Write the changed blocks, and delete unused files. Call outside a transaction."""
        with self._database.open_transaction():
            is_large = is_quantized(self._repository.count_entries())
            block_ids, kinds = self._block_ids if is_large else (), [SIZES, *self._vector_readers]
        used_paths = set()
        for block_id in block_ids:
            with self._database.open_transaction(write=True):
                if any(self._load_file(block_id, kind) is None for kind in kinds):
                    self._write_block(block_id)
                if token := self._tokens.get(block_id):
                    used_paths |= {self._get_path(token, kind) for kind in kinds}
        for path in set(self._directory.glob("*")) - used_paths:
            with suppress(OSError):  # Windows does not delete a file that a search has mapped
                path.unlink()

    @cached_property
    def _encoded_names(self) -> list[str]:
        return [name for name, store in self._stores.items() if store.has_projection()]

    @property
    def _vector_readers(self) -> dict[str, Callable[[list[int]], np.ndarray]]:
        kinds = {POOLED: bool(self._encoded_names), SIGLIP: SIGLIP in self._encoded_names}
        readers = {POOLED: self.read_pooled, SIGLIP: self.read_siglip}
        return {kind: reader for kind, reader in readers.items() if kinds[kind]}

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return dict(self._database.connection.execute("SELECT id, token FROM search_blocks"))

    @property
    def _block_ids(self) -> range:
        max_entry_id = self._database.fetch_value("SELECT max(id) FROM entries") or 0
        return range((max_entry_id >> schema.BLOCK_ID_BITS) + 1)

    def _load_size_table(self, block_id: int) -> np.ndarray:
        sizes = self._load_file(block_id, SIZES)
        return self._read_size_table(block_id) if sizes is None else sizes

    def _read_size_table(self, block_id: int) -> np.ndarray:
        first_id, id_count = block_id << schema.BLOCK_ID_BITS, 1 << schema.BLOCK_ID_BITS
        return self._repository.read_size_table(first_id, first_id + id_count - 1)

    def _load_file(self, block_id: int, kind: str) -> np.ndarray | None:
        if token := self._tokens.get(block_id):
            with suppress(OSError, ValueError, EOFError):
                return np.asarray(np.load(self._get_path(token, kind), mmap_mode="r"))
        return None

    def _write_block(self, block_id: int) -> None:
        sizes, token = self._read_size_table(block_id), secrets.token_hex(8)
        if not (entry_ids := sizes[:, 0].astype(np.int64).tolist()):
            return
        self._directory.mkdir(exist_ok=True)
        for kind in (SIZES, *self._vector_readers):
            array = (
                sizes if kind == SIZES else quantize_vectors(self._vector_readers[kind](entry_ids))
            )
            with replace_atomically(self._get_path(token, kind)) as path, path.open("wb") as file:
                np.save(file, array)
        self._database.connection.execute(
            "REPLACE INTO search_blocks VALUES (?, ?)", [block_id, token]
        )
        self._tokens[block_id] = token

    def _get_path(self, token: str, kind: str) -> Path:
        weights_key = compute_fingerprint(list(self.encoder_weights.items()))[:8]
        return self._directory / f"{token}-{weights_key}-{kind}.npy"
