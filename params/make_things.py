"""Write things.safetensors: the SigLIP embedding of each name in things.txt."""

import numpy as np
import safetensors.numpy

from gluon_car.encoders.siglip import (
    VOCABULARY_EMBEDDINGS_PATH,
    encode_class_names,
    load_siglip,
    read_vocabulary,
)


def main() -> None:
    encoder = load_siglip()
    embeddings = encode_class_names(encoder, read_vocabulary()).astype(np.float16)
    safetensors.numpy.save_file(
        {"vectors": embeddings}, VOCABULARY_EMBEDDINGS_PATH, {"siglip": encoder.identity}
    )


if __name__ == "__main__":
    main()
