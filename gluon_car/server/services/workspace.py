"""The services for one library, and their lifecycle."""

import os
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from gluon_car.base.errors import UserError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.library.annotations import FileTracker
from gluon_car.library.index import Index
from gluon_car.library.indexing.update import create_index
from gluon_car.server.services.browsing import BrowsingService
from gluon_car.server.services.classification import Classification, ClassificationService
from gluon_car.server.services.cleanup import CleanupService
from gluon_car.server.services.duplicates import DuplicateService
from gluon_car.server.services.labels import LabelService
from gluon_car.server.services.paths import WorkspacePaths
from gluon_car.server.services.search import SearchService
from gluon_car.server.services.shape_comparison import ComparisonService
from gluon_car.server.services.shape_files import ShapeFileService
from gluon_car.server.services.shapes import ShapeRepository
from gluon_car.server.services.suggestions import SuggestionService
from gluon_car.server.services.uploads import UploadStore
from gluon_car.server.services.watcher import IndexWatcher

_WARM_UP_DELAY_SECONDS = 1.5  # defers loading the encoders until after the first page load
_LABEL_POLL_INTERVAL_SECONDS = 1
_KEEP_ALIVE_INTERVAL_SECONDS = 20  # an idle reader subprocess exits after 30 s
_TETRAHEDRON_OFF = b"OFF\n4 4 0\n0 0 0\n1 0 0\n0 2 0\n0 0 3\n3 0 2 1\n3 0 1 3\n3 0 3 2\n3 1 2 3\n"


class Workspace:
    """Opens a library's index and annotations, and owns its services, which are thread-safe.

    No background work runs until `start`. `gluon_car.serve` documents the parameters.
    """

    def __init__(
        self,
        library: str | Path | None = None,
        index: str | Path | None = None,
        *,
        words: bool | None = None,
        params: str | Path | None = None,
        allow_cleanup: bool = False,
    ) -> None:
        self.paths = paths = WorkspacePaths.resolve_directories(library, index)
        self.classification = ClassificationService(params)
        create_index(paths.index_directory, option_name="index")
        self._closed, self._threads = threading.Event(), list[threading.Thread]()
        with ExitStack() as stack:
            self.index = stack.enter_context(Index(paths.index_directory, isolated=True))
            tracker = FileTracker(paths.library_directory)
            stack.callback(tracker.close)
            self.annotations = tracker.store
            self.uploads = UploadStore(paths.state_directory / "uploads")
            self._exit_stack = stack.pop_all()
        self.repository = repository = ShapeRepository(self.index, tracker)
        self.labels = LabelService(repository)
        self.suggestions = SuggestionService(repository, self.labels)
        self.browsing = BrowsingService(repository, self.suggestions)
        self.search = SearchService(repository)
        self.shape_files = ShapeFileService(repository)
        self.watcher = IndexWatcher(
            paths.library_directory, paths.index_directory, words, self.labels.sync_with_index
        )
        self.duplicates = DuplicateService(repository, self.watcher)
        repository.get_stack_ids = self.duplicates.get_stack_ids
        self.cleanup = CleanupService(
            repository, tracker, self.duplicates, self.watcher, allow_cleanup
        )
        self.comparison = ComparisonService(repository, self.shape_files, self.duplicates)

    def start(self, watch: bool = True) -> None:
        """Start the warm-up thread and, if `watch`, the index watcher and duplicate detection."""
        if watch:
            self.repository.get_listing()  # records the file identities before the first update
            self.watcher.start()
            self.duplicates.enable_automatic_detection()
            self._threads.append(
                threading.Thread(target=self._poll_duplicate_detection, daemon=True)
            )
        self._threads.append(
            threading.Thread(target=self._run_warm_up_and_keepalive_loop, daemon=True)
        )
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        self.watcher.close()
        for thread in self._threads:
            thread.join()
        self.duplicates.close()
        self._exit_stack.close()

    def classify_indexed_shape(self, key: str, model_name: str | None) -> Classification:
        path = self.shape_files.get_verified_path(key)
        return self.classification.classify_file(path, model_name)

    def _poll_duplicate_detection(self) -> None:
        while not self._closed.wait(_LABEL_POLL_INTERVAL_SECONDS):
            with suppress(UserError):  # a user's request will report the same error
                self.duplicates.refresh_detection_if_labeled()

    def _run_warm_up_and_keepalive_loop(self) -> None:
        """Preload the encoders once a shape is encoded, then keep a reader subprocess alive."""
        while not self._closed.wait(_WARM_UP_DELAY_SECONDS) and not self.index.has_embeddings():
            pass
        for warm_up in (self.index.warm_up, self._run_warm_up_search):
            if not self._closed.is_set():
                with suppress(UserError, OSError):  # a user's search will report the same error
                    warm_up()
        while not self._closed.wait(_KEEP_ALIVE_INTERVAL_SECONDS):
            run_in_subprocess(os.getpid)

    def _run_warm_up_search(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "warm_up.off")
            path.write_bytes(_TETRAHEDRON_OFF)
            self.index.search(path, 1)
