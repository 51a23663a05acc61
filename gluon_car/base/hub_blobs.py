"""huggingface_hub's shared blob store, which holds the files that it downloads through Xet.

A repository's `blobs/<etag>` is then a symlink to `blobs/<xx>/<Xet hash>` in the hub's cache
directory, so the repository's own directory is nearly empty.
"""

from contextlib import suppress
from pathlib import Path

_BLOB_PATTERN = f"blobs/[0-9a-f][0-9a-f]/{'[0-9a-f]' * 64}"


def find_shared_blobs(hub_directory: Path) -> dict[Path, set[Path]]:
    """Map each shared blob in `hub_directory` to the repository directories that link to it."""
    blobs = {path.resolve(): path for path in hub_directory.glob(_BLOB_PATTERN)}
    referrers: dict[Path, set[Path]] = {path: set() for path in blobs.values()}
    for link in hub_directory.glob("*--*/blobs/*"):
        if blob := blobs.get(link.resolve()):
            referrers[blob].add(link.parents[1])
    return referrers


def delete_shared_blob(blob: Path) -> bool:
    """Delete `blob` and its list of referrers. Return whether the blob was deleted."""
    try:
        blob.unlink()
    except OSError:
        return False
    with suppress(OSError):
        blob.with_suffix(".refs").unlink()
    return True
