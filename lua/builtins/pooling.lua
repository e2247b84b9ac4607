--- Pooling.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")
local windows = require("moth.builtins.support.windows")

jit.off(true, true)

local batch = kits.batch
local infer, narrowed, widened = common.infer, common.narrowed, common.widened

local builtins = {} ---@type table<string, moth.Builtin>

--- Each plane is pooled on its own, so the examples can join the images or the channels.
---@type moth.BatchingRule
local function pooled(level, call)
  local out = batch.infer(level, call)
  for i, arg in ipairs(call.op.args) do
    if arg.holds_tensors then call[i] = batch.merged(level, call[i]) end
    if arg.name == "input_shape" then call[i] = batch.merged_shape(level, call[i]) end
  end
  return batch.shaped(level, call:forward(), out)
end

for _, name in ipairs({ "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d" }) do
  builtins[name] = { vjp = {}, vmap = pooled, named = kits.same_names, lacks = "nested flops autocast" }
  builtins[name .. "_backward"] = { vmap = pooled, lacks = "named nested flops" }
end

function builtins.max_pool2d.vjp.x(grad, _, ...) return moth.max_pool2d_backward(grad, ...) end
function builtins.avg_pool2d.vjp.x(grad, _, x, ...) return moth.avg_pool2d_backward(grad, x:shape(), ...) end
function builtins.adaptive_avg_pool2d.vjp.x(grad, _, x) return moth.adaptive_avg_pool2d_backward(grad, x:shape()) end

--- The elements of all windows of max pooling, and their positions. A tap in the padding reads the first element of its
--- window instead, so that the padding never wins a tie.
---@return moth.Tensor, moth.Tensor
local function candidates(x, out, kernel, stride, padding, dilation)
  local input, by = x:shape(), { kernel = kernel, stride = stride, padding = padding, dilation = dilation }
  local positions = windows.positions(input, windows.sliding(input, out, by, x:device()))
  positions = moth.where(positions:gt(x:size(-2) * x:size(-1)), positions:amin(1), positions)
  local lowest = x:is_floating_point() and -math.huge or x:dtype() == "uint8" and 0 or -2 ^ (8 * x:element_size() - 1)
  return windows.read(x, positions, lowest), positions
end

function builtins.max_pool2d.composite(x, kernel_size, stride, padding, dilation, ceil_mode)
  local shape = infer("max_pool2d", x, kernel_size, stride, padding, dilation, ceil_mode)
  return (candidates(x, shape, kernel_size, stride, padding, dilation):max(2)):view(shape)
end

function builtins.max_pool2d_backward.composite(grad, x, kernel_size, stride, padding, dilation, ceil_mode)
  infer("max_pool2d_backward", grad, x, kernel_size, stride, padding, dilation, ceil_mode)
  local elements, positions = candidates(x:detach(), grad:shape(), kernel_size, stride, padding, dilation)
  local winners = positions:gather(1, elements:argmax(2))
  return narrowed(windows.spread(windows.flat(widened(grad)), winners, x:shape()), grad:dtype())
end

--- The positions of the windows of an average, and what each sum is divided by.
---@param input integer[] the shape of the images
---@param axes moth.Axis[]
---@param counted moth.Tensor[]? for each axis, the taps that count; by default those inside
---@return moth.Tensor positions
---@return moth.Tensor divisors
local function averages(input, axes, counted)
  counted = counted or { axes[1].inside, axes[2].inside }
  return windows.positions(input, axes), counted[1]:sum(1):outer(counted[2]:sum(1))
end

