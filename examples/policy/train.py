"""Trains a small recurrent policy in PyTorch, and exports it for any number of agents.

An agent sees where it is but not how fast it moves, so it needs a memory to come to rest at the origin.
usage: python train.py policy.onnx
"""
import sys

import torch

MEMORY, DT = 16, 0.1


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(2, MEMORY)
        self.head = torch.nn.Linear(MEMORY, 2)

    def forward(self, position, memory):
        memory = self.cell(position, memory)
        return self.head(memory).tanh(), memory


torch.manual_seed(1)
policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
for _ in range(200):  # the gradient goes through the physics
    position, velocity, memory, loss = torch.rand(64, 2) * 2 - 1, 0, torch.zeros(64, MEMORY), 0
    for _ in range(50):
        thrust, memory = policy(position, memory)
        velocity = velocity + DT * thrust
        position = position + DT * velocity
        loss = loss + position.norm(dim=1).mean()
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
    optimizer.step()

inputs, outputs = ["position", "memory"], ["thrust", "next_memory"]
torch.onnx.export(
    policy.eval(),
    (torch.zeros(4, 2), torch.zeros(4, MEMORY)),
    sys.argv[1],
    input_names=inputs,
    output_names=outputs,
    dynamic_axes={name: {0: "agents"} for name in inputs + outputs},
    dynamo=False,
)
