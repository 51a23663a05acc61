"""The PCA projection of a growing index, on synthetic embeddings."""

import hashlib
from contextlib import closing

import numpy as np
import pytest

from gluon_car.base.distances import l2_normalize
from gluon_car.library.constants import PAIRS
from gluon_car.library.storage import embedding_store
from gluon_car.library.storage.database import IndexDatabase, create_database

SAMPLE_SIZE, PLATE_COUNT, OTHER_COUNT, DIMENSION = 64, 150, 250, 160


def create_embeddings():
    """Return near-identical embeddings that vary in half of the dimensions, then diverse ones."""
    rng = np.random.default_rng(0)
    plates = 1 + 0.05 * rng.normal(size=(PLATE_COUNT, DIMENSION)) * (np.arange(DIMENSION) < 80)
    centers = 1 + rng.normal(size=(10, DIMENSION))
    others = centers[rng.integers(10, size=OTHER_COUNT)] + rng.normal(size=(OTHER_COUNT, DIMENSION))
    return l2_normalize(np.concatenate([plates, others]))[:, None].astype(np.float32)


def build_store(directory, id_batches):
    """Build an embedding store in `directory`, with one update for each of `id_batches`.

    Returns the similarity matrix of the shapes after the first `PLATE_COUNT`, and the number of
    embeddings written.
    """
    embeddings, encoding_count = create_embeddings(), 0
    directory.mkdir()
    create_database(directory)
    with closing(IndexDatabase(directory)) as database, database.open_transaction(write=True):
        embedding_store.add_embedding_store(database, PAIRS, 1)
        store = embedding_store.get_embedding_stores(database)[PAIRS]
        for entry_ids in id_batches:
            hashes = [(id_, hashlib.sha256(b"%d" % id_).hexdigest()) for id_ in entry_ids]
            database.connection.executemany(
                "INSERT INTO entries (id, sha256) VALUES (?, ?)", hashes
            )
            while pending_ids := sorted(store.find_pending_ids()):
                store.write_embeddings({id_: embeddings[id_ - 1] for id_ in pending_ids})
                store.refit_projection()
                encoding_count += len(pending_ids)
        codes = store.read_codes(range(PLATE_COUNT + 1, len(embeddings) + 1))[:, 0]
        raw_count = database.fetch_value("SELECT count(*) FROM pairs_raw")
    assert raw_count <= embedding_store.MAX_RAW_SHAPES + 1
    return codes @ codes.T, encoding_count


@pytest.mark.parametrize("max_raw_shapes", [1000, 100])
def test_incremental_index_matches_single_update_index(tmp_path, monkeypatch, max_raw_shapes):
    monkeypatch.setattr(embedding_store, "PCA_SAMPLE_SIZE", SAMPLE_SIZE)
    monkeypatch.setattr(embedding_store, "MAX_RAW_SHAPES", max_raw_shapes)
    entry_ids = range(1, PLATE_COUNT + OTHER_COUNT + 1)
    expected, _ = build_store(tmp_path / "once", [entry_ids])
    batches = [entry_ids[:PLATE_COUNT], entry_ids[PLATE_COUNT:]]
    similarities, encoding_count = build_store(tmp_path / "grown", batches)
    np.testing.assert_allclose(similarities, expected, atol=0.01)
    assert (encoding_count == len(entry_ids)) == (max_raw_shapes > len(entry_ids))
