"""Score `duplicates --similar` on every version of the STL files in a Git repository's history.

Two versions with one file name are known revisions. A group that joins several names is listed,
since only inspection shows whether they are variants of one part or unrelated.
"""

import argparse
import json
import subprocess
import tempfile
from itertools import combinations
from pathlib import Path

from benchmarks.comparison.duplicates import get_cpu_seconds
from benchmarks.harness import run_command
from tests.support.quick_index import build_point_pair_index


def write_versions(repository, library):
    """Write each distinct version as `library/<name>/<blob ID>.stl`."""

    def run_git(*arguments):
        return subprocess.run(["git", "-C", repository, *arguments], capture_output=True).stdout

    blob_ids = set()
    for line in run_git("log", "--raw", "--no-renames", "--format=").decode().splitlines():
        fields, _, name = line.partition("\t")
        if name.lower().endswith(".stl") and (blob_id := fields.split()[3]) not in blob_ids:
            blob_ids.add(blob_id)
            if content := run_git("cat-file", "blob", blob_id):  # empty for a deletion
                (directory := library / Path(name).stem).mkdir(parents=True, exist_ok=True)
                (directory / f"{blob_id}.stl").write_bytes(content)


def print_scores(library, groups):
    rows = {Path(member["path"]): row for row, group in enumerate(groups) for member in group}
    pairs = [pair for part in library.iterdir() for pair in combinations(part.iterdir(), 2)]
    joined_count = sum(rows.get(first, -1) == rows.get(second) for first, second in pairs)
    print(f"{len(list(library.rglob('*.stl')))} files; known revision pairs joined:", end=" ")
    print(f"{joined_count} of {len(pairs)}. Groups with several names:")
    for group in groups:
        if len(names := {Path(member["path"]).parent.name for member in group}) > 1:
            print(f"  overlap {min(member['overlap'] for member in group):.2f}:", *sorted(names))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--work", type=Path, help="keep the library and its index here for reuse")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.work or Path(temporary_directory)).resolve()
        library, index = directory / "library", directory / "index"
        if not library.exists():
            write_versions(arguments.repository, library)
        build_point_pair_index(library, index)
        start_cpu_seconds = get_cpu_seconds()
        output, _, _ = run_command("duplicates", "--index", index, "--similar", "--json")
        print(f"{get_cpu_seconds() - start_cpu_seconds:.0f} core-s")
        print_scores(library, json.loads(output))


if __name__ == "__main__":
    main()
