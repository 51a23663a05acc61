"""The approximate FAISS shortlist, compared with exact search."""

import numpy as np
import pytest

from gluon_car import Index, build_index
from gluon_car.base.distances import l2_normalize
from gluon_car.library.indexing import update
from gluon_car.library.search import snapshot
from gluon_car.library.storage import faiss_index, search_blocks


@pytest.mark.parametrize("seed", range(3))
def test_shortlist_contains_exact_top_ten(seed):
    rng = np.random.default_rng(seed)
    vectors = l2_normalize(rng.normal(1, rng.uniform(0.1, 3, 48), (3000, 48))).astype(np.float32)
    vectors[::7] = 0  # not yet encoded
    blocks = np.split(vectors, [700, 701, 2000])
    index = faiss_index.QuantizedIndex([(len(b), faiss_index.quantize_vectors(b)) for b in blocks])
    for query in l2_normalize(rng.normal(size=(10, 48))).astype(np.float32):
        rows = np.flatnonzero(rng.random(len(vectors)) < rng.uniform(0.002, 1))
        encoded_rows = rows[rows % 7 > 0]
        top_rows = encoded_rows[np.argsort(-vectors[encoded_rows] @ query)[:10]]
        assert set(top_rows) <= set(index.find_nearest_rows(query, rows, 30)) <= set(encoded_rows)


def test_results_match_exact_search_before_and_after_update(indexed_library_copy, monkeypatch):
    library, index_directory = indexed_library_copy
    monkeypatch.setattr(snapshot, "SHORTLIST_SIZE", 5)
    monkeypatch.setattr(snapshot, "_EXTRA_FAISS_ROWS", 3)

    def run_queries(index, *, exact):
        monkeypatch.setattr(search_blocks, "MAX_EXACT_SEARCH_SHAPES", 100 if exact else 0)
        return index.search(library / "cube.off", 3), index.search_text("a sofa", 3)

    def run_queries_in_new_index(*, exact):
        with Index(index_directory) as index:
            return run_queries(index, exact=exact)

    expected = run_queries_in_new_index(exact=True)
    assert run_queries_in_new_index(exact=False) == expected  # no block is written yet
    build_index(library, index_directory)
    paths = sorted(index_directory.glob("search-blocks/*"))
    with monkeypatch.context() as patch:
        patch.delattr(search_blocks, "quantize_vectors")
        assert run_queries_in_new_index(exact=False) == expected
    paths[0].write_bytes(paths[0].read_bytes()[:200])
    assert run_queries_in_new_index(exact=False) == expected

    update.remove_entries(index_directory, ["cube.off"])  # invalidates the block
    results = run_queries_in_new_index(exact=False)
    assert results == run_queries_in_new_index(exact=True) != expected
    monkeypatch.setattr(search_blocks, "MAX_EXACT_SEARCH_SHAPES", 0)
    build_index(library, index_directory)
    new_paths = set(index_directory.glob("search-blocks/*"))
    assert len(new_paths) == len(paths) == 3 and new_paths.isdisjoint(paths)
