--- Convolution. Its vmap rules merge the examples into a dimension that the kernel has already.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")
local windows = require("moth.builtins.support.windows")

jit.off(true, true)

local batch = kits.batch
local infer, narrowed, shape_of, widened = common.infer, common.narrowed, common.shape_of, common.widened
local raise = errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

--- Lays a convolution out as matrix products (im2col): {groups, outputs, depth} by {batch, groups, depth, windows}.
---@param input integer[] the shape of the images
---@param weight integer[] the shape of the weight
---@param out integer[] the shape of the result
---@return moth.Tensor positions
---@return table<"weight"|"columns"|"out", integer[]> shapes
local function as_products(input, weight, out, stride, padding, dilation, groups, device)
  local by = { kernel = { weight[3], weight[4] }, stride = stride, padding = padding, dilation = dilation }
  local positions = windows.positions(input, windows.sliding(input, out, by, device))
  local images, outputs = #input == 4 and input[1] or 1, weight[1] / groups
  local depth, count = weight[2] * positions:size(1), positions:size(2)
  return positions,
    {
      weight = { groups, outputs, depth },
      columns = { images, groups, depth, count },
      out = { images, groups, outputs, count },
    }
end

--- For vmap with a shared weight: merges the examples into the batch of images.
local function as_images(level, images) return images:ndim() == 3 and images.inner or batch.merged(level, images) end

--- For vmap with a batched weight: merges the examples into the channels, as further groups.
---@param level moth.BatchingLevel
---@param images moth.Tensor
---@return moth.Tensor
local function as_groups(level, images)
  if images:ndim() == 3 then return batch.merged(level, images) end
  return batch.of(level, images):transpose(1, 2):flatten(2, 3)
end

--- The inverse of `as_groups`.
---@param level moth.BatchingLevel
---@param images moth.Tensor
---@param out moth.Description
---@return moth.Tensor
local function from_groups(level, images, out)
  if images:ndim() == 3 then return batch.shaped(level, images, out) end
  return images:view({ out.shape[1], level.size, unpack(out.shape, 2) }):transpose(1, 2):contiguous()
end

local GROUPS = 7 -- the position of `groups` in all three schemas

--- Each element of the result takes a multiplication and an addition for each in one filter.
local function flops(out, weight) return 2 * out:numel() * weight:size(2) * weight:size(3) * weight:size(4) end

builtins.conv2d = {
  vjp = {
    x = function(grad, _, x, weight, _, ...) return moth.conv2d_backward_input(grad, weight, x:shape(), ...) end,
    weight = function(grad, _, x, weight, _, ...)
      return moth.conv2d_backward_weight(grad, x, { weight:size(3), weight:size(4) }, ...)
    end,
    bias = function(grad) return grad:sum(grad:ndim() == 4 and { 1, 3, 4 } or { 2, 3 }) end,
  },
  named = kits.same_names,
  flops = function(out, _, weight) return flops(out, weight) end,
  lacks = "nested",
}

function builtins.conv2d.composite(x, weight, bias, stride, padding, dilation, groups)
  local shape = infer("conv2d", x, weight, bias, stride, padding, dilation, groups)
  local positions, as = as_products(x:shape(), weight:shape(), shape, stride, padding, dilation, groups, x:device())
  local columns = windows.read(widened(x), positions, 0):view(as.columns)
  local out = widened(weight):reshape(as.weight):matmul(columns):view(shape)
  return narrowed(bias and out + bias:view({ bias:size(1), 1, 1 }) or out, x:dtype())
end

function builtins.conv2d.vmap(level, call)
  local out = batch.infer(level, call)
  if not batch.varies_from(level, call, 2) then
    call[1] = as_images(level, call[1])
    return batch.shaped(level, call:forward(), out)
  end
  if level.size == 0 then return nil end
  call[1], call[2], call[3] =
    as_groups(level, call[1]), batch.merged(level, call[2]), call[3] and batch.merged(level, call[3])
  call[GROUPS] = call[GROUPS] * level.size
  return from_groups(level, call:forward(), out)
end

builtins.conv2d_backward_input =
  { flops = function(_, grad, weight) return flops(grad, weight) end, lacks = "named nested" }

