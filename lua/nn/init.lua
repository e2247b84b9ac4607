--- Layers of neural networks, under PyTorch's names.
local entries = require("moth.internal.entries")
local layer = require("moth.nn.layer")
local tree = require("moth.nn.tree")

---@class moth.nn
---@field init table<string, fun(...): any> the functions that fill a parameter
---@field [string] moth.nn.Module the classes
local nn = { Module = require("moth.nn.module"), Parameter = layer.Parameter, Buffer = layer.Buffer }

nn.isinstance = tree.isinstance
nn.functional_call = require("moth.nn.functional_call")

for _, group in ipairs({ "containers", "weighted", "norms", "stateless", "losses" }) do
  for name, class in entries(require("moth.nn." .. group)) do
    nn[name] = class
  end
end

--- Each of these modules returns the value of its field, or a table that has it under the same name.
local LOADED_ON_USE = {
  init = "moth.nn.initializers",
  GRU = "moth.nn.recurrent",
  GRUCell = "moth.nn.recurrent",
  LSTM = "moth.nn.recurrent",
  LSTMCell = "moth.nn.recurrent",
  MultiheadAttention = "moth.nn.attention",
  RNN = "moth.nn.recurrent",
  RNNCell = "moth.nn.recurrent",
  TransformerDecoder = "moth.nn.transformer",
  TransformerDecoderLayer = "moth.nn.transformer",
  TransformerEncoder = "moth.nn.transformer",
  TransformerEncoderLayer = "moth.nn.transformer",
}

local metatable = {}

function metatable.__index(_, name)
  if not LOADED_ON_USE[name] then return nil end
  local module = require(LOADED_ON_USE[name])
  nn[name] = rawget(module, name) or module
  return nn[name]
end

--- Loads all the fields, so that a loop finds them.
---@return moth.nn
function metatable.whole()
  for name in entries(LOADED_ON_USE) do
    metatable.__index(nn, name)
  end
  return nn
end

return setmetatable(nn, metatable)
