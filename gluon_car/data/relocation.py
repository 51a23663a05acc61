"""Mapping of a label file's paths to the current file names, after a directory was moved."""

import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from gluon_car.base.errors import require

_MAX_SAMPLED_PATHS = 100

type _PrefixSubstitution = tuple[str, str]  # the old and the new directory prefix


def relocate_paths(old_paths: Collection[str], names: Iterable[str]) -> dict[str, str]:
    """Return a mapping from `old_paths` to their matches in `names`, omitting unmatched paths.

    One prefix substitution applies to all paths: the one that matches the most, if it matches at
    least half of a sample of them. Raises UserError if two substitutions tie.
    """
    names_by_key = {to_path_key(name): name for name in names}
    keys_by_basename = defaultdict(list)
    for key in names_by_key:
        keys_by_basename[posixpath.basename(key)].append(key)
    old_keys = sorted(set(map(to_path_key, old_paths)))
    sample = old_keys[:: len(old_keys) // _MAX_SAMPLED_PATHS + 1]
    votes = Counter(
        move
        for old_key in sample
        for new_key in keys_by_basename[posixpath.basename(old_key)]
        if (move := _infer_prefix_substitution(old_key, new_key))
    )

    def get_score(move: _PrefixSubstitution) -> tuple[int, int]:
        return votes[move], -move[0].count("/")  # a longer common suffix is better evidence

    moves = sorted(votes, key=get_score, reverse=True)
    if not moves or votes[moves[0]] < len(sample) / 2:
        return {}
    old_prefix, new_prefix = moves[0]
    require(
        not moves[1:] or get_score(moves[0]) != get_score(moves[1]),
        "the paths in the label file match two directories equally, expected a unique match: "
        + " and ".join(f"{old or './'} as {new or './'}" for old, new in moves[:2]),
        "correct the paths, or select one of the directories",
    )
    new_keys = {
        path: new_prefix + key.removeprefix(old_prefix)
        for path in old_paths
        if (key := to_path_key(path)).startswith(old_prefix)
    }
    return {path: names_by_key[key] for path, key in new_keys.items() if key in names_by_key}


def to_path_key(path: str) -> str:
    """Return `path` normalized, with forward slashes and in Unicode NFC."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/")))


def _infer_prefix_substitution(old_key: str, new_key: str) -> _PrefixSubstitution | None:
    """Return the prefixes of `old_key` and `new_key` before their common suffix.

    Returns None if they share only the file name and `new_key` has a directory.
    """
    old_parts, new_parts = old_key.split("/"), new_key.split("/")
    common_count = 0
    while old_parts and new_parts and old_parts[-1] == new_parts[-1]:
        del old_parts[-1], new_parts[-1]
        common_count += 1
    if common_count == 1 and new_parts:  # `chair/0.off` must not become `lamp/0.off`
        return None
    return "".join(f"{part}/" for part in old_parts), "".join(f"{part}/" for part in new_parts)
