"""An index with only the point pair encoder, for duplicate detection tests and benchmarks.

It has the same entries as a default index and builds ten times faster, but its search quality is
poor.
"""

from contextlib import closing

from gluon_car.library.constants import PAIRS
from gluon_car.library.indexing.update import create_index, update_index
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import add_embedding_store, get_embedding_stores


def build_point_pair_index(library, index_directory, extractor_factory=None):
    """Create or update the index of `library` in `index_directory`, and return the result.

    `extractor_factory` is as in `update_index`.
    """
    create_index(index_directory)
    with closing(IndexDatabase(index_directory)) as database, database.open_transaction(write=True):
        if not get_embedding_stores(database):
            add_embedding_store(database, PAIRS, vector_count=1)
    return update_index(library, index_directory, words=False, extractor_factory=extractor_factory)
