"""Matching of a text query's words against paths, object names and the user's labels."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gluon_car.encoders.siglip import read_vocabulary
from gluon_car.library.search.snapshot import Snapshot
from gluon_car.library.storage.name_index import (
    MIN_PATTERN_LENGTH,
    NameColumn,
    join_tokens,
    remove_extension,
    split_tokens,
    split_words,
)
from gluon_car.library.thresholds import (
    DIRECTORY_WORD_QUALITY,
    FRAGMENT_QUALITY,
    KNOWN_WORD_FRAGMENT_QUALITY,
)

MAX_EXACTNESS = 5
_MAX_WORD_COUNT = 24
_MAX_SPLIT_WORD_LENGTH = 32
_MAX_COMPOUND_WORD_COUNT = 3  # "jack o lantern" matches "jackolantern"
_MIN_COMPACT_FRAGMENT_LENGTH = 8  # a shorter one spans tokens by chance: "horse" in "anchor_set"
_STOP_WORDS = frozenset(["a", "an", "and", "for", "in", "of", "on", "the", "to", "with"])
_STOP_WORD_WEIGHT = 0.2
_COLUMN_QUALITIES: dict[NameColumn, float] = {
    "stem": 1,
    "directory": DIRECTORY_WORD_QUALITY,
    "parts": DIRECTORY_WORD_QUALITY,
}


class NameScores(NamedTuple):
    """The scores of each row's names against a text query. Arrays are indexed by snapshot row."""

    coverage: np.ndarray  # the IDF-weighted fraction of the query's words that match, from 0 to 1
    exactness: np.ndarray  # 0 unless the query is the file's name; see `_compute_exactness`
    sources: dict[str, np.ndarray]  # masks of the rows that match in each column, and in "label"


class _Word(NamedTuple):
    """A word of a query, with the substrings of a stored column that match it."""

    text: str
    token_patterns: list[str]
    fragment_patterns: list[str]

    @property
    def is_distinctive(self) -> bool:
        """Whether the word can match alone: it is not a number, an ASCII letter or a stop word."""
        is_letter = len(self.text) == 1 and self.text.isascii()
        return not (is_letter or self.text.isdigit() or self.text in _STOP_WORDS)


def score_names(snapshot: Snapshot, text: str, labels: Mapping[int, str]) -> NameScores:
    """Match `text` against every row's path, object names and label. `labels` is by entry ID."""
    row_count, label_rows = len(snapshot.entry_ids), _group_rows_by_label(snapshot, labels)
    sources = {name: np.zeros(row_count, bool) for name in (*_COLUMN_QUALITIES, "label")}

    def find_rows(source: str, patterns: Sequence[str]) -> np.ndarray:
        if source != "label":
            column: NameColumn = source  # type: ignore[assignment]
            return np.searchsorted(snapshot.entry_ids, snapshot.names.find_ids(column, patterns))
        groups = [rows for label, rows in label_rows.items() if any(p in label for p in patterns)]
        return np.concatenate([np.empty(0, int), *groups])

    words = _parse_words(text)
    qualities = np.zeros((len(words), row_count), np.float32)
    for word, word_qualities in zip(words, qualities, strict=True):
        token_rows = {source: find_rows(source, word.token_patterns) for source in sources}
        is_known = word.text in _get_vocabulary_tokens() or any(map(len, token_rows.values()))
        fragment_quality = KNOWN_WORD_FRAGMENT_QUALITY if is_known else FRAGMENT_QUALITY
        for source, mask in sources.items():
            source_quality = _COLUMN_QUALITIES.get(source, 1)  # type: ignore[call-overload]
            fragment_rows = find_rows(source, word.fragment_patterns)
            if source == "stem" and len(word.text) >= _MIN_COMPACT_FRAGMENT_LENGTH:
                fragment_rows = np.union1d(fragment_rows, find_rows("compact", [word.text]))
            for rows, quality in ((token_rows[source], 1), (fragment_rows, fragment_quality)):
                word_qualities[rows] = np.maximum(word_qualities[rows], quality * source_quality)
                mask[rows] |= word.is_distinctive or not any(w.is_distinctive for w in words)
    coverage = _compute_coverage(words, qualities)
    exactness = _score_exact_names(snapshot, text)
    coverage[exactness > 0] = 1
    sources["stem"] |= exactness > 0
    return NameScores(
        coverage, exactness, {k: mask & (coverage > 0) for k, mask in sources.items()}
    )


def compute_name_precision(text: str, name: str) -> float:
    """Return the length of `text` divided by that of the stem of the path `name`, capped at 1.

    Separators are not counted.
    """
    stem = remove_extension(name).rpartition("/")[2]
    return min(len(_remove_separators(text)) / max(len(_remove_separators(stem)), 1), 1)


def select_object_name(text: str, part_names: Sequence[str]) -> str | None:
    """Return the shortest of the `part_names` that match the most words of `text`, or None."""
    words = _parse_words(text)

    def score_name(name: str) -> tuple[int, int]:
        tokens = join_tokens(split_tokens(name))
        patterns = (word.token_patterns + word.fragment_patterns for word in words)
        return sum(any(pattern in tokens for pattern in group) for group in patterns), -len(name)

    return max(part_names, key=score_name, default=None)


