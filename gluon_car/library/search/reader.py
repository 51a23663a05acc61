"""Read access to an index: its latest snapshot, and its lazily loaded encoders."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gluon_car.base.errors import require
from gluon_car.base.messages import Command
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.encoders.base import Encoder, EncoderInput
from gluon_car.encoders.siglip import SiglipEncoder
from gluon_car.library.constants import IMAGENET
from gluon_car.library.indexing.encoder_registry import open_encoder, open_siglip
from gluon_car.library.indexing.up_axis_priors import load_up_axis_prior
from gluon_car.library.search.snapshot import Snapshot
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import get_embedding_stores
from gluon_car.library.storage.migrations import VERSION_1_PRECISION
from gluon_car.library.storage.schema import VERIFIED_SETTING
from gluon_car.shapes import read_shape
from gluon_car.shapes.loader import wrap_file_errors


class IndexReader:
    """The shared state of all queries on one index. `isolated` is as in `Index`."""

    def __init__(self, directory: Path, isolated: bool) -> None:
        self._isolated = isolated
        self._database = IndexDatabase(directory)
        self._snapshot: Snapshot | None = None
        self._encoders: dict[str, Encoder] = {}
        self._encoder_lock = threading.Lock()

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def open_snapshot(self) -> Iterator[Snapshot]:
        """Yield the latest snapshot inside a read transaction.

        The transaction blocks other threads and updates, so do not run an encoder inside it.
        """
        with self._database.open_transaction():
            if not self._snapshot or self._snapshot.revision != self._database.revision:
                self._snapshot = Snapshot(self._database)
            yield self._snapshot

    def is_empty(self) -> bool:
        with self.open_snapshot() as snapshot:
            return not len(snapshot.entry_ids)

    def open_siglip(self) -> SiglipEncoder:
        return self._validate_precision(open_siglip(self._database))

    def open_encoders(self) -> dict[str, Encoder]:
        """Return the encoders that contribute to shape similarity, by name."""
        with self.open_snapshot() as snapshot:
            names = list(snapshot.encoder_weights)
        with self._encoder_lock:
            for name in set(names) - self._encoders.keys():
                self._encoders[name] = open_encoder(self._database, name)
        if names:
            self._validate_precision(self._encoders[names[0]])
        return {name: self._encoders[name] for name in names}

    def read_encoder_input(self, path: Path) -> EncoderInput:
        """Read the shape at `path`, with the preprocessing settings of the indexed shapes."""
        with self.open_snapshot() as snapshot:
            use_surfels = snapshot.use_surfels
        shape = self.read_file(read_shape, path)
        return EncoderInput(shape, load_up_axis_prior(self._database, path), use_surfels)

    def read_file[T](self, read: Callable[[Path], T], path: Path) -> T:
        """Return `read(path)`, run in a subprocess if isolated. Raises BadFileError on failure."""
        with wrap_file_errors(path):
            return run_in_subprocess(read, path) if self._isolated else read(path)

    def _validate_precision[E: Encoder](self, encoder: E) -> E:
        """Return `encoder`, after checking that its precision is compatible with the index.

        Raises UserError if the index has unverified int8 embeddings and `encoder` does not use
        int8.
        """
        database = self._database
        with database.open_transaction():
            if database.get_setting(VERIFIED_SETTING):
                return encoder
            is_default_index = IMAGENET in get_embedding_stores(database)
            precision = database.get_setting("precision") or (
                is_default_index and VERSION_1_PRECISION
            )
            library = database.get_library()
        require(
            precision != "int8" or encoder.precision == "int8",
            f"the index {database.directory} has unverified int8 embeddings from an earlier "
            "version, and int8 is wrong on this machine: its results do not match float32",
            t"verify and repair it with {Command('index', library, '--out', database.directory)}",
        )
        return encoder
