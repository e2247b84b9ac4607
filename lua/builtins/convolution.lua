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

builtins.conv2d_backward_input = {
  vjp = {
    grad = function(outer, _, _, weight, _, ...) return outer:conv2d(weight, nil, ...) end,
    weight = function(outer, _, grad, weight, _, ...)
      return moth.conv2d_backward_weight(grad, outer, { weight:size(3), weight:size(4) }, ...)
    end,
  },
  flops = function(_, grad, weight) return flops(grad, weight) end,
  lacks = "named nested",
}

--- The transpose of a convolution whose input has the shape `input`. Unlike the kernel, it takes integers too.
---@return moth.Tensor
local function transposed_by_products(grad, weight, input, stride, padding, dilation, groups)
  local positions, as =
    as_products(input, weight:shape(), grad:shape(), stride, padding, dilation, groups, grad:device())
  local columns = widened(weight):reshape(as.weight):transpose(2, 3):matmul(widened(grad):reshape(as.out))
  columns = columns:view({ as.columns[1] * groups * weight:size(2), positions:numel() })
  return narrowed(windows.spread(columns, positions:view({ -1 }), input), grad:dtype())
end

function builtins.conv2d_backward_input.composite(...)
  infer("conv2d_backward_input", ...)
  return transposed_by_products(...)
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

-- The other convolutions, which are made of those in two dimensions

local SIZES = { "length", "height, width", "depth, height, width" }
local FORWARD, TRANSPOSED = "out_channels, in_channels / groups", "in_channels, out_channels / groups"

--- Checks the ranks of a convolution's tensors, and that each list of options has its numbers.
---@param dims integer
---@param channels string what the weight's first two sizes are
---@param ... integer[]|string
local function check_ranks(dims, channels, x, weight, ...)
  if x:ndim() ~= dims + 1 and x:ndim() ~= dims + 2 then
    raise("needs an input of {batch, channels, %s}, with or without the batch, got %s", SIZES[dims], shape_of(x))
  end
  if weight:ndim() ~= dims + 2 then
    raise("needs a weight of {%s, %s}, got %s", channels, SIZES[dims], shape_of(weight))
  end
  for _, option in ipairs({ ... }) do
    if type(option) == "table" and not option[1] then
      raise("stride, padding and dilation each need a number, got an empty list")
    end
  end
end

--- Turns the name of a padding into numbers. Where "same" needs an odd amount, the input gets the extra element, at
--- its end.
---@return moth.Tensor x
---@return integer[] padding
local function named_padding(dims, x, weight, stride, padding, dilation)
  if padding ~= "same" and padding ~= "valid" then
    raise('padding must be "same", "valid" or numbers, got %s', errors.show(padding))
  end
  local sides, extra, odd = {}, {}, 0
  for d = dims, 1, -1 do
    if padding == "same" and stride[d] ~= 1 then
      raise('padding "same" needs a stride of 1, got %s', errors.show(stride[d]))
    end
    local total = padding == "same" and size_math.max(dilation[d] * (weight:size(d + 2) - 1), 0) or 0
    sides[d], odd = size_math.floor(total / 2), odd + total % 2
    table.insert(extra, 0)
    table.insert(extra, total % 2)
  end
  return odd > 0 and x:pad(extra) or x, sides
end

local function conv2d_named(x, weight, bias, stride, padding, dilation, groups)
  check_ranks(2, FORWARD, x, weight, stride, dilation)
  x, padding = named_padding(2, x, weight, stride, padding, dilation)
  return x:conv2d(weight, bias, stride, padding, dilation, groups)
end

local function conv1d(x, weight, bias, stride, padding, dilation, groups)
  check_ranks(1, FORWARD, x, weight, stride, padding, dilation)
  padding = type(padding) == "string" and padding or { 0, padding[1] }
  local out = x:unsqueeze(-2):conv2d(weight:unsqueeze(-2), bias, { 1, stride[1] }, padding, { 1, dilation[1] }, groups)
  return out:squeeze(-2)
end

--- Each plane of the result is an image for conv2d, whose channels are those of all the planes under the kernel.
local function conv3d(x, weight, bias, stride, padding, dilation, groups)
  check_ranks(3, FORWARD, x, weight, stride, padding, dilation)
  if type(padding) == "string" then
    x, padding = named_padding(3, x, weight, stride, padding, dilation)
  end
  local function planar(option) return { option[2], option[3] } end
  local taps, volumes = weight:size(3), x:ndim() == 4 and x:unsqueeze(1) or x
  if taps < 1 or stride[1] < 1 or dilation[1] < 1 or padding[1] < 0 then
    raise("the kernel, stride and dilation must be at least 1, and the padding at least 0")
  end
  local batch_size, channels, depth = volumes:size(1), volumes:size(2), volumes:size(3) + 2 * padding[1]
  if weight:size(2) * groups ~= channels then
    raise("the weight takes %d channels in %d groups, but the input has %d", weight:size(2), groups, channels)
  end
  local span = dilation[1] * (taps - 1) + 1
  if span > depth then raise("the kernel spans %d, but the input's depth is %d with padding", span, depth) end
  local count = size_math.floor(size_math.max(depth - span, 0) / stride[1]) + 1
  local function steps(size, step) return windows.counting(size, x:device()) * step end
  local at = steps(count, stride[1]):view({ count, 1, 1 })
    + steps(channels, depth):unsqueeze(2)
    + steps(taps, dilation[1])
  local planes = volumes:pad({ 0, 0, 0, 0, padding[1], padding[1] }):flatten(2, 3):index_select(2, at:flatten() + 1)
  local images = planes:view({ batch_size * count, channels * taps, x:size(-2), x:size(-1) })
  local out = images:conv2d(weight:flatten(2, 3), bias, planar(stride), planar(padding), planar(dilation), groups)
  out = out:view({ batch_size, count, unpack(out:shape(), 2) }):transpose(2, 3):contiguous()
  return x:ndim() == 4 and out:squeeze(1) or out
