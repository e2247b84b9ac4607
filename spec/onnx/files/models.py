"""Writes four small networks by each of PyTorch's exporters, and to models.npz what ONNX Runtime gives at other sizes.

usage: python models.py     (needs torch, onnx, onnxscript and onnxruntime)
"""
import os, pathlib
import numpy as np, onnx, onnxruntime, torch
from torch import nn
from torch.nn import functional as F

os.chdir(pathlib.Path(__file__).parent)
torch.manual_seed(0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 6), nn.Linear(4, 3)
        self.lstm, self.gru = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True), nn.GRU(10, 4, batch_first=True)

    def forward(self, x):
        y, (h, _) = self.lstm(self.embed(x))
        return self.head(self.gru(y)[0][:, -1]), h


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect")
        layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU6(), nn.BatchNorm2d(8), depthwise, nn.Hardswish(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)
        self.body, self.head, self.gain = nn.Sequential(*layers), nn.Linear(8, 4), nn.Parameter(torch.tensor(1.5))
        self.body(torch.randn(4, 3, 8, 8))

    def forward(self, x):
        y = F.adaptive_avg_pool2d(self.body(x), 1)
        return self.head(y.view(y.size(0), -1)) * self.gain


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(20, 8), nn.Parameter(torch.randn(32, 8))
        self.norm, self.qkv, self.up, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 16), nn.Linear(16, 20)
        self.register_buffer("mask", torch.full((32, 32), -torch.inf).triu(1))
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x):
        batch, length = x.shape
        y = self.embed(x) + self.positions[:length]
        q, k, v = (part.view(batch, length, 2, 4).transpose(1, 2) for part in self.qkv(self.norm(y)).split(8, 2))
        mixed = F.scaled_dot_product_attention(q, k, v, self.mask[:length, :length].expand(batch, 2, -1, -1))
        return self.head(F.gelu(self.up(y + mixed.transpose(1, 2).reshape(batch, length, 8))))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda channels: nn.Sequential(nn.Conv2d(channels, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.top, self.middle, self.bottom, self.merge = block(1), block(4), block(4), block(8)
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        y = self.up(self.bottom(F.avg_pool2d(middle, 2)))
        rows, columns = middle.size(2) - y.size(2), middle.size(3) - y.size(3)
        y = self.merge(torch.cat([middle, F.pad(y, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])], 1))
        y = F.interpolate(F.interpolate(y, scale_factor=2), size=top.shape[2:], mode="bilinear")
        return self.head(torch.cat([top, y], 1)).sigmoid()


IMAGE = {0: "batch", 2: "height", 3: "width"}
NETWORKS = {  # the example that is exported, its dynamic dimensions, and two other inputs
    Recurrent: [torch.randint(20, (2, 7)), {0: "batch"}, torch.randint(20, (3, 7)), torch.randint(20, (1, 7))],
    Convolutional: [torch.randn(2, 3, 16, 18), IMAGE, torch.randn(3, 3, 9, 7), torch.randn(1, 3, 12, 14)],
    Transformer: [torch.randint(20, (2, 6)), {0: "batch", 1: "length"}, torch.randint(20, (3, 11)), torch.randint(20, (1, 1))],
    UNet: [torch.randn(2, 1, 16, 20), IMAGE, torch.randn(3, 1, 10, 15), torch.randn(1, 1, 12, 8)],
}
arrays = {}
for kind, (example, axes, *inputs) in NETWORKS.items():
    network = kind().eval()
    for exporter, options in (("script", dict(dynamic_axes={"x": axes}, opset_version=14)), ("export", dict(dynamic_shapes=(axes,)))):
        name = f"{kind.__name__.lower()}_{exporter}.onnx"
        torch.onnx.export(network, (example,), name, input_names=["x"], dynamo=exporter == "export", external_data=False, **options)
        model = onnx.load(name)
        for node in model.graph.node:
            node.ClearField("metadata_props")  # stack traces
        pathlib.Path(name + ".data").unlink(missing_ok=True)
        onnx.save(model, name, save_as_external_data=name == "unet_export.onnx", location=name + ".data", size_threshold=200)
        for i, x in enumerate(inputs, 1):
            arrays[f"{name}/{i}/0"] = x.numpy()
            arrays |= {f"{name}/{i}/{j}": y for j, y in enumerate(onnxruntime.InferenceSession(name).run(None, {"x": x.numpy()}), 1)}
np.savez_compressed("models.npz", **arrays)
