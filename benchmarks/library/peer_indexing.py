"""The indexing baseline: trimesh, pyrender and SigLIP in PyTorch. Runs in the peers' Python."""

import numpy as np
import torch
from transformers import SiglipVisionModel

from benchmarks.harness import serve_peer_requests
from benchmarks.peer_pyrender import pyrender, render_views


def prepare_job(paths, axes, model_directory, use_bfloat16):
    dtype = torch.bfloat16 if use_bfloat16 else torch.float32
    renderer = pyrender.OffscreenRenderer(224, 224)
    model = SiglipVisionModel.from_pretrained(model_directory, dtype=dtype).eval()

    @torch.inference_mode()
    def embed_shape(path):
        views = torch.tensor(np.stack([color for color, _ in render_views(renderer, path, axes)]))
        pixels = views.permute(0, 3, 1, 2).to(dtype) / 127.5 - 1
        return model(pixels).pooler_output.mean(0)

    return lambda: [embed_shape(path) for path in paths]


if __name__ == "__main__":
    serve_peer_requests(prepare_job)
