"""Search accuracy on real asset packs and printer kits, through the CLI with default settings.

    python -m benchmarks.library.real_libraries --data checkouts --work scratch

`--data` holds clones of the repositories in `real_libraries.yaml`, from the GitHub accounts
KayKit-Game-Assets, prusa3d and VoronDesign, and of EliSchwartz/imagenet-sample-images. Parameters
were tuned on the "development" libraries only.
"""

import argparse
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import yaml

from benchmarks.library.queries import write_one_sided_scan
from benchmarks.library.search import run_json_command
from gluon_car.shapes.file_access import list_referenced_files

PARTS = ("texts", "photographs", "scans")
_SPLITS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text("utf-8"))
_PHOTOGRAPH_REPOSITORY = "imagenet-sample-images"


def copy_library(config, data_directory, library):
    """Copy the selected files with their buffers and textures, and return the shapes' paths."""
    paths = []
    for repository, pattern in config["sources"].items():
        source = data_directory / repository
        for path in sorted(source.rglob(f"*{config['suffix']}")):
            if re.fullmatch(pattern, path.stem):
                paths.append(library / repository / path.relative_to(source))
                for file_path in (path, *list_referenced_files(path)):
                    target = library / repository / file_path.relative_to(source)
                    if not target.exists():
                        target.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy(file_path, target)
    return paths


def create_cases(config, paths, options, scan_directory):
    """Yield each query's group, its CLI argument and its answer, which is None if it has none."""
    if "photographs" in options.parts:
        directory = options.data / _PHOTOGRAPH_REPOSITORY
        absent_answers = dict.fromkeys(config.get("absent_photographs", []))
        for name, answer in (config.get("photographs", {}) | absent_answers).items():
            yield "Photograph", next(directory.glob(f"n????????_{name}.JPEG")), answer
    if "scans" in options.parts and config["suffix"] == ".stl":
        scan_directory.mkdir(exist_ok=True)
        for path in paths[:: options.scan_stride]:
            if not (scan_path := scan_directory / f"{path.stem}.ply").exists():
                write_one_sided_scan(
                    path, scan_path, np.random.default_rng(list(path.name.encode()))
                )
            yield "One-sided scan with its floor", scan_path, f"{re.escape(path.stem)}$"
    if "texts" in options.parts:
        for text, answer in (config["texts"] | dict.fromkeys(config["absent"])).items():
            yield "Text", f"--text={text}", answer
        for text, answer in config.get("colors", {}).items():
            yield "Color", f"--text={text}", answer
        for path in paths:
            yield "Exact name", f"--text={path.stem}", f"{re.escape(path.stem)}$"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=lambda text: Path(text).resolve())
    parser.add_argument("--work", required=True, type=Path, help="caches indexes and scans")
    parser.add_argument("--split", choices=_SPLITS, default="held out")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--scan-stride", type=int, default=2, help="scans every Nth part")
    options = parser.parse_args()
    outcomes = defaultdict(list)
    for name, config in _SPLITS[options.split].items():
        root = options.work.resolve() / name
        paths = copy_library(config, options.data, root / "library")
        run_json_command("index", root / "library", "--out", root / "index")
        if not (cases := list(create_cases(config, paths, options, root / "scans"))):
            continue
        arguments = [argument for _, argument, _ in cases]
        results = run_json_command("search", *arguments, "--index", root / "index", "--top", 1)
        for (group, _, answer), result in zip(cases, results, strict=True):
            stem = Path(result["matches"][0]["path"]).stem
            is_correct = answer is not None and bool(re.match(answer, stem))
            if answer is None:
                outcomes[f"{group}: absent, but called close"].append(result["close"])
            else:
                outcomes[f"{group}: first result right"].append(is_correct)
            if is_correct:
                outcomes[f"{group}: right, but called not close"].append(not result["close"])
            if is_correct != result["close"] or (answer and not is_correct):
                query = Path(result["query"]).name
                print(f"  {query} -> {stem} (right: {is_correct}, close: {result['close']})")
    for title, values in sorted(outcomes.items()):
        print(f"{title}: {sum(values)} of {len(values)} ({np.mean(values):.0%})")


if __name__ == "__main__":
    main()
