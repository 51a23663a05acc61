"""Runs and reports that lie among the class folders, as they do after `train --data .`."""

from pathlib import Path

from gluon_car.base.paths import is_clutter

# A folder is ours if it has every file of one of these sets.
_MARKS = (
    ("settings.json", "split.csv"),
    ("model.safetensors",),
    ("checkpoint.safetensors",),
    ("scores.json", "confusion.png"),
    ("scores.json", "pr_micro.csv"),
    ("index.sqlite",),
    ("distances.png",),
)
_TABLES = ("split.csv", "labels.csv", "pr_micro.csv", "pr_macro.csv")


class OwnFolders:
    """`out` is the folder that this command is about to fill."""

    def __init__(self, root: Path, out: Path | None = None) -> None:
        self._root, self._out = root, out and out.resolve()

    def holds(self, path: Path) -> bool:
        """Whether a file is one of our tables, which can look like a point cloud."""
        return path.name in _TABLES and self._has_marks(path.parent)

    def others_in(self, folder: Path) -> list[Path]:
        """The folders in this one that may be the user's classes or splits."""
        inside = (path for path in folder.iterdir() if path.is_dir() and not is_clutter(path.name))
        return sorted(path for path in inside if not self._is_ours(path))

    def _is_ours(self, folder: Path, depth: int = 4) -> bool:
        """It is marked, or holds nothing but such folders, as `runs` does."""
        if self._has_marks(folder) or folder.resolve() == self._out:
            return True
        inside = [path for path in folder.iterdir() if not is_clutter(path.name)]
        if not inside:  # all that a run leaves if it stops at its checks
            return "runs" in folder.relative_to(self._root).parts or (folder / ".lock").exists()
        return depth > 0 and all(x.is_dir() and self._is_ours(x, depth - 1) for x in inside)

    @staticmethod
    def _has_marks(folder: Path) -> bool:
        return any(all((folder / name).exists() for name in names) for names in _MARKS)
