"""The status that the page polls, and the files that are not indexed."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from gluon_car.base.hashing import compute_fingerprint
from gluon_car.library.constants import SIGLIP
from gluon_car.server.services.jobs import JobStatus
from gluon_car.server.services.shapes import IndexListing, to_display_name
from gluon_car.server.services.uploads import MAX_UPLOAD_BYTES
from gluon_car.server.services.workspace import Workspace
from gluon_car.shapes.unsupported_files import UnsupportedFiles, get_extension

# The annotation revision resets on restart, so this nonce keeps `state_version` unique.
_PROCESS_NONCE = secrets.token_hex(8)
_unsupported_files_cache: WeakKeyDictionary[IndexListing, UnsupportedFiles] = WeakKeyDictionary()


@dataclass(frozen=True)
class LibraryStatus:
    library: str
    shapes: int
    skipped: int  # unreadable files
    unsupported: int  # files in other formats
    revision: int  # changes whenever the indexed shapes change
    state_version: str  # changes with the index, the annotations and the stacks
    activity: JobStatus  # of the index update
    reads_words: bool  # whether text and image search are available
    categories: list[str]
    models: list[str]  # available for classification
    model_titles: dict[str, str]  # a description of each of `models`, by name
    upload_limit: int  # in bytes


@dataclass(frozen=True)
class SkippedFile:
    name: str
    cause: str


@dataclass(frozen=True)
class UnsupportedFileSummary:
    counts: dict[str, int]  # by extension, the most frequent first
    advice: list[str]  # how to convert them


@dataclass(frozen=True)
class UnsupportedFilePage:
    total: int
    names: list[str]  # relative to the library


@dataclass(frozen=True)
class SkippedFiles:
    files: list[SkippedFile]  # in a supported format, but unreadable
    passed_over: UnsupportedFileSummary


def get_library_status(workspace: Workspace) -> LibraryStatus:
    # Read before the listing, so that a completed update is reported with all of its shapes.
    update_status = workspace.watcher.status
    listing = workspace.repository.get_listing()
    # The page reloads its data when any of these changes.
    state = (
        _PROCESS_NONCE,
        listing.revision,
        workspace.annotations.get_revision(),
        workspace.watcher.is_indexing(),
        len(stack_ids := workspace.repository.get_stack_ids()),
        sum(stack_ids.values()),
    )
    return LibraryStatus(
        library=to_display_name(workspace.paths.library_directory),
        shapes=len(listing.entries),
        skipped=len(workspace.index.list_skipped_files()),
        unsupported=len(_load_unsupported_files(workspace).paths),
        revision=listing.revision,
        state_version=compute_fingerprint(ascii(state))[:16],
        activity=update_status,
        reads_words=SIGLIP in workspace.index.encoders(),
        categories=list(workspace.labels.get_category_prompts()),
        models=workspace.classification.model_names,
        model_titles=workspace.classification.model_titles,
        upload_limit=MAX_UPLOAD_BYTES,
    )


def list_skipped_files(workspace: Workspace) -> SkippedFiles:
    library_directory = workspace.index.library
    files = [
        SkippedFile(to_display_name(os.path.relpath(error.name, library_directory)), error.cause)
        for error in workspace.index.list_skipped_files()
    ]
    unsupported = _load_unsupported_files(workspace)
    counts, advice = dict(unsupported.counts.most_common()), unsupported.list_conversion_advice()
    return SkippedFiles(files, UnsupportedFileSummary(counts, advice))


def list_unsupported_files(
    workspace: Workspace, extension: str | None, offset: int, limit: int
) -> UnsupportedFilePage:
    """Return `limit` unsupported files from `offset`, filtered by `extension` unless it is None."""
    paths = _load_unsupported_files(workspace).paths
    if extension is not None:
        paths = [path for path in paths if get_extension(path) == extension.lower()]
    names = [to_display_name(path.as_posix()) for path in paths[offset : offset + limit]]
    return UnsupportedFilePage(len(paths), names)


def _load_unsupported_files(workspace: Workspace) -> UnsupportedFiles:
    """Return the unsupported files in `workspace.index`, cached for each `IndexListing`.

    Their paths are relative to the library.
    """
    listing = workspace.repository.get_listing()
    if (files := _unsupported_files_cache.get(listing)) is None:
        files = UnsupportedFiles()
        for name in workspace.index.list_unsupported_files():
            files.add(Path(name))
        _unsupported_files_cache[listing] = files
    return files