def _parse_words(text: str) -> list[_Word]:
    """Return the words of `text`, with patterns for their inflected, joined and split forms."""
    words = split_words(text)[:_MAX_WORD_COUNT]
    texts = ["".join(tokens) for tokens in words]
    parsed_words = []
    for index, (tokens, word) in enumerate(zip(words, texts, strict=True)):
        phrases = {" ".join(tokens), " ".join(split_tokens(word))}
        fragments = (
            set(phrases) if len(word) >= MIN_PATTERN_LENGTH and not word.isdigit() else set()
        )
        for start in range(max(index - _MAX_COMPOUND_WORD_COUNT + 1, 0), index + 1):
            for end in range(index + 1, min(start + _MAX_COMPOUND_WORD_COUNT, len(words)) + 1):
                if (compound := "".join(texts[start:end])).isalpha():
                    phrases |= _generate_inflections(compound)
        if len(word) <= _MAX_SPLIT_WORD_LENGTH:
            phrases |= {
                " ".join(split_tokens(f"{word[:cut]} {word[cut:]}"))
                for cut in range(1, len(word))
                if word[cut - 1 : cut + 1].isalpha()
            }
        parsed_words.append(_Word(word, [f" {p} " for p in sorted(phrases)], sorted(fragments)))
    return parsed_words


def _generate_inflections(word: str) -> set[str]:
    """Return `word` with its possible English singulars and plurals."""
    if len(word) < MIN_PATTERN_LENGTH:
        return {word}
    plural_suffix = "es" if word.endswith(("s", "x", "ch", "sh", "o")) else "s"
    forms = {word, word + plural_suffix, word.removesuffix("s")}
    if word.endswith(("ses", "xes", "ches", "shes", "oes")):
        forms.add(word[:-2])
    return {form for form in forms if len(form) >= MIN_PATTERN_LENGTH}


def _compute_coverage(words: Sequence[_Word], qualities: np.ndarray) -> np.ndarray:
    """Return the IDF-weighted mean of `qualities` (words, rows) over `words`, for each row."""
    is_matched = qualities > 0
    frequencies = is_matched.sum(axis=1)
    weights = np.log1p(qualities.shape[1] / np.maximum(frequencies, 1))
    # A word that matches no name describes the appearance, and must not outweigh the others.
    weights[frequencies == 0] = weights[frequencies > 0].max(initial=np.log(2))
    weights[[word.text in _STOP_WORDS for word in words]] *= _STOP_WORD_WEIGHT
    is_distinctive = np.array([word.is_distinctive for word in words], bool)
    is_meaningful = is_matched[is_distinctive].any(axis=0) | is_matched.all(axis=0)
    return is_meaningful * (weights @ qualities) / (weights.sum() or 1)


def _score_exact_names(snapshot: Snapshot, text: str) -> np.ndarray:
    """Return `_compute_exactness` for each row of `snapshot`, as an array (rows,).

    The value is 0 unless the row's file name matches the last path component of `text`.
    """
    text = unicodedata.normalize("NFC", text.strip())
    basename = text.replace("\\", "/").rpartition("/")[2]
    stems = basename, remove_extension(basename), text  # a slash can also be a separator: "3/4"
    patterns = [f" {_remove_separators(stem)} " for stem in stems]
    entry_ids = snapshot.names.find_ids("compact", patterns)
    exactness = np.zeros(len(snapshot.entry_ids), np.int8)
    exactness[np.searchsorted(snapshot.entry_ids, entry_ids)] = [
        _compute_exactness(text, entry.name)
        for entry in snapshot.repository.list_entries(entry_ids.tolist())
    ]
    return exactness


def _compute_exactness(text: str, name: str) -> int:
    """Return how exactly `text` matches the end of the path `name`, from 0 to `MAX_EXACTNESS`."""
    text, name = "/" + text.replace("\\", "/"), "/" + unicodedata.normalize("NFC", name)
    stem = remove_extension(name)
    if any(path.endswith(text) or text.endswith(path) for path in (name, stem)):
        return MAX_EXACTNESS if name.endswith(text) or stem.endswith(text) else MAX_EXACTNESS - 1
    if any(path.casefold().endswith(text.casefold()) for path in (name, stem)):
        return 3
    query_stem = remove_extension(text)
    if text.count("/") > 1 and not _remove_separators(stem).endswith(
        _remove_separators(query_stem)
    ):
        return 0  # only the last component matches, as in "bolt 1/2" and 2.stl
    return 1 + (split_tokens(stem.rpartition("/")[2]) == split_tokens(text))


def _remove_separators(text: str) -> str:
    return "".join(split_tokens(text))


def _group_rows_by_label(snapshot: Snapshot, labels: Mapping[int, str]) -> dict[str, np.ndarray]:
    """Group the rows of `snapshot` by their tokenized label. `labels` is keyed by entry ID."""
    entry_ids = defaultdict(list)
    for entry_id, label in labels.items():
        entry_ids[_tokenize_label(label)].append(entry_id)
    return {
        label: np.flatnonzero(np.isin(snapshot.entry_ids, ids)) for label, ids in entry_ids.items()
    }


@cache
def _tokenize_label(label: str) -> str:
    return join_tokens(split_tokens(label))


@cache
def _get_vocabulary_tokens() -> frozenset[str]:
    return frozenset(token for name in read_vocabulary() for token in split_tokens(name))
