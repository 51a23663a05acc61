"""Write access to an index's entries, previews, parts, and skipped and unsupported file lists."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.errors import BadFileError
from gluon_car.geometry.moments import MOMENT_INVARIANTS_VERSION
from gluon_car.library.storage import schema
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import get_embedding_stores
from gluon_car.library.storage.entry_repository import EntryRepository
from gluon_car.library.storage.name_index import NameIndex
from gluon_car.library.types import PartFeatures, ShapeFeatures, SourceFile

_SOURCE_COLUMNS = "name, sha256, stamp, reading, missing"
_GEOMETRY_COLUMNS = (
    "size, radius, unit, faces, profile, profile_version, extent_x, extent_y, extent_z, "
    "dependencies"
)


class IndexedFile(NamedTuple):
    """The fields of an entry that change detection compares with its file."""

    id: int
    source: SourceFile
    dependencies: dict[str, list[int] | None]  # as in `ShapeFeatures`
    is_complete: bool  # False if an older version stored it, without extents
    missing_directory: str | None  # the unavailable directory that contains it; "" is the library


class EntryWriter:
    """Writes entries, previews, parts and embeddings. Call every method inside a transaction."""

    def __init__(self, database: IndexDatabase) -> None:
        self._database = database
        self._connection = database.connection
        self._repository = EntryRepository(database)
        self._names = NameIndex(database)

    def prepare_name_index(self) -> None:
        """Create or rebuild the table of names if it is not current. Call before other writes."""
        if self._names.is_current():
            return
        part_names = defaultdict(list)
        query = "SELECT entry_id, name FROM parts ORDER BY id DESC"
        for entry_id, name in self._connection.execute(query):
            part_names[entry_id].append(name)
        self._names.rebuild_if_outdated(part_names)

    def get_indexed_files(self, names: Collection[str] | None = None) -> dict[str, IndexedFile]:
        """Return a mapping from library-relative path to `IndexedFile`, for the paths in `names`.

        If `names` is None, every entry is returned. Paths that are not indexed are omitted.
        """
        query = f"SELECT id, extent_x IS NOT NULL, {_SOURCE_COLUMNS}, dependencies FROM entries"
        if names is None:
            rows = self._connection.execute(query).fetchall()
        else:
            query += " WHERE name = ?"
            rows = [
                row
                for name in names
                for row in self._connection.execute(query, [os.fsencode(name)])
            ]
        # Parsing all rows as one JSON document is several times faster than one call per row.
        stat_signatures = json.loads(f"[{','.join(row[4] for row in rows)}]")
        files = {}
        for row, stat_signature in zip(rows, stat_signatures, strict=True):
            entry_id, is_complete, encoded_name, sha256, _, reader_key, missing, dependencies = row
            name = os.fsdecode(encoded_name)
            files[name] = IndexedFile(
                entry_id,
                SourceFile(name, sha256, stat_signature, reader_key),
                json.loads(dependencies) if dependencies else {},
                bool(is_complete),
                None if missing is None else os.fsdecode(missing),
            )
        return files

    def get_dependencies(self) -> dict[str, dict[str, list[int] | None]]:
        """Return {entry name: {dependency path: stat signature or None}}, for present files."""
        query = (
            "SELECT name, dependencies FROM entries WHERE dependencies NOTNULL AND missing ISNULL"
        )
        return {
            os.fsdecode(name): json.loads(data) for name, data in self._connection.execute(query)
        }

    def upsert_shapes(self, shapes: Sequence[tuple[SourceFile, ShapeFeatures]]) -> None:
        """Insert or update an entry for each (source file, features) pair in `shapes`.

        An existing entry keeps its ID, and its embeddings from encoders that are not in the
        features.
        """
        stores = get_embedding_stores(self._database)
        embeddings: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for source, features in shapes:
            geometry_values = (
                json.dumps(features.size),
                features.radius,
                features.unit,
                features.face_count,
                json.dumps(features.moment_invariants),
                MOMENT_INVARIANTS_VERSION,
                *features.file_extents,
                json.dumps(features.dependencies) if features.dependencies else None,
            )
            entry_id = self._upsert_entry(source, geometry_values)
            rotation = features.upright_rotation.astype("<f4").tobytes()
            self._connection.execute(
                "REPLACE INTO previews VALUES (?, ?, ?, ?)",
                [entry_id, features.thumbnail, rotation, features.surface_points.tobytes()],
            )
            for encoder_name, array in features.embeddings.items():
                embeddings[encoder_name][entry_id] = array
            if features.color_embedding is not None:
                data = features.color_embedding.astype(np.float16).tobytes()
                self._connection.execute(
                    "REPLACE INTO color_embeddings VALUES (?, ?)", [entry_id, data]
                )
            else:
                self._connection.execute("DELETE FROM color_embeddings WHERE id = ?", [entry_id])
            if features.parts is not None:
                if self._remove_parts(entry_id):
                    for store in stores.values():
                        store.remove_part_embeddings(entry_id)
                for part_index, part in enumerate(features.parts):
                    part_id = schema.get_part_id(entry_id, part_index)
                    self._insert_part(part_id, entry_id, part)
                    for encoder_name, array in part.embeddings.items():
                        embeddings[encoder_name][part_id] = array
            self._update_names(entry_id, source.name)
        for encoder_name, arrays in embeddings.items():
            stores[encoder_name].write_embeddings(arrays)

    def reuse_all_features(self, sources: Mapping[str, SourceFile]) -> dict[str, SourceFile]:
        """Apply `reuse_features` to `sources`, by name, and return those that it did not store.

        Content that has moved from one of these names to another is found in any order.
        """
        overwritten = self.get_indexed_files(sources)
        new_hashes = {source.sha256 for source in sources.values()}
        backups = {
            f"/{name}": file.source._replace(name=f"/{name}")  # no file has an absolute name
            for name, file in overwritten.items()
            if sources[name].sha256 != file.source.sha256 in new_hashes
        }
        for backup in backups.values():
            self.reuse_features(backup)
        unmatched = {name: s for name, s in sources.items() if not self.reuse_features(s)}
        self.remove_entries([file.id for file in self.get_indexed_files(backups).values()])
        return unmatched

    def reuse_features(self, source: SourceFile) -> bool:
        """Store `source` with the features of an entry that has its content hash and reader key.

        Returns False, and stores nothing, if there is no such entry.
        """
        row = self._connection.execute(
            f"SELECT id, {_GEOMETRY_COLUMNS} FROM entries "
            "WHERE sha256 = ? AND reading = ? AND extent_x IS NOT NULL ORDER BY name != ?",
            [source.sha256, source.reader_key, os.fsencode(source.name)],
        ).fetchone()
        if not row:
            return False
        original_id, entry_id = row[0], self._upsert_entry(source, row[1:])
        if entry_id == original_id:
            return True
        self._connection.execute(
            "REPLACE INTO previews SELECT ?, thumbnail, upright, points FROM previews WHERE id = ?",
            [entry_id, original_id],
        )
        self._connection.execute("DELETE FROM color_embeddings WHERE id = ?", [entry_id])
        self._connection.execute(
            "INSERT INTO color_embeddings SELECT ?, data FROM color_embeddings WHERE id = ?",
            [entry_id, original_id],
        )
        self._remove_parts(entry_id)
        id_offset = schema.get_part_id(entry_id, 0) - schema.get_part_id(original_id, 0)
        self._connection.execute(
            "INSERT INTO parts SELECT id + ?, ?, name, radius, extent_x, extent_y, extent_z "
            "FROM parts WHERE id BETWEEN ? AND ?",
            [id_offset, entry_id, *schema.get_part_id_range(original_id)],
        )
        for store in get_embedding_stores(self._database).values():
            store.copy_embeddings(original_id, entry_id)
        self._update_names(entry_id, source.name)
        return True

    def rename_entries(self, new_names: Mapping[int, str]) -> None:
        """Rename entries by `new_names`, which maps entry IDs to paths that no entry has yet."""
        for entry_id, name in new_names.items():
            self._connection.execute(
                "UPDATE entries SET name = ?, missing = NULL WHERE id = ?",
                [os.fsencode(name), entry_id],
            )
            self._update_names(entry_id, name)

    def set_missing_directories(self, directories: Mapping[int, str | None]) -> None:
        """Store `directories`, which maps entry IDs to their files' unavailable directories.

        A value of None marks the file as present.
        """
        rows = (
            (None if directory is None else os.fsencode(directory), entry_id)
            for entry_id, directory in directories.items()
        )
        self._connection.executemany("UPDATE entries SET missing = ? WHERE id = ?", rows)

    def remove_entries(self, entry_ids: Iterable[int]) -> None:
        """Delete the entries `entry_ids`, with their previews, parts, names and embeddings."""
        stores = get_embedding_stores(self._database).values()
        for entry_id in entry_ids:
            for table in ("entries", "previews", "color_embeddings"):
                self._connection.execute(f"DELETE FROM {table} WHERE id = ?", [entry_id])
            self._remove_parts(entry_id)
            self._names.remove_names(entry_id)
            for store in stores:
                store.remove_embeddings(entry_id)

    def remove_unreadable_entries(self, entry_ids: Mapping[str, int]) -> None:
        """Delete the entries in `entry_ids`, a mapping from library-relative path to entry ID.

        Each ID is saved in the `skipped` table, and is reused when its file becomes readable again.
        """
        self.remove_entries(entry_ids.values())
        rows = ((entry_id, os.fsencode(name)) for name, entry_id in entry_ids.items())
        self._connection.executemany("UPDATE skipped SET entry_id = ? WHERE name = ?", rows)

    def record_skipped_files(
        self, library: Path, errors: Sequence[BadFileError], *, remove_others: bool
    ) -> None:
        """Store `errors` in the `skipped` table, by path relative to `library`.

        With `remove_others`, the rows of all other files are deleted.
        """
        causes = {}
        for error in errors:
            name = Path(os.path.relpath(error.name, library)).as_posix()
            causes[os.fsencode(name)] = error.cause.encode(errors="replace")
        stored_causes = dict(self._connection.execute("SELECT name, cause FROM skipped"))
        self._connection.executemany(
            "INSERT INTO skipped (name, cause) VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET cause = excluded.cause",
            causes.items() - stored_causes.items(),
        )
        if remove_others:
            stale_rows = [[name] for name in stored_causes.keys() - causes.keys()]
            self._connection.executemany("DELETE FROM skipped WHERE name = ?", stale_rows)

    def record_unsupported_files(self, names: Iterable[str]) -> None:
        """Replace the stored names of unsupported files with `names`."""
        rows = {(os.fsencode(name),) for name in names}
        stored_rows = set(self._connection.execute("SELECT name FROM unsupported"))
        self._connection.executemany("INSERT INTO unsupported VALUES (?)", rows - stored_rows)
        self._connection.executemany("DELETE FROM unsupported WHERE name = ?", stored_rows - rows)

    def _update_names(self, entry_id: int, name: str) -> None:
        self._names.set_names(entry_id, name, self._repository.list_part_names(entry_id))

    def _insert_part(self, part_id: int, entry_id: int, part: PartFeatures) -> None:
        name = part.name.encode(errors="replace").decode()  # SQLite rejects lone surrogates
        self._connection.execute(
            "INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?, ?)",
            [part_id, entry_id, name, part.radius, *part.file_extents],
        )

    def _remove_parts(self, entry_id: int) -> bool:
        """Delete the rows of `parts` for `entry_id`, and return whether there were any."""
        statement = "DELETE FROM parts WHERE id BETWEEN ? AND ?"
        return self._connection.execute(statement, schema.get_part_id_range(entry_id)).rowcount > 0

    def _upsert_entry(self, source: SourceFile, geometry_values: Sequence[Any]) -> int:
        encoded_name = os.fsencode(source.name)
        previous_id = self._database.fetch_value(
            "SELECT id FROM entries WHERE name = ? UNION ALL SELECT entry_id FROM skipped "
            "WHERE name = ? AND entry_id NOT IN (SELECT id FROM entries)",
            encoded_name,
            encoded_name,
        )
        values = (
            previous_id,
            encoded_name,
            source.sha256,
            json.dumps(source.stat_signature),
            source.reader_key,
            None,
            *geometry_values,
        )
        return self._database.fetch_value(
            f"REPLACE INTO entries (id, {_SOURCE_COLUMNS}, {_GEOMETRY_COLUMNS}) "
            f"VALUES ({', '.join('?' * len(values))}) RETURNING id",
            *values,
        )
