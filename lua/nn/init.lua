--- Layers of neural networks, under PyTorch's names.
local entries = require("moth.internal.entries")
local layer = require("moth.nn.layer")
local tree = require("moth.nn.tree")

---@class moth.nn
---@field [string] moth.nn.Module the classes
local nn = { Module = require("moth.nn.module"), Parameter = layer.Parameter, Buffer = layer.Buffer }

nn.isinstance = tree.isinstance
nn.functional_call = require("moth.nn.functional_call")

for _, group in ipairs({ "containers", "weighted", "norms", "stateless", "losses" }) do
  for name, class in entries(require("moth.nn." .. group)) do
    nn[name] = class
  end
end

return nn
