"""The members of a group, measured and flagged relative to the file that is retained."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from gluon_car.base.errors import BadFileError
from gluon_car.geometry import tolerances
from gluon_car.geometry.comparison.results import Relation
from gluon_car.library.duplicates.comparison_cache import MatchResult
from gluon_car.library.duplicates.files import (
    Candidate,
    GeometryMetadata,
    IndexView,
    VerifiedFile,
)
from gluon_car.library.duplicates.grouping import CandidateGroup
from gluon_car.library.duplicates.references import have_equal_contents, list_dependencies
from gluon_car.library.duplicates.results import DuplicateFlag, DuplicateMember
from gluon_car.library.duplicates.retention import is_finer
from gluon_car.shapes import ExtraAttribute

# The flags that do not depend on the retained file.
_FILE_FLAGS = (
    DuplicateFlag.LINK,
    DuplicateFlag.LINKED_TO,
    DuplicateFlag.IN_ARCHIVE,
    DuplicateFlag.REFERENCED,
)


def create_members(
    index: IndexView,
    group: CandidateGroup,
    referenced_ids: Collection[int],
    chosen_ids: Collection[int] = (),
) -> list[DuplicateMember]:
    """Return a `DuplicateMember` for each file in `group`, the retained file first.

    The others are sorted by relation. `referenced_ids` are the IDs of the entries that another file
    refers to, and `chosen_ids` those that the user chose to retain.
    """
    retained, relation_order = group[0][0], list(Relation)
    group = sorted(group, key=lambda member: relation_order.index(member[1].relation))
    other_entries = [candidate.file.entry for candidate, _ in group[1:]]
    distances = index.compute_distances(retained.file.entry, other_entries).tolist()
    inode_counts = Counter(candidate.file.inode_key for candidate, _ in group)
    members = []
    for (candidate, match), distance in zip(group, [0.0, *distances], strict=True):
        file, metadata = candidate
        shares_inode = inode_counts[file.inode_key] > 1
        is_link = file.is_symlink or (shares_inode and file.has_symlink_parent)
        # Non-geometry attributes are never compared, so they are equal only if the bytes are.
        is_equal = candidate is retained or _is_byte_identical(candidate, retained)
        attributes = () if is_equal else tuple(_list_attributes(candidate))
        conditions = {
            DuplicateFlag.LINK: is_link,
            DuplicateFlag.LINKED_TO: not is_link and (shares_inode or file.has_hard_links),
            DuplicateFlag.IN_ARCHIVE: file.is_archive_member,
            DuplicateFlag.REFERENCED: file.entry.id in referenced_ids,
            DuplicateFlag.HAS_UNIQUE_ATTRIBUTES: bool(attributes),
            DuplicateFlag.UNVERIFIED: not (is_equal or attributes or metadata.is_geometry_only),
            DuplicateFlag.FINER: _is_finer_copy(candidate, retained, match),
            DuplicateFlag.WINDING: match.relation == Relation.IDENTICAL
            and _has_other_winding(metadata, retained.metadata),
            DuplicateFlag.CHOSEN: file.entry.id in chosen_ids and candidate is not retained,
        }
        flags = tuple(filter(conditions.get, conditions))
        if match.relation == Relation.REMESHED and not flags:
            flags = (DuplicateFlag.REMESHED,)
        members.append(
            DuplicateMember(
                path=file.path,
                distance=distance,
                size=file.entry.size,
                id=file.entry.id,
                relation=None if candidate is retained else match.relation,
                scale=match.scale,
                deviation=match.deviation,
                overlap=match.overlap,
                marks=flags,
                holds=attributes,
                bytes=file.size_bytes,
                is_chosen=file.entry.id in chosen_ids,
            )
        )
    return members


def create_single_member(file: VerifiedFile) -> DuplicateMember:
    """Return `file` as the first member of a group in which it has no copies."""
    return DuplicateMember(
        path=file.path,
        distance=0.0,
        size=file.entry.size,
        id=file.entry.id,
        relation=None,
        scale=1.0,
        deviation=0.0,
        overlap=1.0,
        marks=(DuplicateFlag.LINK,) if file.is_symlink else (),
        holds=(),
        bytes=file.size_bytes,
    )


def convert_to_revision(
    member: DuplicateMember, match: MatchResult, distance: float
) -> DuplicateMember:
    """Return `member` with the relation `SIMILAR`, `distance`, and the measurements in `match`.

    `match` compares the keeper of `member`'s group of copies with the newest revision.
    """
    return replace(
        member,
        relation=Relation.SIMILAR,
        distance=distance,
        deviation=match.deviation,
        overlap=match.overlap,
        marks=tuple(flag for flag in member.marks if flag in _FILE_FLAGS),
        holds=(),
    )


def _is_byte_identical(candidate: Candidate, retained: Candidate) -> bool:
    """Return whether `candidate` and `retained`, and their dependencies, are byte-identical."""
    if candidate.file.content_key == retained.file.content_key:
        with suppress(BadFileError):  # an unreadable dependency is not known to be equal
            paths = candidate.file.path, retained.file.path
            return have_equal_contents(*map(list_dependencies, paths))
    return False


def _list_attributes(candidate: Candidate) -> list[ExtraAttribute]:
    return [name for name in ExtraAttribute if name in candidate.metadata.extra_attributes]


def _has_other_winding(copy: GeometryMetadata, retained: GeometryMetadata) -> bool:
    """Return whether the winding of `copy` differs from that of `retained`, and is no defect."""
    if copy.repeated_edge_count and retained.has_outward_winding:
        return False
    tolerance = tolerances.WINDING_VOLUME_TOLERANCE + 4 * (
        copy.quantization_error + retained.quantization_error
    )
    return (
        copy.repeated_edge_count != retained.repeated_edge_count
        or abs(copy.relative_volume - retained.relative_volume) > tolerance
    )


def _is_finer_copy(candidate: Candidate, retained: Candidate, match: MatchResult) -> bool:
    return match.relation.is_copy and not match.exact and is_finer(candidate, retained)
