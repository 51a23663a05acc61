"""The FTS5 index of the entries' paths, and the tokenizer that it shares with text queries.

A column holds its tokens between spaces, as in " x carriage v 2 ". The trigram tokenizer makes
every lookup a substring search, so " car " finds a token and "carri" a fragment of one.
"""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from gluon_car.shapes.formats.registry import FORMATS, get_format_suffix

if TYPE_CHECKING:
    from gluon_car.library.storage.database import IndexDatabase

NAME_INDEX_VERSION = 1  # increment it when the columns or the tokenizer change
# The rowid is the entry ID. `compact` is the stem without separators, for exact names. `parts` has
# the tokens of the file's object names, and `part_names` those names as JSON.
_CREATE_TABLE = """CREATE VIRTUAL TABLE main.names USING fts5(stem, directory, parts, compact,
    part_names UNINDEXED, tokenize = 'trigram case_sensitive 1')"""
MIN_PATTERN_LENGTH = 3  # a trigram index finds no shorter substring

type NameColumn = Literal["stem", "directory", "parts", "compact"]

# These two patterns apply to character classes (see `_classify_character`), and not to text.
_WORD_PATTERN = re.compile(r"W|[Uld]+")
_TOKEN_PATTERN = re.compile(r"W|d+|U+(?!l)|U?l+")
# A hash or a UUID contains English words by chance, as "3bed4" does.
_HASH_PATTERN = re.compile(
    r"(?<![a-z\d])(?:[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}|[a-f\d]{16,})(?![a-z\d])",
    re.IGNORECASE,
)
_EXTENSION_PATTERN = re.compile(r"\.3?[a-z][a-z\d]{0,4}(\.gz)?\Z", re.IGNORECASE)


def split_words(text: str) -> list[list[str]]:
    """Split `text` into words at punctuation, and each word into tokens.

    Tokens end where digits or the case change, and are case-folded and without diacritics:
    "Café_M3x10" yields [["cafe"], ["m", "3", "x", "10"]].
    """
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text)
        text = "".join(char for char in decomposed if not unicodedata.combining(char))
        text = unicodedata.normalize("NFC", text)
    classes = "".join(map(_classify_character, text))
    return [
        [
            text[token.start() : token.end()].casefold()
            for token in _TOKEN_PATTERN.finditer(classes, *word.span())
        ]
        for word in _WORD_PATTERN.finditer(classes)
    ]


def split_tokens(text: str) -> list[str]:
    """Return the tokens of all words of `text`."""
    return [token for word in split_words(text) for token in word]


def join_tokens(tokens: Iterable[str]) -> str:
    """Return `tokens` in the stored form, with a space before and after each."""
    return f" {' '.join(tokens)} "


def remove_extension(name: str) -> str:
    """Return `name` without its file extension, including a trailing `.gz`."""
    return _EXTENSION_PATTERN.sub("", name)


def _remove_format_suffix(name: str) -> str:
    """Return the object name `name` without a shape format's extension. `shim 0.3mm` has none."""
    return remove_extension(name) if get_format_suffix(Path(name)) in FORMATS else name


class NameIndex:
    """The `names` table of an index. Call every method inside a transaction."""

    def __init__(self, database: IndexDatabase) -> None:
        self._database = database

    def is_current(self) -> bool:
        """Return whether the table exists and has `NAME_INDEX_VERSION`."""
        return self._database.get_setting("names_version") == NAME_INDEX_VERSION

    def rebuild_if_outdated(self, part_names: Mapping[int, Sequence[str]] | None = None) -> None:
        """Create and fill the table, unless it is current. `part_names` is by entry ID."""
        if self.is_current():
            return
        execute = self._database.connection.execute
        execute("DROP TABLE IF EXISTS main.names")
        execute(_CREATE_TABLE)
        self._database.set_setting("names_version", NAME_INDEX_VERSION)
        for entry_id, name in execute("SELECT id, name FROM entries").fetchall():
            self.set_names(entry_id, os.fsdecode(name), (part_names or {}).get(entry_id, ()))

    def set_names(self, entry_id: int, name: str, part_names: Sequence[str] = ()) -> None:
        """Index the library-relative path `name` and the `part_names` of `entry_id`."""
        if not self.is_current():
            return
        directory, _, stem = remove_extension(name).rpartition("/")
        texts = stem, directory, " ".join(map(_remove_format_suffix, part_names))
        self._database.connection.execute(
            "REPLACE INTO names (rowid, stem, directory, parts, compact, part_names) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            [
                entry_id,
                *(join_tokens(split_tokens(_HASH_PATTERN.sub(" ", text))) for text in texts),
                join_tokens(["".join(split_tokens(stem))]),
                json.dumps(list(part_names)),
            ],
        )

    def remove_names(self, entry_id: int) -> None:
        if self.is_current():
            self._database.connection.execute("DELETE FROM names WHERE rowid = ?", [entry_id])

    def get_part_names(self, entry_id: int) -> list[str]:
        query = "SELECT part_names FROM names WHERE rowid = ?"
        return json.loads(self._database.fetch_value(query, entry_id) or "[]")

    def find_ids(self, column: NameColumn, patterns: Sequence[str]) -> np.ndarray:
        """Return the IDs of the entries whose `column` contains any substring in `patterns`."""
        phrases = [
            '"' + pattern.replace('"', '""') + '"'
            for pattern in patterns
            if len(pattern) >= MIN_PATTERN_LENGTH
        ]
        if not phrases:
            return np.empty(0, np.int64)
        query = "SELECT json_group_array(rowid) FROM names WHERE names MATCH ?"
        entry_ids = self._database.fetch_value(query, f"{column} : ({' OR '.join(phrases)})")
        return np.array(json.loads(entry_ids), np.int64)


@cache
def _classify_character(character: str) -> str:
    """Return the class of `character` for the tokenizer's patterns.

    It is "U" (uppercase), "l" (other letter), "d" (digit), "W" (ideograph or kana), or a space for
    a separator.
    """
    category = unicodedata.category(character)
    if category[0] == "N":
        return "d"
    if category[0] not in "LM":
        return " "
    if unicodedata.east_asian_width(character) == "W":  # these scripts have no word separators
        return "W"
    return "U" if category in ("Lu", "Lt") else "l"
