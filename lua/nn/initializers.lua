--- `nn.init`: the functions that fill a parameter. Each writes its tensor without recording that, and returns it.
local errors = require("moth.internal.errors")
local exact = require("moth.internal.exact")
local layer = require("moth.nn.layer")
local moth = require("moth")

local NUMBER = layer.NUMBER
local GAIN, MEAN, STD = { "gain", NUMBER, 1 }, { "mean", NUMBER, 0 }, { "std", NUMBER, 1 }
local GENERATOR =
  { "generator", layer.kind("a generator", function(value) return type(value) == "userdata" end), optional = true }

local init = {}

-- Those of linear maps and convolutions are 1, and that of leaky_relu depends on its slope.
local GAINS = { linear = 1, sigmoid = 1, tanh = 5 / 3, relu = math.sqrt(2), selu = 3 / 4 }

--- The factor by which an activation needs larger weights, to keep the variance of its input.
---@param nonlinearity string
---@param param number? the negative slope of leaky_relu
---@return number
function init.calculate_gain(nonlinearity, param)
  errors.check(param == nil or NUMBER.accepts(param), "calculate_gain", "the slope", NUMBER.wanted, param)
  if nonlinearity == "leaky_relu" then return math.sqrt(2 / (1 + exact.power(param or 0.01, 2))) end
  local gain = GAINS[nonlinearity] or tostring(nonlinearity):gsub("_transpose", ""):find("^conv[123]d$") and 1
  local wanted = '"linear", "sigmoid", "tanh", "relu", "leaky_relu", "selu" or a convolution, such as "conv2d"'
  errors.check(gain, "calculate_gain", "nonlinearity", wanted, nonlinearity)
  return gain --[[@as number]]
end

--- Defines a function of a tensor and these arguments. An empty tensor is left as it is.
---@param name string
---@param least_ndim integer
---@param signature moth.nn.Argument[]
---@param fill fun(t: moth.Tensor, given: table<string, any>)
local function define(name, least_ndim, signature, fill)
  local bind = layer.binder(name, { { "tensor", layer.TENSOR }, unpack(signature) })
  init[name] = function(...)
    local given = bind(...)
    local t = given.tensor
    if t:ndim() < least_ndim then
      errors.raise("%s: needs a tensor of at least %d dimensions, got %s", name, least_ndim, layer.show_shape(t))
    end
    if t:numel() > 0 then moth.no_grad(moth.scope, fill, t, given) end
    return t
  end
end

--- The options with which to draw numbers for `t`.
---@return table
local function drawn_for(t, dtype, given)
  if not t:is_floating_point() then errors.raise("init: needs a float dtype, got %s", t:dtype()) end
  return { dtype = dtype, device = t:device(), generator = given.generator }
end

define("zeros_", 0, {}, function(t) t:zero_() end)
define("ones_", 0, {}, function(t) t:fill_(1) end)
define("constant_", 0, { { "val", NUMBER } }, function(t, given) t:fill_(given.val) end)

define("eye_", 2, {}, function(t)
  if t:ndim() > 2 then errors.raise("eye_: needs a matrix, got %s", layer.show_shape(t)) end
  t:zero_():diagonal():fill_(1)
end)

define("dirac_", 3, { { "groups", layer.COUNT, 1 } }, function(t, given)
  if t:size(1) % given.groups ~= 0 then
    errors.raise("dirac_: %d groups do not divide %d channels", given.groups, t:size(1))
  end
  local centre = t:zero_()
  while centre:ndim() > 2 do
    centre = centre:select(3, math.floor(centre:size(3) / 2) + 1)
  end
  centre:view({ given.groups, -1, t:size(2) }):diagonal(0, 2, 3):fill_(1)
end)

define(
  "uniform_",
  0,
  { { "a", NUMBER, 0 }, { "b", NUMBER, 1 }, GENERATOR },
  function(t, given) t:uniform_(given.a, given.b, { generator = given.generator }) end
)

define(
  "normal_",
  0,
  { MEAN, STD, GENERATOR },
  function(t, given) t:normal_(given.mean, given.std, { generator = given.generator }) end
)

--- Beyond this many standard deviations, float64 cannot tell the normal distribution's quantiles apart.
local FARTHEST = 7

define("trunc_normal_", 0, { MEAN, STD, { "a", NUMBER, -2 }, { "b", NUMBER, 2 }, GENERATOR }, function(t, given)
  local low, high = (given.a - given.mean) / given.std, (given.b - given.mean) / given.std
  if not (given.std > 0 and low <= high and low < FARTHEST and high > -FARTHEST) then
    errors.raise("trunc_normal_: needs std > 0 and a <= b, and that interval within %d std of the mean", FARTHEST)
  end
  local ends = (moth.tensor({ low, high }, { dtype = "float64" }) / math.sqrt(2)):erf()
  local draws = moth.rand(t:shape(), drawn_for(t, "float64", given)):mul_(ends[2] - ends[1]):add_(ends[1]):erfinv_()
  t:copy_(draws:mul_(given.std * math.sqrt(2)):add_(given.mean):clamp_(given.a, given.b))
end)

--- Defines the uniform and the normal form of a scheme, which gives the standard deviation from a weight's fans.
---@param name string
---@param signature moth.nn.Argument[]
---@param std_of fun(given: table<string, any>, fan_in: integer, fan_out: integer): number
local function define_scaled(name, signature, std_of)
  for _, form in ipairs({ "uniform_", "normal_" }) do
    define(name .. "_" .. form, 2, signature, function(t, given)
      local std = std_of(given, t:numel() / t:size(1), t:numel() / t:size(2))
      local is_normal, bound = form == "normal_", math.sqrt(3) * std
      t[form](t, is_normal and 0 or -bound, is_normal and std or bound, { generator = given.generator })
    end)
  end
end

define_scaled(
  "xavier",
  { GAIN, GENERATOR },
  function(given, fan_in, fan_out) return given.gain * math.sqrt(2 / (fan_in + fan_out)) end
)

define_scaled(
  "kaiming",
  {
    { "a", NUMBER, 0 },
    { "mode", layer.one_of("fan_in", "fan_out"), "fan_in" },
    { "nonlinearity", layer.kind("a string", function(value) return type(value) == "string" end), "leaky_relu" },
    GENERATOR,
  },
  function(given, fan_in, fan_out)
    return init.calculate_gain(given.nonlinearity, given.a) / math.sqrt(given.mode == "fan_in" and fan_in or fan_out)
  end
)

-- With the signs of R's diagonal, Q is uniformly distributed (Mezzadri, 2007).
define("orthogonal_", 2, { GAIN, GENERATOR }, function(t, given)
  local rows, columns = t:size(1), t:numel() / t:size(1)
  local options = drawn_for(t, t:dtype() == "float64" and "float64" or "float32", given)
  local q, r = moth.linalg.qr(moth.randn({ math.max(rows, columns), math.min(rows, columns) }, options))
  q = moth.where(r:diagonal():lt(0), -q, q) * given.gain
  t:copy_((rows < columns and q:t() or q):reshape(t:shape()))
end)

return init