---@return moth.Tensor positions
---@return moth.Tensor|integer divisors
local function sliding(input, out, device, kernel, stride, padding, _, count_include_pad, divisor_override)
  local axes = windows.sliding(input, out, { kernel = kernel, stride = stride, padding = padding }, device)
  local padded = count_include_pad
    and { axes[1].at:lt(input[#input - 1] + padding[1]), axes[2].at:lt(input[#input] + padding[2]) }
  local positions, divisors = averages(input, axes, padded or nil)
  return positions, divisor_override or divisors
end

---@return moth.Tensor positions
---@return moth.Tensor divisors
local function adaptive(input, out, device)
  local axes = {}
  for d = 1, 2 do
    local size, count = input[#input - 2 + d], size_math.max(out[#out - 2 + d], 1)
    local starts = windows.counting(out[#out - 2 + d], device) * size
    local at = starts:floor_divide(count) + windows.counting(size_math.ceil(size / count) + 1, device):unsqueeze(2)
    axes[d] = { at = at, inside = (at * count):lt(starts + size) }
  end
  return averages(input, axes)
end

--- Averages each window. For integers the result is truncated.
local function average(x, shape, positions, divisors)
  local sums = windows.read(widened(x), positions, 0):sum(2):view(shape)
  if x:is_floating_point() then return narrowed(sums / divisors, x:dtype()) end
  -- With a tensor, the division wraps, as the kernel's does.
  if type(divisors) == "number" then divisors = moth.full({}, divisors, { dtype = "int64" }) end
  return narrowed(sums:div(divisors, { rounding_mode = "trunc" }), x:dtype())
end

local function average_backward(grad, input, positions, divisors)
  local shares = windows.flat(widened(grad) / divisors):unsqueeze(2)
  shares = shares:expand({ shares:size(1), positions:size(1), positions:size(2) }):flatten(2)
  return narrowed(windows.spread(shares, positions:view({ positions:numel() }), input), grad:dtype())
end

function builtins.avg_pool2d.composite(x, ...)
  local shape = infer("avg_pool2d", x, ...)
  return average(x, shape, sliding(x:shape(), shape, x:device(), ...))
end

function builtins.avg_pool2d_backward.composite(grad, input, ...)
  infer("avg_pool2d_backward", grad, input, ...)
  return average_backward(grad, input, sliding(input, grad:shape(), grad:device(), ...))
end

function builtins.adaptive_avg_pool2d.composite(x, output_size)
  local shape = infer("adaptive_avg_pool2d", x, output_size)
  return average(x, shape, adaptive(x:shape(), shape, x:device()))
end

function builtins.adaptive_avg_pool2d_backward.composite(grad, input)
  infer("adaptive_avg_pool2d_backward", grad, input)
  return average_backward(grad, input, adaptive(input, grad:shape(), grad:device()))
end

-- Pooling in one dimension, which takes each line as an image of one row

---@param options string the rest of the schema
---@param pool fun(image: moth.Tensor, kernel: integer[], stride: integer[]?, padding: integer[], ...): moth.Tensor
---@return moth.Builtin
local function along_lines(options, pool)
  local function composite(x, kernel_size, stride, padding, ...)
    if x:ndim() ~= 2 and x:ndim() ~= 3 then
      raise("needs an input of {batch, channels, length}, with or without the batch, got %s", common.shape_of(x))
    end
    if not (kernel_size[1] and padding[1]) then
      raise("kernel_size and padding each need a number, got an empty list")
    end
    stride = stride and stride[1] and { 1, stride[1] }
    return pool(x:unsqueeze(-2), { 1, kernel_size[1] }, stride, { 0, padding[1] }, ...):squeeze(-2)
  end
  return {
    schema = "(Tensor x, int[1] kernel_size, int[1]? stride=None, int[1] padding=0, " .. options .. ") -> Tensor",
    composite = composite,
    named = kits.same_names,
    lacks = "nested flops autocast",
  }
end

-- A kernel of one row is the same at any dilation of the rows.
builtins.max_pool1d = along_lines(
  "int[1] dilation=1, bool ceil_mode=False",
  function(image, kernel, stride, padding, dilation, ceil_mode)
    return image:max_pool2d(kernel, stride, padding, dilation[1] or dilation, ceil_mode)
  end
)
builtins.avg_pool1d = along_lines(
  "bool ceil_mode=False, bool count_include_pad=True",
  function(...) return moth.avg_pool2d(...) end
)

return builtins
