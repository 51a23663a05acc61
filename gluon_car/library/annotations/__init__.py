"""The user's categories, labels and retained duplicates, stored separately from any index.

`store` holds the records and the undo log, and `migration` upgrades it. `identity` gives each
file a stable ID, and `inheritance` passes labels between copies. `location` finds a library's
store, `merging` imports from the stores of its other paths, and `tracking` runs these steps.
"""

from gluon_car.library.annotations.tracking import FileTracker, read_user_labels

__all__ = ["FileTracker", "read_user_labels"]
