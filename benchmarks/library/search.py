"""Search and labeling accuracy for each query type, through the CLI with default settings.

    python -m benchmarks.library.search --data PSB-train --work scratch

Classes are numbered from 0 in path order. The settings were tuned on the even ones, so scores are
also reported for the odd ones alone ("held out"). Point clouds, images and copies are generated
from held-out shapes only. The index is built on a flat copy of the files, so that no path holds a
class name. `--subset N` keeps only the first N shapes of every second held-out class.
"""

import argparse
import json
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.harness import run_command
from benchmarks.library import queries

PARTS = ("meshes", "rotations", "texts", "labels", "scans", "images", "copies")
# PSB class names that are ambiguous without their parent class.
FULL_CLASS_NAMES = {
    "F117": "F117 stealth airplane", "commercial": "commercial airplane",
    "multi_fuselage": "multi fuselage airplane", "enterprise_like": "starship enterprise",
    "rectangular": "rectangular table", "round": "round table", "barren": "barren tree",
    "palm": "palm tree", "tank": "storage tank",
}  # fmt: skip


def run_json_command(command_name, *arguments):
    """Run a gluon-car command, print its time and peak memory, and return its parsed JSON."""
    output, seconds, megabytes = run_command(command_name, *arguments, "--json")
    result = json.loads(output)
    work = f"{result['described']} encoded" if command_name == "index" else f"{len(result)} results"
    print(f"  [{command_name}: {work} in {seconds:.1f} s, {megabytes:.0f} MB]", flush=True)
    return result


def score_ranking(is_relevant):
    """Return whether the first match is relevant, and the average precision."""
    precisions = np.cumsum(is_relevant) / np.arange(1, len(is_relevant) + 1)
    return is_relevant[0], precisions[is_relevant].mean()


def print_scores(title, class_indices, scores):
    """Print the mean of each score column, over all rows and over the held-out classes' rows."""
    scores = np.reshape(scores, (len(class_indices), -1))
    is_held_out = np.array(class_indices) % 2 == 1
    subsets = {} if is_held_out.all() else {"all": scores}
    subsets["held out"] = scores[is_held_out]
    for name, subset in subsets.items():
        percentages = " / ".join(f"{100 * mean:.1f}" for mean in subset.mean(axis=0))
        print(f"{title}, {name} ({len(subset)}): {percentages}", flush=True)


