"""SigLIP's reference implementation: Transformers in float32. Runs in the peers' Python."""

import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

from benchmarks.harness import serve_peer_requests


@torch.inference_mode()
def compute_embeddings(repository, revision, cache_directory, image_paths, texts):
    """Return the image embeddings and the text embeddings, as nested lists."""
    load_options = {"revision": revision, "cache_dir": cache_directory}
    images = [Image.open(path).convert("RGB") for path in image_paths]
    inputs = AutoProcessor.from_pretrained(repository, **load_options)(
        text=texts, images=images, padding="max_length", truncation=True, return_tensors="pt"
    )
    output = AutoModel.from_pretrained(repository, **load_options)(**inputs)
    return output.image_embeds.tolist(), output.text_embeds.tolist()


if __name__ == "__main__":
    serve_peer_requests(None, compute_embeddings)
