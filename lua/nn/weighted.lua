--- The layers that multiply by a weight or look one up.
local errors = require("moth.internal.errors")
local layer = require("moth.nn.layer")
local moth = require("moth")
local tree = require("moth.nn.tree")

local COUNT, FLAG, Parameter = layer.COUNT, layer.FLAG, layer.Parameter

--- Makes `weight`, and `bias` if it is wanted, uniform within 1 / sqrt(fan_in).
---@param self moth.nn.Module
---@param shape integer[] of the weight
---@param place table
local function add_weights(self, shape, place)
  local fan_in = 1
  for dim = 2, #shape do
    fan_in = fan_in * shape[dim]
  end
  local function uniform(sizes) return Parameter(moth.rand(sizes, place):mul_(2):sub_(1):div_(math.sqrt(fan_in))) end
  self.weight = uniform(shape)
  self.bias = self.bias and uniform({ shape[1] }) or nil
  tree.declare(self, "bias", "parameter")
end

local linear = moth.linear
local Linear = layer.define(
  "Linear",
  { { "in_features", COUNT }, { "out_features", COUNT }, { "bias", FLAG, true } },
  function(self, x) return (linear(x, self.weight, self.bias)) end,
  function(self, place) add_weights(self, { self.out_features, self.in_features }, place) end
)

---@param name string
---@param op string
---@param dims integer
---@return moth.nn.Module
local function convolution(name, op, dims)
  local sizes, margins, words = layer.sizes(1, dims), layer.sizes(0, dims), layer.one_of("same", "valid")
  local padding = layer.kind(
    margins.wanted .. ", or " .. words.wanted,
    function(value) return margins.accepts(value) or words.accepts(value) end
  )
  local function forward(self, x)
    return (moth[op](x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups))
  end
  local function build(self, place)
    local inputs, outputs, groups, kernel = self.in_channels, self.out_channels, self.groups, self.kernel_size
    if inputs % groups ~= 0 or outputs % groups ~= 0 then
      errors.raise("%s: %d groups do not divide both %d and %d channels", name, groups, inputs, outputs)
    end
    local shape = { outputs, inputs / groups }
    for dim = 1, dims do
      shape[2 + dim] = type(kernel) == "table" and kernel[dim] or kernel
    end
    add_weights(self, shape, place)
  end
  return layer.define(name, {
    { "in_channels", COUNT },
    { "out_channels", COUNT },
    { "kernel_size", sizes },
    { "stride", sizes, 1 },
    { "padding", padding, 0 },
    { "dilation", sizes, 1 },
    { "groups", COUNT, 1 },
    { "bias", FLAG, true },
  }, forward, build)
end

local function look_up(self, indices) return (moth.embedding(indices, self.weight, self.padding_idx)) end

local function add_embeddings(self, place)
  local rows, padding = self.num_embeddings, self.padding_idx
  local weight = moth.randn({ rows, self.embedding_dim }, place)
  if padding then
    errors.check(padding ~= 0 and math.abs(padding) <= rows, "Embedding", "padding_idx", "from 1 to " .. rows, padding)
    self.padding_idx = padding > 0 and padding or rows + 1 + padding
    weight[padding] = 0
  end
  self.weight = Parameter(weight)
end

local Embedding = layer.define("Embedding", {
  { "num_embeddings", COUNT },
  { "embedding_dim", COUNT },
  { "padding_idx", layer.INDEX, optional = true },
}, look_up, add_embeddings)

return {
  Linear = Linear,
  Conv1d = convolution("Conv1d", "conv1d", 1),
  Conv2d = convolution("Conv2d", "conv2d", 2),
  Embedding = Embedding,
}