function builtins.conv2d_backward_input.composite(grad, weight, input, stride, padding, dilation, groups)
  infer("conv2d_backward_input", grad, weight, input, stride, padding, dilation, groups)
  local positions, as =
    as_products(input, weight:shape(), grad:shape(), stride, padding, dilation, groups, grad:device())
  local columns = widened(weight):reshape(as.weight):transpose(2, 3):matmul(widened(grad):reshape(as.out))
  columns = columns:view({ as.columns[1] * groups * weight:size(2), positions:numel() })
  return narrowed(windows.spread(columns, positions:view({ -1 }), input), grad:dtype())
end

function builtins.conv2d_backward_input.vmap(level, call)
  local out = batch.infer(level, call)
  local shape = { unpack(call[3]) }
  if not level:is(call[2]) then
    call[1], call[3] = as_images(level, call[1]), (#shape == 3 and batch.shape or batch.merged_shape)(level, shape)
    return batch.shaped(level, call:forward(), out)
  end
  if level.size == 0 then return nil end
  shape[#shape - 2] = shape[#shape - 2] * level.size
  call[1], call[2], call[3] = as_groups(level, call[1]), batch.merged(level, call[2]), shape
  call[GROUPS] = call[GROUPS] * level.size
  return from_groups(level, call:forward(), out)
end

builtins.conv2d_backward_weight = { flops = function(out, grad) return flops(grad, out) end, lacks = "named nested" }

function builtins.conv2d_backward_weight.composite(grad, x, kernel_size, stride, padding, dilation, groups)
  local shape = infer("conv2d_backward_weight", grad, x, kernel_size, stride, padding, dilation, groups)
  local positions, as = as_products(x:shape(), shape, grad:shape(), stride, padding, dilation, groups, x:device())
  local columns = windows.read(widened(x), positions, 0):view(as.columns)
  return narrowed(widened(grad):reshape(as.out):matmul(columns:transpose(3, 4)):sum(1):view(shape), x:dtype())
end

function builtins.conv2d_backward_weight.vmap(level, call)
  local out = batch.infer(level, call)
  if level.size == 0 then return nil end
  call[1], call[2], call[GROUPS] = as_groups(level, call[1]), as_groups(level, call[2]), call[GROUPS] * level.size
  return batch.shaped(level, call:forward(), out)
end

local OPERANDS = "(Tensor x, Tensor weight, Tensor? bias=None, "

--- Where "same" needs an odd amount of padding, the extra element goes at the end.
local function conv2d_named(x, weight, bias, stride, padding, dilation, groups)
  if padding ~= "same" and padding ~= "valid" then
    raise('padding must be "same", "valid" or numbers, got %s', errors.show(padding))
  end
  local sides, extra = { 0, 0 }, { 0, 0, 0, 0 }
  for d = 1, padding == "same" and weight:ndim() == 4 and x:ndim() > 2 and 2 or 0 do
    if stride[d] ~= 1 then raise('padding "same" needs a stride of 1, got %s', errors.show(stride[d])) end
    local total = size_math.max((dilation[d] or 0) * (weight:size(d + 2) - 1), 0)
    sides[d], extra[6 - 2 * d] = size_math.floor(total / 2), total % 2
  end
  return (extra[2] + extra[4] > 0 and x:pad(extra) or x):conv2d(weight, bias, stride, sides, dilation, groups)
end

builtins["conv2d.padding"] = {
  schema = OPERANDS .. 'int[2] stride=1, str padding="valid", int[2] dilation=1, int groups=1) -> Tensor',
  composite = conv2d_named,
}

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

builtins.conv1d = {
  schema = OPERANDS .. "int[1] stride=1, int[1] padding=0, int[1] dilation=1, int groups=1) -> Tensor",
  tags = "autocast_low",
  composite = conv1d,
  named = kits.same_names,
  flops = "decompose",
  lacks = "nested",
}
builtins["conv1d.padding"] = {
  schema = OPERANDS .. 'int[1] stride=1, str padding="valid", int[1] dilation=1, int groups=1) -> Tensor',
  composite = conv1d,
}

return builtins
