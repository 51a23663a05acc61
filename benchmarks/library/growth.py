"""Search accuracy of an index that grew from name plates, against one that was built at once.

Each file is encoded once, without SigLIP, and both indexes get those features.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.library.search import score_ranking
from gluon_car import Index, build_index
from gluon_car.library.indexing import feature_extraction
from tests.support import parts
from tests.support.mesh_variants import write_mesh


def cache_features():
    """Return a context in which each path's features are extracted only once."""
    extract_file_features, features_by_path = feature_extraction.extract_file_features, {}

    def get_features(path, **options):
        if path not in features_by_path:
            features_by_path[path] = extract_file_features(path, **options)
        return features_by_path[path]

    return mock.patch.object(feature_extraction, "extract_file_features", get_features)


def measure_map(index_directory, classes_by_name):
    """Return the mAP of the shapes in `classes_by_name`, each as a query of the whole index."""
    average_precisions = []
    with Index(index_directory) as index:
        entries = index.list_entries()
        for entry in (entry for entry in entries if entry.name in classes_by_name):
            names = [match.path.name for match in index.ask(entry, len(entries)).matches]
            classes = [classes_by_name.get(name) for name in names if name != entry.name]
            is_relevant = np.array([name == classes_by_name[entry.name] for name in classes])
            average_precisions.append(score_ranking(is_relevant)[1])
    return np.mean(average_precisions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="OFF files in class directories")
    parser.add_argument("--plates", type=int, default=1040)
    parser.add_argument("--shapes-per-class", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, cache_features():
        library, grown, built = (Path(directory, name) for name in ("library", "grown", "built"))
        for number in range(options.plates):
            write_mesh(library / f"{number}.stl", parts.make_name_plate(f"Room {number:04}"))
        build_index(library, grown, words=False)
        classes_by_name = {}
        for class_directory in sorted({path.parent for path in options.data.rglob("*.off")}):
            for path in sorted(class_directory.glob("*.off"))[: options.shapes_per_class]:
                shutil.copy(path, library)
                classes_by_name[path.name] = class_directory
        for index_directory in (grown, built):
            build_index(library, index_directory, words=False)
            score = 100 * measure_map(index_directory, classes_by_name)
            print(f"{index_directory.name}: mAP {score:.1f} on {len(classes_by_name)} shapes")


if __name__ == "__main__":
    main()
