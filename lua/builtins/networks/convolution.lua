--- Convolution, made of other ops.
local common = require("moth.builtins.common")
local errors = require("moth.internal.errors")
local infer = require("moth.builtins.networks.infer")
local library = require("moth.internal.library")
local windows = require("moth.builtins.networks.windows")

jit.off(true, true)

local raise, shape_of, widened, narrowed = errors.raise, common.shape_of, common.widened, common.narrowed

--- Sees a convolution as matrix products: {groups, outputs, depth} by {batch, groups, depth, windows}.
---@param input integer[] its shape
---@param weight integer[] its shape
---@param out integer[] the shape of the result
---@return moth.Tensor positions
---@return table<"weight"|"columns"|"out", integer[]> shapes
local function as_products(input, weight, out, stride, padding, dilation, groups, device)
  local by = { kernel = { weight[3], weight[4] }, stride = stride, padding = padding, dilation = dilation }
  local positions = windows.positions(input, windows.sliding(input, out, by, device))
  local batch, outputs = #input == 4 and input[1] or 1, weight[1] / groups
  local depth, count = weight[2] * positions:size(1), positions:size(2)
  return positions,
    {
      weight = { groups, outputs, depth },
      columns = { batch, groups, depth, count },
      out = { batch, groups, outputs, count },
    }
end

local function conv2d(x, weight, bias, stride, padding, dilation, groups)
  local shape = infer("conv2d", x, weight, bias, stride, padding, dilation, groups)
  local positions, as = as_products(x:shape(), weight:shape(), shape, stride, padding, dilation, groups, x:device())
  local columns = windows.read(widened(x), positions, 0):view(as.columns)
  local out = widened(weight):reshape(as.weight):matmul(columns):view(shape)
  return narrowed(bias and out + bias:view({ bias:size(1), 1, 1 }) or out, x:dtype())
end

local function conv2d_backward_input(grad, weight, input, stride, padding, dilation, groups)
  infer("conv2d_backward_input", grad, weight, input, stride, padding, dilation, groups)
  local positions, as =
    as_products(input, weight:shape(), grad:shape(), stride, padding, dilation, groups, grad:device())
  local columns = widened(weight):reshape(as.weight):transpose(2, 3):matmul(widened(grad):reshape(as.out))
  columns = columns:view({ as.columns[1] * groups * weight:size(2), positions:numel() })
  return narrowed(windows.spread(columns, positions:view({ -1 }), input), grad:dtype())
end

local function conv2d_backward_weight(grad, x, kernel_size, stride, padding, dilation, groups)
  local shape = infer("conv2d_backward_weight", grad, x, kernel_size, stride, padding, dilation, groups)
  local positions, as = as_products(x:shape(), shape, grad:shape(), stride, padding, dilation, groups, x:device())
  local columns = windows.read(widened(x), positions, 0):view(as.columns)
  return narrowed(widened(grad):reshape(as.out):matmul(columns:transpose(3, 4)):sum(1):view(shape), x:dtype())
end

--- Where "same" needs an odd amount of padding, the extra element goes at the end.
local function conv2d_named(x, weight, bias, stride, padding, dilation, groups)
  if padding ~= "same" and padding ~= "valid" then
    raise('padding must be "same", "valid" or numbers, got %s', errors.show(padding))
  end
  local sides, extra = { 0, 0 }, { 0, 0, 0, 0 }
  for d = 1, padding == "same" and weight:ndim() == 4 and x:ndim() > 2 and 2 or 0 do
    if stride[d] ~= 1 then raise('padding "same" needs a stride of 1, got %s', errors.show(stride[d])) end
    local total = math.max((dilation[d] or 0) * (weight:size(d + 2) - 1), 0)
    sides[d], extra[6 - 2 * d] = math.floor(total / 2), total % 2
  end
  return (extra[2] + extra[4] > 0 and x:pad(extra) or x):conv2d(weight, bias, stride, sides, dilation, groups)
end

local function conv1d(x, weight, bias, stride, padding, dilation, groups)
  if x:ndim() ~= 2 and x:ndim() ~= 3 then
    raise("needs an input of {batch, channels, length}, or of the last two, got %s", shape_of(x))
  end
  if weight:ndim() ~= 3 then
    raise("needs a weight of {out_channels, in_channels / groups, length}, got %s", shape_of(weight))
  end
  padding = type(padding) == "string" and padding or { 0, padding[1] }
  if not (stride[1] and dilation[1] and (type(padding) == "string" or padding[2])) then
    raise("stride, padding and dilation each need a number, got an empty list")
  end
  local out = x:unsqueeze(-2):conv2d(weight:unsqueeze(-2), bias, { 1, stride[1] }, padding, { 1, dilation[1] }, groups)
  return out:squeeze(-2)
end

local OPERANDS = "(Tensor x, Tensor weight, Tensor? bias=None, "

library.define_builtins({
  { "conv2d", conv2d },
  {
    "conv2d.padding" .. OPERANDS .. 'int[2] stride=1, str padding="valid", int[2] dilation=1, int groups=1) -> Tensor',
    conv2d_named,
  },
  { "conv2d_backward_input", conv2d_backward_input },
  { "conv2d_backward_weight", conv2d_backward_weight },
  { "conv1d" .. OPERANDS .. "int[1] stride=1, int[1] padding=0, int[1] dilation=1, int groups=1) -> Tensor", conv1d },
  {
    "conv1d.padding" .. OPERANDS .. 'int[1] stride=1, str padding="valid", int[1] dilation=1, int groups=1) -> Tensor',
    conv1d,
  },
})