end

local function conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, dilation)
  check_ranks(2, TRANSPOSED, x, weight, stride, padding, output_padding, dilation)
  if x:dtype() == "bool" then raise("is not defined for bool; convert with :to()") end
  common.check_same_dtype(x, weight)
  if weight:size(1) ~= x:size(-3) or groups < 1 or weight:size(1) % groups ~= 0 then
    raise("the weight takes %d channels in %d groups, but the input has %d", weight:size(1), groups, x:size(-3))
  end
  local shape, beyond, channels = x:shape(), {}, weight:size(2) * groups
  for d = 1, 2 do
    local dim, extra = #shape - 2 + d, output_padding[d]
    if stride[d] < 1 or extra < 0 or extra >= size_math.max(stride[d], dilation[d]) then
      raise(
        "output_padding must be from 0 to below the stride or the dilation, got %d for a stride of %d",
        extra,
        stride[d]
      )
    end
    shape[dim] = (shape[dim] - 1) * stride[d] + dilation[d] * (weight:size(d + 2) - 1) + 1 - 2 * padding[d] + extra
    if shape[dim] < 1 then raise("a padding of %d leaves nothing of an input of %s", padding[d], shape_of(x)) end
    beyond[d] = size_math.floor(extra / stride[d])
  end
  shape[#shape - 2] = channels
  -- A convolution of the result would have windows beyond the input, if output_padding is a stride or more.
  if beyond[1] + beyond[2] > 0 then x = x:pad({ 0, beyond[2], 0, beyond[1] }) end
  local options = { shape, stride, padding, dilation, groups }
  local is_float = x:is_floating_point()
  if not is_float then infer("conv2d_backward_input", x:to("float32"), weight:to("float32"), unpack(options)) end
  local out = (is_float and moth.conv2d_backward_input or transposed_by_products)(x, weight, unpack(options))
  if not bias then return out end
  common.check_same_dtype(x, bias)
  if not size_math.same_shape(bias:shape(), { channels }) then
    raise("'bias' must be of shape %d, got %s", channels, shape_of(bias))
  end
  return out + bias:view({ channels, 1, 1 })
end

local function conv_transpose1d(x, weight, bias, stride, padding, output_padding, groups, dilation)
  check_ranks(1, TRANSPOSED, x, weight, stride, padding, output_padding, dilation)
  stride, padding, output_padding = { 1, stride[1] }, { 0, padding[1] }, { 0, output_padding[1] }
  x, weight = x:unsqueeze(-2), weight:unsqueeze(-2)
  return conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, { 1, dilation[1] }):squeeze(-2)
end

--- In `options`, N stands for the number of dimensions.
---@param dims integer
---@param options string
---@return string
local function schema(dims, options)
  return ("(Tensor x, Tensor weight, Tensor? bias=None, int[N] stride=1, " .. options):gsub("%[N", "[" .. dims)
    .. ") -> Tensor"
end

local NUMBERED = "int[N] padding=0, int[N] dilation=1, int groups=1"
local WITH_OUTPUT_PADDING = "int[N] padding=0, int[N] output_padding=0, int groups=1, int[N] dilation=1"

---@return moth.Builtin
local function entry(dims, options, composite)
  return {
    schema = schema(dims, options),
    tags = "autocast_low",
    composite = composite,
    named = kits.same_names,
    flops = "decompose",
    lacks = "nested",
  }
end

builtins.conv1d = entry(1, NUMBERED, conv1d)
builtins.conv3d = entry(3, NUMBERED, conv3d)
builtins.conv_transpose1d = entry(1, WITH_OUTPUT_PADDING, conv_transpose1d)
builtins.conv_transpose2d = entry(2, WITH_OUTPUT_PADDING, conv_transpose2d)

for dims, composite in ipairs({ conv1d, conv2d_named, conv3d }) do
  builtins["conv" .. dims .. "d.padding"] =
    { schema = schema(dims, 'str padding="valid", int[N] dilation=1, int groups=1'), composite = composite }
end

return builtins
