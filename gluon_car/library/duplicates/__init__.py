"""Duplicate detection. The index selects candidates, and mesh comparison verifies each pair.

`detection` runs the steps: `candidates` (k-d tree), `files` (validation and measurement),
`retention` (which file to retain), `grouping` (comparison), `references` and `members` (what is
freeable) and `keepers` (the user's choices). `comparison_cache` stores results between runs.
"""

from gluon_car.library.duplicates.detection import find_duplicates
from gluon_car.library.duplicates.results import DuplicateFlag, DuplicateMember, DuplicateReport

__all__ = ["DuplicateFlag", "DuplicateMember", "DuplicateReport", "find_duplicates"]
