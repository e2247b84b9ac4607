--- The layers that normalize.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local layer = require("moth.nn.layer")
local master_copy = require("moth.wrappers.autograd.master_copy")
local moth = require("moth")

local FLAG, Buffer, Parameter = layer.FLAG, layer.Buffer, layer.Parameter
local EPSILON = layer.kind("a number from 0", function(eps) return type(eps) == "number" and eps >= 0 end)
local MOMENTUM = layer.kind(
  layer.FRACTION.wanted .. ", or false for the mean of all batches",
  function(momentum) return momentum == false or layer.FRACTION.accepts(momentum) end
)

local SHAPE, EPS = { "normalized_shape", layer.sizes(1) }, { "eps", EPSILON, 1e-5 }
local AFFINE = { "elementwise_affine", FLAG, true }

local function layer_norm(self, x)
  local shape = self.normalized_shape
  return (moth.layer_norm(x, shape, self.weight, self.bias, self.eps))
end

local function rms_norm(self, x) return (moth.rms_norm(x, self.normalized_shape, self.weight, self.eps)) end

local function add_weight(self, place)
  if self.elementwise_affine then self.weight = Parameter(moth.ones(self.normalized_shape, place)) end
end

local function add_affine(self, place)
  self.weight = self.elementwise_affine and Parameter(moth.ones(self.normalized_shape, place)) or nil
  self.bias = self.weight and self.bias and Parameter(moth.zeros(self.normalized_shape, place)) or nil
end

---@param self moth.nn.Module
---@param place table
local function add_statistics(self, place)
  local size = self.num_features
  if self.affine then
    self.weight = Parameter(moth.ones(size, place))
    self.bias = Parameter(moth.zeros(size, place))
  end
  if self.track_running_stats then
    self.running_mean = Buffer(moth.zeros(size, place))
    self.running_var = Buffer(moth.ones(size, place))
    self.num_batches_tracked = Buffer(moth.zeros({}, { dtype = "int64", device = place.device }))
  end
end

--- The tensor in which a running statistic is updated: the buffer itself, or a 16-bit buffer's float32 master copy.
---@param buffer any
---@return moth.Tensor?
local function accumulator(buffer)
  if not moth.is_tensor(buffer) or buffer:element_size() ~= 2 or rawget(buffer, "_handlers") then return buffer end
  local old = rawget(buffer, "_master")
  local master = master_copy(buffer, old)
  if old or rawget(master, "_handlers") then return master end
  -- A trace does not know the alias, so it captures the master as a constant, and each replay updates that.
  rawset(buffer, "_master", native.alias(master):keep())
  return master_copy(buffer, buffer._master)
end

---@param name string
---@param ranks table<integer, true> of the inputs that it takes
---@param shapes string those inputs' shapes, for the error
---@return moth.nn.Module
local function batch_norm(name, ranks, shapes)
  local function forward(self, x)
    errors.check(moth.is_tensor(x), name, "the input", "a tensor", x)
    if not ranks[x:ndim()] then
      errors.raise("%s: the input must be %s, got {%s}", name, shapes, table.concat(x:shape(), ", "))
    end
    local mean, var, count = self.running_mean, self.running_var, self.training and self.num_batches_tracked
    if self.training and not self.track_running_stats then
      mean, var, count = nil, nil, nil
    end
    local momentum = self.momentum or (count and 1 / (count:item() + 1)) or 0
    local means, vars = self.training and accumulator(mean) or mean, self.training and accumulator(var) or var
    local y = moth.batch_norm(x, means, vars, self.weight, self.bias, self.training or not mean, momentum, self.eps)
    if mean and not rawequal(means, mean) then mean:copy_(means) end
    if var and not rawequal(vars, var) then var:copy_(vars) end
    if count then count:add_(1) end
    return y
  end
  return layer.define(name, {
    { "num_features", layer.COUNT },
    EPS,
    { "momentum", MOMENTUM, 0.1 },
    { "affine", FLAG, true },
    { "track_running_stats", FLAG, true },
  }, forward, add_statistics)
end

return {
  LayerNorm = layer.define("LayerNorm", { SHAPE, EPS, AFFINE, { "bias", FLAG, true } }, layer_norm, add_affine),
  RMSNorm = layer.define("RMSNorm", { SHAPE, { "eps", EPSILON, optional = true }, AFFINE }, rms_norm, add_weight),
  BatchNorm1d = batch_norm("BatchNorm1d", { [2] = true, [3] = true }, "{N, C} or {N, C, L}"),
  BatchNorm2d = batch_norm("BatchNorm2d", { [4] = true }, "{N, C, H, W}"),
}
