"""Cosine similarity between gluon-car's SigLIP embeddings and the reference implementation's."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Peer, sample_paths_evenly
from benchmarks.library.queries import IMAGE_STYLES, write_image
from gluon_car import read_shape
from gluon_car.base.paths import get_cache_directory
from gluon_car.encoders.base import EncoderInput
from gluon_car.encoders.siglip import REPOSITORY, REVISION, SiglipEncoder, load_siglip

TEXTS = [
    "office chair", "a 3d model of a hex nut", "An  M4 Bolt, 20 mm long!", "it's a T-Rex (toy)",
    "fauteuil à bascule", "a very long text " * 30,
]  # fmt: skip
IMAGE_COUNT = 12
MIN_COSINES = {"float32": 0.9999, "int8": 0.97}


def write_test_images(data_directory, output_directory):
    """Write alternating canonical views and synthetic images, and return their paths."""
    rng = np.random.default_rng(0)
    paths = [Path(output_directory, f"{index}.png") for index in range(IMAGE_COUNT)]
    for index, mesh_path in enumerate(sample_paths_evenly(data_directory, "**/*.off", IMAGE_COUNT)):
        if index % 2:
            write_image(mesh_path, paths[index], rng, IMAGE_STYLES[index % 3])
        else:
            Image.fromarray(EncoderInput(read_shape(mesh_path)).canonical_view).save(paths[index])
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="a directory of OFF files")
    parser.add_argument("--peer-python", required=True, help="a Python with requirements-peers.txt")
    options = parser.parse_args()
    model_directory = load_siglip().directory
    with tempfile.TemporaryDirectory() as directory:
        image_paths = write_test_images(options.data, directory)
        peer = Peer(options.peer_python, "benchmarks.library.peer_siglip")
        expected_images, expected_texts = peer.call(
            "compute_embeddings",
            repository=REPOSITORY,
            revision=REVISION,
            cache_directory=get_cache_directory().absolute() / "huggingface",
            image_paths=image_paths,
            texts=TEXTS,
        )
        peer.close()
        images = [Image.open(path).convert("RGB") for path in image_paths]
    is_accurate = True
    for precision, min_cosine in MIN_COSINES.items():
        encoder = SiglipEncoder(model_directory, precision)
        for name, actual, expected in (
            ("images", [encoder.encode_image(image) for image in images], expected_images),
            ("texts", encoder.encode_texts(TEXTS), expected_texts),
        ):
            cosines = np.vecdot(actual, expected)
            print(f"{precision}, {name}: mean {cosines.mean():.5f}, min {cosines.min():.5f}")
            is_accurate &= cosines.min() >= min_cosine
    sys.exit(None if is_accurate else f"a cosine is below its minimum: {MIN_COSINES}")


if __name__ == "__main__":
    main()
