--- The layers that have no parameters: each calls one op, with the arguments that it was made with.
local Module = require("moth.nn.module")
local entries = require("moth.internal.entries")
local is_list = require("moth.internal.is_list")
local layer = require("moth.nn.layer")
local moth = require("moth")

local FLAG, INDEX, NUMBER = layer.FLAG, layer.INDEX, layer.NUMBER
local SIZES, MARGINS, LENGTH = layer.sizes(1, 2), layer.sizes(0, 2), layer.sizes(1, 1)
local INPLACE = { "inplace", FLAG, false }
local KERNEL, STRIDE = { "kernel_size", SIZES }, { "stride", SIZES, optional = true }
local PADDING, CEIL_MODE = { "padding", MARGINS, 0 }, { "ceil_mode", FLAG, false }

-- PyTorch's fifth argument of MaxPool2d is return_indices, which the op lacks.
local NO_INDICES = { "return_indices", layer.kind("false", function(value) return value == false end), false }
local DIVISOR = { "divisor_override", INDEX, optional = true }
local COUNT_PADDING = { "count_include_pad", FLAG, true }
local KERNEL_1D, STRIDE_1D = { "kernel_size", LENGTH }, { "stride", LENGTH, optional = true }
local PADDING_1D = { "padding", layer.sizes(0, 1), 0 }
local FACTORS = layer.kind(
  "a number, or a list of them",
  function(value) return NUMBER.accepts(value) or is_list(value) end
)
local MODE = layer.one_of("nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic")

---@type table<string, moth.nn.Argument[]>
local SIGNATURES = {
  ReLU = { INPLACE },
  SiLU = { INPLACE },
  LeakyReLU = { { "negative_slope", NUMBER, 0.01 }, INPLACE },
  ELU = { { "alpha", NUMBER, 1 }, INPLACE },
  CELU = { { "alpha", NUMBER, 1 }, INPLACE },
  Hardtanh = { { "min_val", NUMBER, -1 }, { "max_val", NUMBER, 1 }, INPLACE },
  GLU = { { "dim", INDEX, -1 } },
  GELU = { { "approximate", layer.one_of("none", "tanh"), "none" } },
  Softplus = { { "beta", NUMBER, 1 }, { "threshold", NUMBER, 20 } },
  Softmax = { { "dim", INDEX } },
  LogSoftmax = { { "dim", INDEX } },
  Dropout = { { "p", layer.FRACTION, 0.5 }, INPLACE },
  Flatten = { { "start_dim", INDEX, 2 }, { "end_dim", INDEX, -1 } },
  MaxPool2d = { KERNEL, STRIDE, PADDING, { "dilation", SIZES, 1 }, NO_INDICES, CEIL_MODE },
  AvgPool2d = { KERNEL, STRIDE, PADDING, CEIL_MODE, COUNT_PADDING, DIVISOR },
  AdaptiveAvgPool2d = { { "output_size", SIZES } },
  MaxPool1d = { KERNEL_1D, STRIDE_1D, PADDING_1D, { "dilation", LENGTH, 1 }, NO_INDICES, CEIL_MODE },
  AvgPool1d = { KERNEL_1D, STRIDE_1D, PADDING_1D, CEIL_MODE, COUNT_PADDING },
  Upsample = {
    { "size", layer.sizes(1), optional = true },
    { "scale_factor", FACTORS, optional = true },
    { "mode", MODE, "nearest" },
    { "align_corners", FLAG, optional = true },
    { "recompute_scale_factor", FLAG, optional = true },
  },
  PixelShuffle = { { "upscale_factor", layer.COUNT } },
  PixelUnshuffle = { { "downscale_factor", layer.COUNT } },
}

local forward, relu, relu_ = {}, moth.relu, moth.relu_

function forward.ReLU(self, x) return ((self.inplace and relu_ or relu)(x)) end
function forward.SiLU(self, x) return (self.inplace and moth.silu_ or moth.silu)(x) end
function forward.LeakyReLU(self, x)
  return (self.inplace and moth.leaky_relu_ or moth.leaky_relu)(x, self.negative_slope)
end
function forward.ELU(self, x) return (self.inplace and moth.elu_ or moth.elu)(x, self.alpha) end
function forward.GELU(self, x) return moth.gelu(x, { approximate = self.approximate }) end
function forward.Softplus(self, x) return moth.softplus(x, self.beta, self.threshold) end
function forward.Sigmoid(_, x) return moth.sigmoid(x) end
function forward.Tanh(_, x) return moth.tanh(x) end
function forward.Softmax(self, x) return moth.softmax(x, self.dim) end
function forward.LogSoftmax(self, x) return moth.log_softmax(x, self.dim) end
function forward.Flatten(self, x) return moth.flatten(x, self.start_dim, self.end_dim) end
function forward.AdaptiveAvgPool2d(self, x) return moth.adaptive_avg_pool2d(x, self.output_size) end
function forward.LogSigmoid(_, x) return moth.logsigmoid(x) end
function forward.Softsign(_, x) return moth.softsign(x) end
function forward.GLU(self, x) return moth.glu(x, self.dim) end
function forward.PixelShuffle(self, x) return moth.pixel_shuffle(x, self.upscale_factor) end
function forward.PixelUnshuffle(self, x) return moth.pixel_unshuffle(x, self.downscale_factor) end

--- The result of an op that has no in-place form, written over its input if the layer asks for that.
local function placed(self, x, result) return self.inplace and x:copy_(result) or result end

function forward.CELU(self, x) return placed(self, x, moth.celu(x, self.alpha)) end
function forward.Hardtanh(self, x)
  return (self.inplace and moth.hardtanh_ or moth.hardtanh)(x, self.min_val, self.max_val)
end

for _, name in ipairs({ "Hardsigmoid", "Hardswish", "Mish", "ReLU6", "SELU" }) do
  local op = name:lower()
  SIGNATURES[name], forward[name] = { INPLACE }, function(self, x) return placed(self, x, moth[op](x)) end
end

function forward.Upsample(self, x)
  return moth.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor)
end

function forward.MaxPool1d(self, x)
  return moth.max_pool1d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
end

function forward.AvgPool1d(self, x)
  return moth.avg_pool1d(x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)
end

function forward.Dropout(self, x)
  if not self.training then return x end
  return self.inplace and moth.mul_(x, moth.dropout(moth.ones_like(x), self.p)) or moth.dropout(x, self.p)
end

function forward.MaxPool2d(self, x)
  return moth.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
end

function forward.AvgPool2d(self, x)
  local size, stride, padding = self.kernel_size, self.stride, self.padding
  return moth.avg_pool2d(x, size, stride, padding, self.ceil_mode, self.count_include_pad, self.divisor_override)
end

local layers = {}
for name, fn in entries(forward) do
  layers[name] = layer.define(name, SIGNATURES[name] or {}, fn)
end

--- Takes any arguments, so that it can replace another layer.
layers.Identity = Module:extend("Identity")
layers.Identity.init = function() end
layers.Identity.forward = function(_, x) return x end

return layers
