"""Conversion of a version 1 store, whose labels and keepers were keyed by content hash."""

import json
import sqlite3
from typing import TYPE_CHECKING, Any

from gluon_car.base.hashing import compute_fingerprint
from gluon_car.library.annotations.identity import hash_name

if TYPE_CHECKING:
    from gluon_car.library.annotations.store import RecordChanges, RecordKey

type _Step = tuple[tuple[str, str | None], RecordChanges]  # (name, shape key), old values


def read_version_1(connection: sqlite3.Connection) -> tuple[RecordChanges, list[_Step]]:
    """Read the version 1 store on `connection`, and return its converted records and undo log.

    Each name and hash that version 1 recorded becomes a file. Its byte-identical copies, which
    had the same label, inherit it when the store is next matched with an index.
    """
    old_records = {
        (kind, key): json.loads(value)
        for kind, key, value in connection.execute("SELECT kind, key, value FROM facts")
    }
    records: dict[RecordKey, Any] = {}
    ids_by_content: dict[str, str] = {}
    ids_by_name_hash: dict[str, str] = {}

    def add_file(name: str, sha256: str) -> str:
        file_id = compute_fingerprint([old_records.get(("about", "library")), name, sha256])
        records["file", file_id] = {"name": name, "sha256": sha256}
        return file_id

    def add_labeled_file(label_record: dict[str, str]) -> str:
        name, sha256 = label_record["name"], label_record["sha256"]
        ids_by_content[sha256] = ids_by_name_hash[hash_name(name)] = add_file(name, sha256)
        return ids_by_content[sha256]

    def find_step_file(sha256: str, old_value: Any, shape_key: str | None) -> str | None:
        """Return the ID of the file that an undo step changed, or None if it is unknown.

        The file is looked up by `sha256`, then by the name in `old_value` or the name hash in
        `shape_key`. If neither matches, a file record is created from `old_value`.
        """
        name_hash = hash_name(old_value["name"]) if old_value else (shape_key or "")[-8:]
        file_id = ids_by_content.get(sha256) or ids_by_name_hash.get(name_hash)
        return file_id or (old_value and add_labeled_file(old_value))

    for (kind, key), value in old_records.items():
        if kind == "label":
            records[kind, add_labeled_file(value)] = {"label": value["label"]}
        elif kind == "keeper":
            for copy_name in value["twins"]:  # so that a renamed keeper does not match a copy
                add_file(copy_name, key)
            records[kind, add_file(value["name"], key)] = {
                "sha256": key,
                "members": None,
                "time": 0,
            }
        else:
            records[kind, key] = value

    steps: list[_Step] = []
    query = "SELECT name, shape, before FROM steps ORDER BY id DESC"
    for name, shape_key, encoded_values in connection.execute(query).fetchall():
        old_values: dict[RecordKey, Any] = {}
        for kind, key, value in json.loads(encoded_values):
            if kind != "label":
                old_values[kind, key] = value
            elif file_id := find_step_file(key, value, shape_key):
                old_values[kind, file_id] = value and {"label": value["label"]}
        for record_key in old_values:
            records.setdefault(record_key, None)  # keeps the deletions for a later merge
        steps.append(((name, shape_key), old_values))
    return records, steps[::-1]
