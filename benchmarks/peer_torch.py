"""The peer: the paper's equations in idiomatic PyTorch. It runs in the peers' environment."""

import re

import numpy as np
import safetensors.torch
import torch
from torch import nn

from benchmarks.harness import serve_peer_requests


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.conv2, self.bn2 = (
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.downsample = nn.Identity()
        if stride == 2:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class CAR(nn.Module):
    def __init__(self, C, cameras, k1=2, k2=8):
        super().__init__()
        self.k1, self.k2 = k1, k2
        self.register_buffer("cameras", cameras, persistent=False)
        self.fc1, self.norm1 = nn.Linear(C + 6, C // 4), nn.BatchNorm1d(C // 4)
        self.fc2, self.norm2 = nn.Linear(C // 4, C // 2), nn.BatchNorm1d(C // 2)
        self.fc3, self.norm3 = nn.Linear(C // 2, C, bias=False), nn.BatchNorm1d(C)
        self.fc, self.norm = nn.Linear(C, C), nn.BatchNorm1d(C)

    def forward(self, x):
        (_, C, H, W), M = x.shape, len(self.cameras)
        f = x.permute(0, 2, 3, 1).reshape(-1, M * H * W, C)
        region_index = torch.arange(M * H * W, device=x.device)
        view = region_index // (H * W)
        with torch.no_grad():
            distances = (f * f).sum(-1)[:, None] - 2 * f @ f.mT
            same_view = (
                distances.view(-1, M, H * W, M, H * W).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
            )
            is_diagonal = torch.eye(H * W, dtype=torch.bool, device=x.device)
            same_view = same_view.masked_fill(is_diagonal, torch.inf).flatten(1, 2)
            same_view_indices = (
                same_view.topk(self.k1, largest=False).indices + (view * H * W)[:, None]
            )
            other_view_indices = (
                distances.masked_fill_(view[:, None] == view, torch.inf)
                .topk(self.k2, largest=False)
                .indices
            )
            index = torch.cat([same_view_indices, other_view_indices], -1)
        v = self.cameras[view]
        hw = torch.stack([region_index // W % H / (H - 1), region_index % W / (W - 1)], 1)
        dv = v[index] - v[:, None]
        geometry = torch.cat([dv, dv.square().sum(-1, keepdim=True), hw[index] - hw[:, None]], -1)
        d = torch.cat([f[:, :, None].expand(*index.shape, C), geometry.to(f.dtype)], -1).flatten(
            0, 2
        )
        q = self.norm3(
            self.fc3(self.norm2(self.fc2(self.norm1(self.fc1(d).relu_())).relu_()))
        ).sigmoid()
        neighbors = f[torch.arange(len(f), device=x.device)[:, None, None], index]
        y = (neighbors * q.view_as(neighbors)).max(2).values
        y = self.norm(self.fc(y.flatten(0, 1)).relu_())
        return x + y.view(-1, H, W, C).permute(0, 3, 1, 2)


class Network(nn.Module):
    """The parameters have torchvision's names, so the ImageNet file loads unchanged."""

    def __init__(self, classes, cameras=None):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            self.add_module(
                f"layer{stage}",
                nn.Sequential(ResidualBlock(inputs, outputs), ResidualBlock(outputs, outputs)),
            )
        self.cars = nn.ModuleList(
            nn.Identity() if cameras is None else CAR(256, cameras) for _ in range(2)
        )
        self.dropout, self.fc = nn.Dropout(0.5), nn.Linear(512, classes)
        self.register_buffer(
            "mean", 255 * torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False
        )
        self.register_buffer(
            "deviation", 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False
        )
        self.layout = torch.contiguous_format

    def forward(self, views):
        x = ((views.flatten(0, 1) - self.mean) / self.deviation).contiguous(
            memory_format=self.layout
        )
        x = self.layer2(
            self.layer1(nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1))
        )
        for residual, car in zip(self.layer3, self.cars, strict=True):
            x = car(residual(x))
        descriptor = self.layer4(x).mean((2, 3)).view(len(views), -1, 512).mean(1)
        return self.fc(self.dropout(descriptor)), descriptor


def load_carnet(weights, cameras):
    state = {}
    for name, value in safetensors.torch.load_file(weights).items():
        name = re.sub(r"^res(\d)_", lambda m: f"layer{int(m[1]) - 1}.", name)
        name = re.sub(r"^added4_(\d)\.(mlp\.|output\.)?", r"cars.\1.", name).replace(
            "classifier", "fc"
        )
        name = name.replace("gamma", "weight").replace("beta", "bias").replace("from_source", "fc1")
        if not name.startswith("pixels") and "/" not in name:
            state[name] = (
                value.flatten(1) if name.startswith("cars") and value.ndim == 4 else value
            ).float()
    for car in ("cars.0", "cars.1"):
        parts = [state[f"{car}.fc1.weight"], state.pop(f"{car}.from_geometry.weight")]
        state[f"{car}.fc1.weight"] = torch.cat(parts, 1)
    network = Network(len(state["fc.bias"]), torch.tensor(cameras))
    network.load_state_dict(state)
    return network


def compute_descriptors(weights, views, cameras=None):
    """Return each shape's descriptor. Without `cameras`, `weights` is the ImageNet file."""
    if cameras:
        network = load_carnet(weights, cameras)
    else:
        network = Network(1000)
        network.load_state_dict(safetensors.torch.load_file(weights))
    with torch.inference_mode():
        return [
            network.eval()(shape[None])[1][0].tolist()
            for shape in torch.tensor(np.load(views)).float()
        ]


def prepare_job(weights, views, cameras, setting, training, batch_size, device="cpu"):
    """Return a function that runs over all shapes in the file `views`.

    For prediction they start in the CPU's memory. For training they are already on `device`, so the
    peer pays nothing for loading data.
    """
    network = load_carnet(weights, cameras).train(training).to(device)
    if "channels-last" in setting:
        network.layout = torch.channels_last
        network.to(memory_format=torch.channels_last)
    torch._inductor.config.freezing = not training
    torch.backends.cudnn.benchmark = True
    model = torch.compile(network, dynamic=False) if "compile" in setting else network
    optimizer = torch.optim.SGD(network.parameters(), 1e-4, 0.9, weight_decay=5e-4)
    batches = torch.tensor(np.load(views), device=device if training else "cpu").split(batch_size)

    def run_batches():
        for batch in batches:
            with (
                torch.set_grad_enabled(training),
                torch.autocast(device, torch.bfloat16, enabled="bfloat16" in setting),
            ):
                logits = model(batch.to(device).float())[0]
            if training:
                labels = torch.arange(len(batch), device=device) % logits.shape[1]
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits.float(), labels).backward()
                optimizer.step()
        logits.cpu()  # waits for the device

    return run_batches


if __name__ == "__main__":
    import torch._inductor.config

    serve_peer_requests(prepare_job, compute_descriptors)
