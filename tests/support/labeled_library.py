"""A library of tetrahedra with its index and annotations, without an HTTP server."""

import itertools
import shutil
from typing import ClassVar

import numpy as np

from gluon_car import Index
from gluon_car.library.annotations import FileTracker
from gluon_car.library.annotations.location import get_state_directory
from gluon_car.library.constants import PAIRS
from gluon_car.library.indexing.shape_features import extract_file_features
from gluon_car.library.indexing.update import create_index
from gluon_car.server.services.labels import LabelService
from gluon_car.server.services.shapes import ShapeRepository
from tests.support.quick_index import build_point_pair_index
from tests.support.writers import encode_binary_stl, encode_off

_TETRAHEDRON_VERTICES = np.array([[0, 0, 0], [8, 0, 0], [0, 12, 0], [0, 0, 16]])
_TETRAHEDRON_FACES = [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]


def encode_tetrahedron(seed, suffix=".off"):
    """Return a mesh file whose geometry is unique to `seed`."""
    offsets = np.random.default_rng(seed).integers(-24, 24, (4, 3)) / 8
    encode = encode_binary_stl if suffix == ".stl" else encode_off
    return encode(_TETRAHEDRON_VERTICES + offsets, _TETRAHEDRON_FACES)


class _CachingExtractor:
    """A feature extractor that caches by file content, and returns a placeholder embedding."""

    precision = "float32"
    _features_by_content: ClassVar = {}

    def __init__(self, _database, library, _sample_path):
        self._library = library

    def encode(self, encoder_input, _expected_count):
        return np.resize(np.abs(encoder_input.shape.vertices), (1, 64)).astype(np.float32) / 200

    def run_jobs(self, jobs, _expected_count):
        for job in jobs:
            path = self._library / job.source.name
            key = path if path.suffix == ".gltf" else job.source.sha256  # it has dependencies
            if key not in self._features_by_content:
                self._features_by_content[key] = extract_file_features(
                    path, self._library, job.up_axis_prior, {PAIRS: self}, [PAIRS]
                )
            yield job.source, self._features_by_content[key]


class LabeledLibrary:
    """The index, repository and label service of `directory`. Call `update` after file changes."""

    def __init__(self, directory):
        self.directory, self.index, self._seeds = directory, None, itertools.count(1000)

    @property
    def index_directory(self):
        return get_state_directory(self.directory.resolve()) / "index"

    def write(self, name, seed=None):
        """Write the mesh of `seed`, by default a new one, as `name`."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            encode_tetrahedron(next(self._seeds) if seed is None else seed, path.suffix)
        )

    def open(self, directory=None, *, rebuild_index=False):
        """Index `directory`, by default the current one, and open or reopen its services."""
        self.close()
        self.directory = directory or self.directory
        if rebuild_index:
            shutil.rmtree(self.index_directory)
        create_index(self.index_directory)
        self.index, self._tracker = Index(self.index_directory), FileTracker(self.directory)
        self.repository = ShapeRepository(self.index, self._tracker)
        self.labels = LabelService(self.repository)
        self.repository.get_listing()  # the server lists the index before it updates it
        self.update()

    def close(self):
        if self.index:
            self.index.close()
            self._tracker.close()
            self.index = None

    def update_index(self):
        build_point_pair_index(self.directory, self.index_directory, _CachingExtractor)

    def update(self):
        self.update_index()
        self.labels.sync_with_index()

    def get_entries(self):
        return {entry.name: entry for entry in self.repository.get_listing(refresh=True).entries}

    def set_label(self, label, *names):
        return self.labels.label_entries([self.get_entries()[name] for name in names], label)

    def get_labels(self):
        entries, labels = self.get_entries(), self.repository.get_labels()
        return {name: labels[entry.id] for name, entry in entries.items() if entry.id in labels}