class SearchBenchmark:
    """Has one `evaluate_<part>` method for each name in PARTS."""

    def __init__(self, data_directory, work_directory, query_count, subset_size=None):
        self.work_directory, self.query_count = work_directory, query_count
        self.mesh_paths = sorted(data_directory.rglob("*.off"))
        self.class_directories = sorted({path.parent for path in self.mesh_paths})
        if subset_size:
            self.mesh_paths = [
                path
                for directory in self.class_directories[1::4]
                for path in sorted(directory.glob("*.off"))[:subset_size]
            ]
        self.class_indices_by_stem = {
            path.stem: self.class_directories.index(path.parent) for path in self.mesh_paths
        }
        self.directory_names = [directory.name for directory in self.class_directories]
        self.class_names = [FULL_CLASS_NAMES.get(name, name) for name in self.directory_names]

    @cached_property
    def library(self):
        return self.generate_queries(
            "library",
            ".off",
            lambda source, target, _: shutil.copy(source, target),
            self.mesh_paths,
        )

    @cached_property
    def index_directory(self):
        return self.build_index(self.library, "index")

    def build_index(self, library, name):
        run_json_command("index", library, "--out", self.work_directory / name)
        return self.work_directory / name

    def get_class_index(self, path):
        """Return the class of a mesh or of a generated query, from its file's stem."""
        return self.class_indices_by_stem[Path(path).stem]

    def generate_queries(self, name, suffix, write_query, mesh_paths=None, **options):
        """Return a directory with a query for each mesh, by default a sample of held-out ones."""
        if mesh_paths is None:
            held_out = [path for path in self.mesh_paths if self.get_class_index(path) % 2]
            count = self.query_count
            mesh_paths = sorted({held_out[i * len(held_out) // count] for i in range(count)})
        directory = self.work_directory / name
        for path in mesh_paths:
            query_path = (directory / path.name).with_suffix(suffix)
            if not query_path.exists():
                query_path.parent.mkdir(parents=True, exist_ok=True)
                rng = np.random.default_rng(list(path.name.encode()))
                write_query(path, query_path, rng, **options)
        return directory

    def score_class_retrieval(self, title, query_directory, index_directory):
        """Score each query's ranking of the library, excluding the mesh it was generated from."""
        results = run_json_command(
            "search", query_directory, "--index", index_directory, "--top", len(self.mesh_paths)
        )
        scores = []
        for result in results:
            query = Path(result["query"])
            paths = [Path(match["path"]) for match in result["matches"]]
            is_relevant = [
                self.get_class_index(path) == self.get_class_index(query)
                for path in paths
                if path.stem != query.stem
            ]
            scores.append(score_ranking(np.array(is_relevant)))
        class_indices = [self.get_class_index(result["query"]) for result in results]
        print_scores(f"{title}: top-1 / mAP", class_indices, scores)
        return results

    def score_source_retrieval(self, title, query_directory):
        """Score how often a query's first match is the mesh it was generated from."""
        results = run_json_command(
            "search", query_directory, "--index", self.index_directory, "--top", 1
        )
        is_correct = [
            Path(result["query"]).stem == Path(result["matches"][0]["path"]).stem
            for result in results
        ]
        class_indices = [self.get_class_index(result["query"]) for result in results]
        print_scores(f"{title}: source mesh first", class_indices, is_correct)

    def score_labels(self, title, rows, expected_labels):
        class_indices = [self.get_class_index(row["path"]) for row in rows]
        scores = [
            [row["label"] == expected_labels[class_index], not row["label"]]
            for row, class_index in zip(rows, class_indices, strict=True)
        ]
        print_scores(f"{title}: correct / null", class_indices, scores)

    def label_by_names(self, names):
        return run_json_command(
            "label", "--index", self.index_directory, "--classes", ",".join(names)
        )

    def label_by_examples(self, class_directories, seed):
        """Label from three random examples per class. The examples' own rows are omitted."""
        rng, examples_directory = np.random.default_rng(seed), self.work_directory / "examples"
        shutil.rmtree(examples_directory, ignore_errors=True)
        example_paths = set()
        for directory in class_directories:
            (examples_directory / directory.name).mkdir(parents=True)
            for path in rng.permutation(sorted(directory.glob("*.off")))[:3]:
                example_paths.add(str(self.library / path.name))
                shutil.copy(path, examples_directory / directory.name)
        rows = run_json_command(
            "label", "--index", self.index_directory, "--examples", examples_directory
        )
        return [row for row in rows if row["path"] not in example_paths]

    def evaluate_meshes(self):
        self.score_class_retrieval("By mesh", self.library, self.index_directory)

    def evaluate_rotations(self):
        library = self.generate_queries(
            "rotated", ".ply", queries.write_rotated_mesh, self.mesh_paths
        )
        index_directory = self.build_index(library, "rotated index")
        self.score_class_retrieval("All randomly rotated", library, index_directory)

    def evaluate_texts(self):
        class_indices = sorted(set(self.class_indices_by_stem.values()))
        arguments = [f"--text={self.class_names[index]}" for index in class_indices]
        results = run_json_command(
            "search", *arguments, "--index", self.index_directory, "--top", len(self.mesh_paths)
        )
        scores = []
        for class_index, result in zip(class_indices, results, strict=True):
            match_classes = [self.get_class_index(match["path"]) for match in result["matches"]]
            scores.append([*score_ranking(np.equal(match_classes, class_index)), result["close"]])
        print_scores("By class name: top-1 / mAP / close", class_indices, scores)

    def evaluate_labels(self):
        """Score labeling with all classes, where null is wrong, then rejection with a few."""
        self.score_labels(
            "label --classes", self.label_by_names(self.class_names), self.class_names
        )
        rows = [
            row for seed in range(3) for row in self.label_by_examples(self.class_directories, seed)
        ]
        self.score_labels("label --examples, 3 seeds", rows, self.directory_names)

        subset = range(1, len(self.class_directories), 10)
        for flag, rows in {
            "--classes": self.label_by_names([self.class_names[i] for i in subset]),
            "--examples": self.label_by_examples([self.class_directories[i] for i in subset], 0),
        }.items():
            is_null = np.array([row["label"] is None for row in rows])
            is_in_subset = np.array([self.get_class_index(row["path"]) in subset for row in rows])
            print(
                f"label {flag} with {len(subset)} held-out classes: null for "
                f"{is_null[is_in_subset].mean():.1%} of their shapes, and "
                f"{is_null[~is_in_subset].mean():.1%} of the others"
            )

    def evaluate_scans(self):
        for point_count in (4000, 30000):
            directory = self.generate_queries(
                f"scans {point_count}", ".ply", queries.write_point_cloud, point_count=point_count
            )
            self.score_source_retrieval(f"A scan of {point_count:,} points", directory)

    def evaluate_images(self):
        for style in queries.IMAGE_STYLES:
            directory = self.generate_queries(style, ".jpg", queries.write_image, style=style)
            title = f"By image, {style}"
            results = self.score_class_retrieval(title, directory, self.index_directory)
            print(f"  close: {np.mean([result['close'] for result in results]):.1%}")

    def evaluate_copies(self):
        directory = self.generate_queries(
            "copies", ".stl", queries.write_rotated_mesh, scale_and_subdivide=True
        )
        self.score_source_retrieval("A rotated, scaled and subdivided copy", directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="OFF files in class directories")
    parser.add_argument("--work", required=True, type=Path, help="caches indexes and queries")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--count", type=int, default=100, help="generated queries of each type")
    parser.add_argument("--subset", type=int, help="shapes per class, for a quick comparison")
    options = parser.parse_args()
    benchmark = SearchBenchmark(
        options.data.resolve(), options.work.resolve(), options.count, options.subset
    )
    for part in options.parts:
        getattr(benchmark, f"evaluate_{part}")()


if __name__ == "__main__":
    main()
