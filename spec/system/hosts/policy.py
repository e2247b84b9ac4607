"""Plays the frames of examples/policy/main.c on ONNX Runtime, and prints what that program should.

usage: python spec/system/hosts/policy.py >spec/system/hosts/policy.txt
"""
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("examples/policy/policy.onnx")
position, velocity, memory = (np.zeros((301, width), np.float32) for width in (2, 2, 16))
count = 0
for frame in range(400):
    before, count = count, 1 + 3 * min(frame % 200, 200 - frame % 200)
    for i in range(before, count):
        position[i], velocity[i], memory[i] = (np.cos(i + frame), np.sin(i + frame)), 0, 0
    inputs = {"position": position[:count], "memory": memory[:count]}
    thrust, memory[:count] = session.run(["thrust", "next_memory"], inputs)
    velocity[:count] += np.float32(0.1) * thrust
    position[:count] += np.float32(0.1) * velocity[:count]
    if frame % 60 == 0:
        distance, (x, y) = np.linalg.norm(position[:count], axis=1).mean(), thrust[-1]
        print(f"frame {frame:3}: {count:3} agents, mean distance {distance:.4f}, last thrust {x:7.4f} {y:7.4f}")
