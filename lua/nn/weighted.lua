--- The layers that multiply by a weight or look one up.
local errors = require("moth.internal.errors")
local layer = require("moth.nn.layer")
local moth = require("moth")
local tree = require("moth.nn.tree")

local COUNT, FLAG, Parameter = layer.COUNT, layer.FLAG, layer.Parameter

--- Makes `weight`, and `bias` if it is wanted, uniform within 1 / sqrt(fan_in).
---@param self moth.nn.Module
---@param shape integer[] of the weight
---@param outputs integer
---@param place table
local function add_weights(self, shape, outputs, place)
  local fan_in = 1
  for dim = 2, #shape do
    fan_in = fan_in * shape[dim]
  end
  local function uniform(sizes) return Parameter(moth.rand(sizes, place):mul_(2):sub_(1):div_(math.sqrt(fan_in))) end
  self.weight = uniform(shape)
  self.bias = self.bias and uniform({ outputs }) or nil
  tree.declare(self, "bias", "parameter")
end

local linear = moth.linear
local Linear = layer.define(
  "Linear",
  { { "in_features", COUNT }, { "out_features", COUNT }, { "bias", FLAG, true } },
  function(self, x) return (linear(x, self.weight, self.bias)) end,
  function(self, place) add_weights(self, { self.out_features, self.in_features }, self.out_features, place) end
)

local function along(sizes, dim) return type(sizes) == "table" and sizes[dim] or sizes end

--- Makes the `build` of a convolution. A transposed one has its input channels first.
---@param name string
---@param dims integer
---@param is_transposed boolean?
---@return fun(self: moth.nn.Module, place: table)
local function with_filters(name, dims, is_transposed)
  return function(self, place)
    local inputs, outputs, groups = self.in_channels, self.out_channels, self.groups
    if inputs % groups ~= 0 or outputs % groups ~= 0 then
      errors.raise("%s: %d groups do not divide both %d and %d channels", name, groups, inputs, outputs)
    end
    local shape = is_transposed and { inputs, outputs / groups } or { outputs, inputs / groups }
    for dim = 1, dims do
      shape[2 + dim] = along(self.kernel_size, dim)
      errors.check(
        self.padding ~= "same" or along(self.stride, dim) == 1,
        name,
        "the stride",
        '1 for a padding of "same"',
        along(self.stride, dim)
      )
    end
    add_weights(self, shape, outputs, place)
  end
end

local INPUTS, OUTPUTS = { "in_channels", COUNT }, { "out_channels", COUNT }
local GROUPS, BIAS = { "groups", COUNT, 1 }, { "bias", FLAG, true }

--- The distance between the first and the last tap of a convolution's kernel.
---@param self moth.nn.Module
---@param dim integer among the spatial ones
---@return integer
local function reach(self, dim) return along(self.dilation, dim) * (along(self.kernel_size, dim) - 1) end

--- A convolution's padding, as `pad` takes it.
---@param self moth.nn.Module
---@param dims integer
---@return integer[]
local function widths_of_padding(self, dims)
  local widths = {}
  for dim = dims, 1, -1 do
    local side = along(self.padding, dim)
    local total = side == "same" and reach(self, dim) or side == "valid" and 0 or 2 * side
    table.insert(widths, math.floor(total / 2))
    table.insert(widths, math.ceil(total / 2))
  end
  return widths
end

---@param dims integer
---@return moth.nn.Module
local function convolution(dims)
  local name, op = "Conv" .. dims .. "d", "conv" .. dims .. "d"
  local sizes, margins, words = layer.sizes(1, dims), layer.sizes(0, dims), layer.one_of("same", "valid")
  local padding = layer.kind(
    margins.wanted .. ", or " .. words.wanted,
    function(value) return margins.accepts(value) or words.accepts(value) end
  )
  local function forward(self, x)
    local zeros = self.padding
    if self.padding_mode ~= "zeros" then
      x, zeros = moth.pad(x, widths_of_padding(self, dims), self.padding_mode), 0
    end
    return (moth[op](x, self.weight, self.bias, self.stride, zeros, self.dilation, self.groups))
  end
  return layer.define(name, {
    INPUTS,
    OUTPUTS,
    { "kernel_size", sizes },
    { "stride", sizes, 1 },
    { "padding", padding, 0 },
    { "dilation", sizes, 1 },
    GROUPS,
    BIAS,
    { "padding_mode", layer.one_of("zeros", "reflect", "replicate", "circular"), "zeros" },
  }, forward, with_filters(name, dims))
end

--- The output_padding with which a transposed convolution of `x` ends in the last of these sizes.
---@param self moth.nn.Module
---@param x moth.Tensor
---@param wanted any
---@return integer[]
local function padding_for(self, x, wanted)
  errors.check(moth.is_tensor(self.weight), self._name, "the weight", "a tensor", self.weight)
  local dims, extra = self.weight:ndim() - 2, {}
  errors.check(moth.is_tensor(x), self._name, "the input", "a tensor", x)
  local is_shape = errors.is_table(wanted) and (#wanted == dims or #wanted == x:ndim())
  errors.check(is_shape, self._name, "output_size", "a list of the result's sizes, or of its spatial ones", wanted)
  for dim = 1, dims do
    local stride, size = along(self.stride, dim), wanted[#wanted - dims + dim]
    errors.check(type(size) == "number" or errors.is_tracer(size), self._name, "each output size", "a number", size)
    local least = (x:size(dim - dims - 1) - 1) * stride + reach(self, dim) + 1 - 2 * along(self.padding, dim)
    if size < least or size >= least + stride then
      errors.raise("%s: output_size must be from %d to %d, got %d", self._name, least, least + stride - 1, size)
    end
    extra[dim] = size - least
  end
  return extra
end

---@param dims integer
---@return moth.nn.Module
local function transposed_convolution(dims)
  local name, op = "ConvTranspose" .. dims .. "d", "conv_transpose" .. dims .. "d"
  local sizes, margins = layer.sizes(1, dims), layer.sizes(0, dims)
  local function forward(self, x, output_size)
    output_size = errors.is_table(output_size) and output_size.output_size or output_size -- it may be named
    local extra = output_size and padding_for(self, x, output_size) or self.output_padding
    return (moth[op](x, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation))
  end
  return layer.define(name, {
    INPUTS,
    OUTPUTS,
    { "kernel_size", sizes },
    { "stride", sizes, 1 },
    { "padding", margins, 0 },
    { "output_padding", margins, 0 },
    GROUPS,
    BIAS,
    { "dilation", sizes, 1 },
  }, forward, with_filters(name, dims, true))
end

local PReLU = layer.define(
  "PReLU",
  { { "num_parameters", COUNT, 1 }, { "init", layer.NUMBER, 0.25 } },
  function(self, x) return (moth.prelu(x, self.weight)) end,
  function(self, place)
    self.weight = Parameter(moth.full({ self.num_parameters }, self.init --[[@as number]], place))
  end
)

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
  Conv1d = convolution(1),
  Conv2d = convolution(2),
  Conv3d = convolution(3),
  ConvTranspose1d = transposed_convolution(1),
  ConvTranspose2d = transposed_convolution(2),
  PReLU = PReLU,
  Embedding = Embedding,
}
