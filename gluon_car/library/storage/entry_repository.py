"""Read access to the entries, previews and parts of an index, and to its unindexed files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gluon_car.base.errors import BadFileError, UserError
from gluon_car.geometry.moments import MOMENT_INVARIANTS_VERSION
from gluon_car.library.storage import schema
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import get_embedding_stores
from gluon_car.library.storage.migrations import (
    VERSION_1_SURFACE_POINTS,
    VERSION_1_UPRIGHT_ROTATION,
)
from gluon_car.library.types import Entry

# The last three columns are JSON. Moment invariants of another version are read as null.
_ENTRY_COLUMNS = f"""id, name, sha256, radius, unit, faces, missing IS NOT NULL,
    extent_x, extent_y, extent_z, stamp, size,
    CASE profile_version WHEN {MOMENT_INVARIANTS_VERSION} THEN profile ELSE 'null' END"""
_EXTENT_COLUMNS = ", ".join(
    f"coalesce(extent_{axis}, json_extract(size, '$[{index}]'))" for index, axis in enumerate("xyz")
)


def create_missing_entry_error(entry_id: int) -> UserError:
    return UserError(f"the shape with entry ID {entry_id} is no longer in the index")


class EntryRepository:
    """Reads the entries, previews and parts in `database`. Call every method inside a transaction.

    A method that takes entry IDs raises UserError if one of them is not in the index.
    """

    def __init__(self, database: IndexDatabase) -> None:
        self._database = database
        self._connection = database.connection

    def count_entries(self) -> int:
        return self._database.fetch_value("SELECT count(*) FROM entries")

    def count_missing_entries(self) -> int:
        return self._database.fetch_value("SELECT count(*) FROM entries WHERE missing IS NOT NULL")

    def list_entries(self, entry_ids: Sequence[int] | None = None) -> list[Entry]:
        """Return the entries with `entry_ids`, in that order; if it is None, all, sorted by ID."""
        query, parameters = f"SELECT {_ENTRY_COLUMNS} FROM entries", []
        if entry_ids is not None:
            query += " WHERE id IN (SELECT value FROM json_each(?))"
            parameters = [json.dumps(list(entry_ids))]
        rows = self._connection.execute(query, parameters).fetchall()
        # Parsing all rows as one JSON document is several times faster than one call per row.
        json_rows = ",".join(f"[{row[-3]},{row[-2]},{row[-1]}]" for row in rows)
        entries = {}
        for row, json_values in zip(rows, json.loads(f"[{json_rows}]"), strict=True):
            entry_id, encoded_name, sha256, radius, unit, face_count, is_missing, *extents = row[
                :-3
            ]
            stat_signature, size, invariants = json_values
            entries[entry_id] = Entry(
                entry_id,
                os.fsdecode(encoded_name),
                sha256,
                stat_signature,
                size,
                radius,
                unit,
                face_count,
                invariants,
                None if extents[0] is None else extents,
                bool(is_missing),
            )
        if missing_ids := set(entry_ids or ()).difference(entries):
            raise create_missing_entry_error(min(missing_ids))
        ordered_ids = sorted(entries) if entry_ids is None else entry_ids
        return [entries[entry_id] for entry_id in ordered_ids]

    def find_entry_by_content(self, sha256: str, reader_key: str) -> Entry | None:
        """Return an encoded entry with the content hash `sha256` and `reader_key`, or None."""
        query = "SELECT id FROM entries WHERE sha256 = ? AND reading = ?"
        for (entry_id,) in self._connection.execute(query, [sha256, reader_key]).fetchall():
            if self.is_encoded(entry_id):
                return self.list_entries([entry_id])[0]
        return None

    def is_encoded(self, entry_id: int) -> bool:
        """Return whether the index's first encoder has embeddings of `entry_id`."""
        store = next(iter(get_embedding_stores(self._database).values()), None)
        return bool(store and store.has_embeddings(entry_id))

    def read_size_table(self, min_id: int = 0, max_id: int = 1 << 62) -> np.ndarray:
        """Return a row (7,) for each entry from `min_id` to `max_id`, sorted by ID.

        It has the ID, the radius, the unit or NaN, the three extents in file units, and 1 if the
        file is missing.
        """
        query = (
            f"SELECT id, radius, unit, {_EXTENT_COLUMNS}, missing IS NOT NULL FROM entries "
            "WHERE id BETWEEN ? AND ? ORDER BY id"
        )
        rows = self._connection.execute(query, [min_id, max_id]).fetchall()
        return np.array(rows, np.float64).reshape(-1, 7)

    def read_part_table(self) -> np.ndarray:
        """Return a row (6,) for each part: its ID, entry ID, radius and extents in file units."""
        query = "SELECT id, entry_id, radius, extent_x, extent_y, extent_z FROM parts ORDER BY id"
        return np.array(self._connection.execute(query).fetchall(), np.float64).reshape(-1, 6)

    def get_part_name(self, part_id: int) -> str:
        return self._database.fetch_value("SELECT name FROM parts WHERE id = ?", part_id)

    def list_part_names(self, entry_id: int) -> list[str]:
        """Return the names of the distinct objects in the file of `entry_id`, in file order."""
        query = "SELECT name FROM parts WHERE id BETWEEN ? AND ? ORDER BY id DESC"
        return [
            row[0] for row in self._connection.execute(query, schema.get_part_id_range(entry_id))
        ]

    def read_color_embeddings(self, entry_ids: Sequence[int]) -> dict[int, np.ndarray]:
        """Map the index in `entry_ids` of each colored shape to its float16 SigLIP embedding."""
        query = (
            "SELECT key, data FROM json_each(?) CROSS JOIN color_embeddings "
            "ON color_embeddings.id = value"
        )
        rows = self._connection.execute(query, [json.dumps(list(entry_ids))])
        return {index: np.frombuffer(data, np.float16) for index, data in rows}

    def get_thumbnail(self, entry_id: int) -> bytes:
        return self._read_preview_column("thumbnail", entry_id)

    def get_upright_rotations(self, entry_ids: Sequence[int]) -> np.ndarray:
        """Return the rotations (N, 3, 3) from the file axes of `entry_ids` to their +Z-up poses."""
        data = b"".join(
            self._read_preview_column("upright", entry_id) or VERSION_1_UPRIGHT_ROTATION
            for entry_id in entry_ids
        )
        return np.frombuffer(data, "<f4").reshape(-1, 3, 3)

    def get_surface_points(self, entry_id: int) -> np.ndarray:
        """Return int8 points (P, 3) on the surface of `entry_id`. P is 0 if none are stored."""
        data = self._read_preview_column("points", entry_id) or VERSION_1_SURFACE_POINTS
        return np.frombuffer(data, np.int8).reshape(-1, 3)

    def list_skipped_files(self, library: Path) -> list[BadFileError]:
        rows = self._connection.execute("SELECT name, cause FROM skipped ORDER BY name")
        return [
            BadFileError(library / os.fsdecode(name), cause.decode(errors="replace"))
            for name, cause in rows
        ]

    def list_unsupported_names(self) -> list[str]:
        """Return the paths, relative to the library, of the files in unsupported formats."""
        rows = self._connection.execute("SELECT name FROM unsupported ORDER BY name")
        return [os.fsdecode(name) for (name,) in rows]

    def _read_preview_column(self, column: str, entry_id: int) -> bytes:
        query = f"SELECT {column} FROM previews WHERE id = ?"
        if not (row := self._connection.execute(query, [entry_id]).fetchone()):
            raise create_missing_entry_error(entry_id)
        return row[0]
