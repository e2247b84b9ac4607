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

local function add_channel_weights(self, size, place)
  self.weight = self.affine and Parameter(moth.ones(size, place)) or nil
  self.bias = self.affine and Parameter(moth.zeros(size, place)) or nil
end

---@param self moth.nn.Module
---@param place table
local function add_statistics(self, place)
  local size = self.num_features
  add_channel_weights(self, size, place)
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

--- The running statistics to give an op, which updates them in training.
---@param self moth.nn.Module
---@return moth.Tensor? means
---@return moth.Tensor? variances
local function running_statistics(self)
  if not self.training then return self.running_mean, self.running_var end
  if not self.track_running_stats then return nil, nil end
  return accumulator(self.running_mean), accumulator(self.running_var)
end

--- Rounds the statistics that an op has updated into their buffers, if they are master copies.
---@param self moth.nn.Module
---@param means moth.Tensor?
---@param variances moth.Tensor?
local function store_statistics(self, means, variances)
  if means and not rawequal(means, self.running_mean) then self.running_mean:copy_(means) end
  if variances and not rawequal(variances, self.running_var) then self.running_var:copy_(variances) end
end

local function batch_norm(self, x)
  local means, vars = running_statistics(self)
  local count = self.training and self.track_running_stats and self.num_batches_tracked
  local momentum = self.momentum or (count and 1 / (count:item() + 1)) or 0
  local y = moth.batch_norm(x, means, vars, self.weight, self.bias, self.training or not means, momentum, self.eps)
  store_statistics(self, means, vars)
  if count then count:add_(1) end
  return y
end

local function instance_norm2d(self, x)
  local images, means, vars = x:ndim() == 3 and x:unsqueeze(1) or x, running_statistics(self)
  local own = self.training or not means
  local y = moth.instance_norm(images, means, vars, self.weight, self.bias, own, self.momentum or 0, self.eps)
  store_statistics(self, means, vars)
  return x:ndim() == 3 and y:squeeze(1) or y
end

--- A layer that may keep statistics for each channel.
---@param name string
---@param normalize fun(self: moth.nn.Module, x: moth.Tensor): moth.Tensor
---@param ranks table<integer, true> of the inputs that it takes
---@param shapes string those inputs' shapes, for the error
---@return moth.nn.Module
local function channel_norm(name, normalize, ranks, shapes)
  local function forward(self, x)
    errors.check(moth.is_tensor(x), name, "the input", "a tensor", x)
    if not ranks[x:ndim()] then errors.raise("%s: the input must be %s, got %s", name, shapes, layer.show_shape(x)) end
    return (normalize(self, x))
  end
  return layer.define(name, {
    { "num_features", layer.COUNT },
    EPS,
    { "momentum", MOMENTUM, 0.1 },
    { "affine", FLAG, normalize == batch_norm },
    { "track_running_stats", FLAG, normalize == batch_norm },
  }, forward, add_statistics)
end

local function group_norm(self, x) return (moth.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)) end

local function add_groups(self, place)
  if self.num_channels % self.num_groups ~= 0 then
    errors.raise("GroupNorm: %d groups do not divide %d channels", self.num_groups, self.num_channels)
  end
  add_channel_weights(self, self.num_channels, place)
end

local OF_GROUPS = { { "num_groups", layer.COUNT }, { "num_channels", layer.COUNT }, EPS, { "affine", FLAG, true } }

return {
  LayerNorm = layer.define("LayerNorm", { SHAPE, EPS, AFFINE, { "bias", FLAG, true } }, layer_norm, add_affine),
  RMSNorm = layer.define("RMSNorm", { SHAPE, { "eps", EPSILON, optional = true }, AFFINE }, rms_norm, add_weight),
  GroupNorm = layer.define("GroupNorm", OF_GROUPS, group_norm, add_groups),
  BatchNorm1d = channel_norm("BatchNorm1d", batch_norm, { [2] = true, [3] = true }, "{N, C} or {N, C, L}"),
  BatchNorm2d = channel_norm("BatchNorm2d", batch_norm, { [4] = true }, "{N, C, H, W}"),
  InstanceNorm2d = channel_norm(
    "InstanceNorm2d",
    instance_norm2d,
    { [3] = true, [4] = true },
    "{N, C, H, W} or {C, H, W}"
  ),
}
