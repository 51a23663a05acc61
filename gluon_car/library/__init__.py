"""A search index over a directory of shapes (the library). `index.Index` is the query interface.

Each module or package imports only from those listed after it:

    cleanup                        moves of duplicate files to a trash directory, with undo
    index, label_csv               the public interface; label export
    duplicates, label_prediction   duplicate detection; zero-shot and few-shot labels
    annotations                    user categories, labels and keepers
    search                         shape, text and image queries
    indexing                       change detection, feature extraction and updates
    storage                        the SQLite database, embedding compression and migrations
    types, thresholds, constants   value types and tuned parameters
"""
