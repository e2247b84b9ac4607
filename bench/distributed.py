"""An epoch of the Fashion-MNIST example, under DistributedDataParallel with gloo. distributed.lua is its twin."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import torch.nn.functional as F
from small import read_bytes
from torch import distributed, nn


def rank_epoch(rank: int, ranks: int, batch: int) -> float:
    torch.manual_seed(0)
    images = read_bytes("train-images-idx3-ubyte.gz", 16).view(-1, 784) / 255
    labels = read_bytes("train-labels-idx1-ubyte.gz", 8).long()
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = torch.randperm(len(labels)).split(batch)
    start = perf_counter()
    for rows in batches:
        rows = rows.tensor_split(ranks)[rank]
        F.cross_entropy(model(images.index_select(0, rows)), labels.index_select(0, rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return perf_counter() - start


def epoch(ranks: int, batch: int) -> float:
    if ranks == 1:
        return rank_epoch(0, 1, batch)
    with TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen(
                [sys.executable, "-B", __file__, f"{folder}/store", str(rank), str(ranks), str(batch)],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
            )
            for rank in range(ranks)
        ]
        return [float(process.communicate()[0].split()[-1]) for process in processes][0]


if __name__ == "__main__":
    rank, ranks, batch = map(int, sys.argv[2:])
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=ranks)
    print(rank_epoch(rank, ranks, batch))
    distributed.destroy_process_group()
