"""The schema of an index. Table and column names are part of the stored format."""

SCHEMA_VERSION = 3

# A digest of the library at the last complete update, or NULL if the index has changed since.
ALIGNED_ID_SETTING = "aligned_id"  # entries up to this ID have the upright pose of their copies
LIBRARY_STATE_SETTING = "library_state"
# Whether the embeddings are known to come from a precision that matched float32 on its machine.
VERIFIED_SETTING = "is_precision_verified"

# Part `i` of entry `e` has the ID `-(e * PART_ID_STRIDE + i)`, in `parts` and the embedding tables.
PART_ID_STRIDE = 1024
# A search block caches the entries whose IDs are equal after a right shift by this many bits.
BLOCK_ID_BITS = 15

# `dependencies` is `ShapeFeatures.dependencies` as JSON, or NULL if it is empty.
# `missing` is NULL, or the name of the unavailable directory that contains the file.
VERSION_3_ENTRY_COLUMNS = (
    "extent_x REAL",
    "extent_y REAL",
    "extent_z REAL",
    "dependencies TEXT",
    "missing BLOB",
)
VERSION_3_TABLES = {
    "parts": """id INTEGER PRIMARY KEY, entry_id INTEGER, name TEXT, radius REAL, extent_x REAL,
        extent_y REAL, extent_z REAL""",
    # The float16 SigLIP embedding of a colored shape's view in color.
    "color_embeddings": "id INTEGER PRIMARY KEY, data BLOB",
    "unsupported": "name BLOB PRIMARY KEY",
    # Embeddings that remain searchable until an update replaces them.
    "stale_embeddings": "encoder TEXT, id INTEGER, PRIMARY KEY (encoder, id)",
    # The search blocks that are up to date. Triggers delete a row when its entries change.
    "search_blocks": "id INTEGER PRIMARY KEY, token TEXT",
}
# Large blobs are in separate tables, so that listing and searching scan only narrow rows.
# In `entries`, `stamp` is the stat signature, `profile` the moment invariants, and `reading` the
# reader key. In `skipped`, `entry_id` is the ID that the file had while it was readable.
TABLES = {
    "settings": "name TEXT PRIMARY KEY, value",
    "entries": f"""id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB UNIQUE, sha256 TEXT, stamp TEXT,
        size TEXT, radius REAL, unit REAL, faces INTEGER, profile TEXT, profile_version INTEGER,
        reading TEXT, {", ".join(VERSION_3_ENTRY_COLUMNS)}""",
    "previews": "id INTEGER PRIMARY KEY, thumbnail BLOB, upright BLOB, points BLOB",
    "skipped": "name BLOB PRIMARY KEY, cause BLOB, entry_id INTEGER",
    **VERSION_3_TABLES,
}
# Each encoder has one table per suffix, such as `imagenet_codes`: float16 encoder outputs, their
# int8 PCA codes, and the mean-pooled codes.
EMBEDDING_TABLE_SUFFIXES = ("raw", "codes", "summaries")


def build_schema_statements() -> list[str]:
    """Return the SQL statements that create an index with no encoders."""
    return [
        *(f"CREATE TABLE main.{name} ({columns})" for name, columns in TABLES.items()),
        "CREATE INDEX main.entries_by_content ON entries (sha256)",
        *build_version_3_statements(),
    ]


def build_version_3_statements() -> list[str]:
    """Return the SQL statements that add version 3's index, triggers, identity and version."""
    return [
        "CREATE INDEX main.missing_entries ON entries (missing) WHERE missing IS NOT NULL",
        *build_block_triggers("entries", "UPDATE OF radius, unit, extent_x, missing"),
        *build_block_triggers("color_embeddings"),
        "INSERT INTO main.settings VALUES ('identity', lower(hex(randomblob(16))))",
        f"PRAGMA main.user_version = {SCHEMA_VERSION}",
    ]


def build_encoder_statements(encoder_name: str) -> list[str]:
    """Return the SQL statements that create the embedding tables of `encoder_name`."""
    return [
        *(
            f"CREATE TABLE main.{encoder_name}_{suffix} (id INTEGER PRIMARY KEY, data BLOB)"
            for suffix in EMBEDDING_TABLE_SUFFIXES
        ),
        *build_block_triggers(f"{encoder_name}_summaries"),
    ]


def build_block_triggers(table: str, update_event: str = "UPDATE") -> list[str]:
    """Return the statements that make each change of `table` invalidate its search block."""
    events = {"insert": ("INSERT", "new"), "update": (update_event, "new")}
    events["delete"] = "DELETE", "old"
    return [
        f"CREATE TRIGGER main.{table}_{name} AFTER {event} ON {table} BEGIN "
        f"DELETE FROM search_blocks WHERE id = {row}.id >> {BLOCK_ID_BITS}; END"
        for name, (event, row) in events.items()
    ]


def get_part_id(entry_id: int, part_index: int) -> int:
    return -(entry_id * PART_ID_STRIDE + part_index)


def get_part_id_range(entry_id: int) -> tuple[int, int]:
    """Return the smallest and the largest ID that a part of `entry_id` can have."""
    return get_part_id(entry_id, PART_ID_STRIDE - 1), get_part_id(entry_id, 0)
