"""Runs the Python of docs/pytorch.md, and records its text, its model's weights and what they give for an image.

usage: python spec/system/manual/record.py    (needs torch and safetensors)
"""

import re
from pathlib import Path

import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
(block,) = re.findall(r"```python\n(.*?)```", (HERE / "../../../docs/pytorch.md").read_text(), re.DOTALL)

torch.manual_seed(1)
names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
exec(block, names)

model, image = names["model"], names["images"][:1]
weights = {name: t.half() for name, t in model.state_dict().items()}  # which halves the file
model.load_state_dict(weights)
save_file({**weights, "image": image, "scores": model(image).detach()}, HERE / "net.safetensors", {"python": block})
