--- The layers that have no parameters: each calls one op, with the arguments that it was made with.
local Module = require("moth.nn.module")
local layer = require("moth.nn.layer")
local moth = require("moth")

local FLAG, INDEX, NUMBER = layer.FLAG, layer.INDEX, layer.NUMBER
local SIZES, MARGINS = layer.sizes(1, 2), layer.sizes(0, 2)
local INPLACE = { "inplace", FLAG, false }
local KERNEL, STRIDE = { "kernel_size", SIZES }, { "stride", SIZES, optional = true }
local PADDING, CEIL_MODE = { "padding", MARGINS, 0 }, { "ceil_mode", FLAG, false }

---@type table<string, moth.nn.Module>
local layers = {}

---@param name string
---@param signature moth.nn.Argument[]
---@param forward fun(self: moth.nn.Module, x: moth.Tensor): moth.Tensor
local function define(name, signature, forward) layers[name] = layer.define(name, signature, forward) end

local relu, relu_ = moth.relu, moth.relu_
define("ReLU", { INPLACE }, function(self, x) return ((self.inplace and relu_ or relu)(x)) end)
define("SiLU", { INPLACE }, function(self, x) return (self.inplace and moth.silu_ or moth.silu)(x) end)
define(
  "LeakyReLU",
  { { "negative_slope", NUMBER, 0.01 }, INPLACE },
  function(self, x) return (self.inplace and moth.leaky_relu_ or moth.leaky_relu)(x, self.negative_slope) end
)
define(
  "ELU",
  { { "alpha", NUMBER, 1 }, INPLACE },
  function(self, x) return (self.inplace and moth.elu_ or moth.elu)(x, self.alpha) end
)
define(
  "GELU",
  { { "approximate", layer.one_of("none", "tanh"), "none" } },
  function(self, x) return moth.gelu(x, { approximate = self.approximate }) end
)
define(
  "Softplus",
  { { "beta", NUMBER, 1 }, { "threshold", NUMBER, 20 } },
  function(self, x) return moth.softplus(x, self.beta, self.threshold) end
)
define("Sigmoid", {}, function(_, x) return moth.sigmoid(x) end)
define("Tanh", {}, function(_, x) return moth.tanh(x) end)
define("Softmax", { { "dim", INDEX } }, function(self, x) return moth.softmax(x, self.dim) end)
define("LogSoftmax", { { "dim", INDEX } }, function(self, x) return moth.log_softmax(x, self.dim) end)

define("Dropout", { { "p", layer.FRACTION, 0.5 }, INPLACE }, function(self, x)
  if not self.training then return x end
  return self.inplace and moth.mul_(x, moth.dropout(moth.ones_like(x), self.p)) or moth.dropout(x, self.p)
end)

define(
  "Flatten",
  { { "start_dim", INDEX, 2 }, { "end_dim", INDEX, -1 } },
  function(self, x) return moth.flatten(x, self.start_dim, self.end_dim) end
)

-- PyTorch's fifth argument is return_indices, which the op lacks.
local NO_INDICES = { "return_indices", layer.kind("false", function(value) return value == false end), false }
define(
  "MaxPool2d",
  { KERNEL, STRIDE, PADDING, { "dilation", SIZES, 1 }, NO_INDICES, CEIL_MODE },
  function(self, x)
    return moth.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
  end
)
define("AvgPool2d", {
  KERNEL,
  STRIDE,
  PADDING,
  CEIL_MODE,
  { "count_include_pad", FLAG, true },
  { "divisor_override", INDEX, optional = true },
}, function(self, x)
  local size, stride, padding = self.kernel_size, self.stride, self.padding
  return moth.avg_pool2d(x, size, stride, padding, self.ceil_mode, self.count_include_pad, self.divisor_override)
end)
define(
  "AdaptiveAvgPool2d",
  { { "output_size", SIZES } },
  function(self, x) return moth.adaptive_avg_pool2d(x, self.output_size) end
)

--- Takes any arguments, so that it can stand in for another layer.
layers.Identity = Module:extend("Identity")
layers.Identity.init = function() end
layers.Identity.forward = function(_, x) return x end

return layers
