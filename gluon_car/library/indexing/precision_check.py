"""Detection of stored embeddings that were computed with faulty int8 inference.

Earlier versions did not validate int8 against float32, and int8 is inaccurate on ARM. An index can
move between machines, so a sample of its shapes is re-encoded and compared with the stored vectors.
"""

from pathlib import Path

import numpy as np

from gluon_car.base.errors import BadFileError
from gluon_car.base.progress import print_notice
from gluon_car.library.constants import SIGLIP
from gluon_car.library.indexing.feature_extraction import ExtractionJob, FeatureExtractor
from gluon_car.library.indexing.up_axis_priors import load_up_axis_prior
from gluon_car.library.storage.compression import to_unit_vectors
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import EmbeddingStore, get_embedding_stores
from gluon_car.library.storage.entry_repository import EntryRepository
from gluon_car.library.storage.entry_writer import IndexedFile
from gluon_car.library.storage.schema import VERIFIED_SETTING

_SAMPLE_SIZE = 5
_MIN_SIMILARITY = 0.85  # correct int8 gives 0.98 or more, and ARM's about 0.55


def discard_invalid_embeddings(
    database: IndexDatabase, files: list[IndexedFile], extractor: FeatureExtractor
) -> None:
    """Clear each embedding store of `database` that differs from the output of `extractor`.

    The comparison uses a sample of the unchanged `files`. The index is marked as verified if at
    least one stored embedding was compared.
    """
    files = sorted(files, key=lambda file: file.id)  # in the order in which they were encoded
    indices = np.unique(np.linspace(0, len(files) - 1, _SAMPLE_SIZE if files else 0).astype(int))
    sample = [files[index] for index in indices]
    with database.open_transaction():
        stores = get_embedding_stores(database)
    jobs = [
        ExtractionJob(
            file.source, tuple(stores), load_up_axis_prior(database, Path(file.source.name))
        )
        for file in sample
    ]
    results = [result for _, result in extractor.run_jobs(jobs, len(jobs))]
    repository, invalid_names, is_compared = EntryRepository(database), set(), False
    with database.open_transaction(write=True):
        for file, features in zip(sample, results, strict=True):
            (entry,) = repository.list_entries([file.id])
            # A newer reader can return another shape, and SigLIP's view depends on the rotation.
            if isinstance(features, BadFileError) or features.face_count != entry.face_count:
                continue
            (rotation,) = repository.get_upright_rotations([file.id])
            is_same_view = np.allclose(rotation, features.upright_rotation, atol=1e-4)
            for name, store in stores.items():
                if store.has_embeddings(file.id) and (name != SIGLIP or is_same_view):
                    is_compared = True
                    if (
                        _compute_similarity(store, file.id, features.embeddings[name])
                        < _MIN_SIMILARITY
                    ):
                        invalid_names.add(name)
        for name in invalid_names:
            stores[name].clear()
        if is_compared:
            database.set_setting(VERIFIED_SETTING, True)
    if invalid_names:
        print_notice(
            f"The {' and '.join(sorted(invalid_names))} embeddings in {database.directory} were "
            f"computed with faulty int8 inference (cosine similarity below {_MIN_SIMILARITY} to "
            "recomputed samples). Recomputing them."
        )


def _compute_similarity(store: EmbeddingStore, entry_id: int, embeddings: np.ndarray) -> float:
    """Return the mean cosine similarity of `embeddings` to the vectors of `entry_id` in `store`.

    Each row of `embeddings` (vectors, dimension) is compared with its nearest stored vector.
    """
    stored = store.read_raw([entry_id])[0]
    if not stored.any() and (projection := store.load_projection()):
        stored, embeddings = store.read_codes([entry_id])[0], projection.compress(embeddings)
    return float((to_unit_vectors(embeddings) @ to_unit_vectors(stored).T).max(axis=1).mean())
