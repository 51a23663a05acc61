"""Application of the user's keeper choices (the files to retain) to detected duplicate groups."""

from collections.abc import Sequence

from gluon_car.base.concurrency import limit_blas_threads
from gluon_car.base.errors import BadFileError
from gluon_car.library.duplicates.comparison_cache import ComparisonCache, open_comparison_cache
from gluon_car.library.duplicates.files import Candidate, IndexView, VerifiedFile
from gluon_car.library.duplicates.grouping import IDENTICAL, compare_files, record_results
from gluon_car.library.duplicates.members import create_members
from gluon_car.library.duplicates.results import DuplicateFlag, DuplicateMember
from gluon_car.library.duplicates.retention import compute_retention_key
from gluon_car.library.types import Entry


def apply_keepers(
    index: IndexView,
    groups: Sequence[list[DuplicateMember]],
    keep: Sequence[int],
    errors: list[BadFileError],
) -> list[list[DuplicateMember]]:
    """Return `groups` in the same order, each measured and flagged relative to its keeper.

    `keep` lists the chosen entry IDs by priority. A group's keeper is the first of them that is a
    member and not a link, or else the suggested file. Other members in `keep` are flagged, and so
    are not freeable. A group with a changed or unreadable member is returned as an empty list, and
    the BadFileError is appended to `errors`.
    """
    ranks = {entry_id: rank for rank, entry_id in reversed(list(enumerate(keep)))}
    groups = list(groups)
    chosen_ids = [
        sorted((m.id for m in group if m.id in ranks and not m.is_link), key=ranks.__getitem__)
        for group in groups
    ]
    stale_rows = [
        row for row, ids in enumerate(chosen_ids) if not _are_choices_applied(groups[row], ids)
    ]
    if not stale_rows:
        return groups
    entries = {entry.id: entry for entry in index.list_entries()}
    with limit_blas_threads(), open_comparison_cache(index.folder) as cache:
        for row in stale_rows:
            try:
                candidates = [_load_candidate(index, entries, cache, m) for m in groups[row]]
                groups[row] = _rebuild_group(index, cache, groups[row], candidates, chosen_ids[row])
            except BadFileError as error:
                errors.append(error)
                groups[row] = []
    return groups


def _are_choices_applied(group: list[DuplicateMember], chosen_ids: list[int]) -> bool:
    applied_ids = [member.id for member in group if member.is_chosen]
    return applied_ids[:1] == chosen_ids[:1] and set(applied_ids) == set(chosen_ids)


def _load_candidate(
    index: IndexView, entries: dict[int, Entry], cache: ComparisonCache, member: DuplicateMember
) -> Candidate:
    if member.id not in entries:
        raise BadFileError(member.path, "file is no longer in the index")
    file = VerifiedFile.from_entry(index.library, entries[member.id])
    return Candidate(file, cache.get_metadata(file.content_key) or file.measure_geometry())


def _rebuild_group(
    index: IndexView,
    cache: ComparisonCache,
    group: list[DuplicateMember],
    candidates: list[Candidate],
    chosen_ids: list[int],
) -> list[DuplicateMember]:
    """Return the members of `group`, measured relative to the keeper that `chosen_ids` selects.

    Each of `candidates` is compared directly with the keeper, since matches are not transitive.
    """
    candidates.sort(key=compute_retention_key)
    candidates.sort(key=lambda candidate: candidate.file.entry.id not in chosen_ids[:1])
    keeper = candidates[0].file
    matches = cache.get_match_results(keeper.content_key, related=True)
    matches[keeper.content_key] = IDENTICAL
    uncached_files = [file for file, _ in candidates if file.content_key not in matches]
    errors: list[BadFileError] = []
    results = compare_files(keeper, uncached_files, related=True)
    matches |= record_results(cache, keeper, results, True, errors)
    if errors:
        raise errors[0]
    referenced_ids = {member.id for member in group if DuplicateFlag.REFERENCED in member.marks}
    matched = [(candidate, matches[candidate.file.content_key]) for candidate in candidates]
    return create_members(index, matched, referenced_ids, set(chosen_ids))
