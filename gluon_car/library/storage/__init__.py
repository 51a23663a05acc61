"""The SQLite database of an index: its schema, entries, compressed embeddings and migrations."""
