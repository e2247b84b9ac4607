--- im2col, for the composites of convolution and pooling. A tensor of "positions" lists the elements of each window in
--- a flattened image, so that reading windows is an index_select, and their gradient an index_add.
local moth = require("moth")
local product = require("moth.builtins.support.common").product

jit.off(true, true)

local windows = {}

--- Where the windows along one axis lie. Both tensors are {taps, windows}.
---@class moth.Axis
---@field at moth.Tensor the positions, from 0
---@field inside moth.Tensor which of them are not in the padding

--- The integers from 0 to `count` - 1.
---@param count integer
---@param device string
---@return moth.Tensor
function windows.counting(count, device) return moth.range(1, count, { device = device }) - 1 end

--- The axes of sliding windows. `by` has the kernel, stride, padding and, unless it is 1, dilation.
---@param input integer[] the shape of the images
---@param out integer[] the shape of the result
---@param by table<string, integer[]>
---@param device string
---@return moth.Axis[]
function windows.sliding(input, out, by, device)
  local axes = {}
  for d = 1, 2 do
    local dim, stride = #input - 2 + d, by.stride and by.stride[d] or by.kernel[d]
    local taps = windows.counting(by.kernel[d], device):unsqueeze(2) * (by.dilation and by.dilation[d] or 1)
    local at = taps + windows.counting(out[dim], device) * stride - by.padding[d]
    axes[d] = { at = at, inside = at:ge(0):logical_and(at:lt(input[dim])) }
  end
  return axes
end

--- The positions of all windows, as {taps, windows}. The padding is one element after the image.
---@param input integer[] the shape of the images
---@param axes moth.Axis[]
---@return moth.Tensor
function windows.positions(input, axes)
  local height, width, down, across = input[#input - 1], input[#input], axes[1], axes[2]
  local function rows(t) return t:view({ t:size(1), 1, t:size(2), 1 }) end
  local function columns(t) return t:unsqueeze(2) end
  local inside = rows(down.inside):logical_and(columns(across.inside))
  local at = moth.where(inside, rows(down.at) * width + columns(across.at), height * width) + 1
  return at:view({ at:size(1) * at:size(2), at:size(3) * at:size(4) })
end

--- Images as {planes, elements}.
---@param x moth.Tensor
---@return moth.Tensor
function windows.flat(x) return x:reshape({ product(x:shape(), 1, x:ndim() - 2), x:size(-2) * x:size(-1) }) end

--- The elements of all windows, as {planes, taps, windows}.
---@param x moth.Tensor
---@param positions moth.Tensor
---@param padding number the value to pad with
---@return moth.Tensor
function windows.read(x, positions, padding)
  local flat = windows.flat(x)
  local after = moth.full({ flat:size(1), 1 }, padding, { dtype = x:dtype(), device = x:device() })
  local elements = moth.cat({ flat, after }, 2):index_select(2, positions:view({ positions:numel() }))
  return elements:view({ flat:size(1), positions:size(1), positions:size(2) })
end

--- Adds the elements of `source`, {planes, n}, into images of zeros, at the positions of the same shape.
---@param source moth.Tensor
---@param positions moth.Tensor
---@param input integer[] the shape of the images
---@return moth.Tensor
function windows.spread(source, positions, input)
  local planes, size = product(input, 1, #input - 2), product(input, #input - 1)
  local zeros = moth.zeros({ planes, size + 1 }, { dtype = source:dtype(), device = source:device() })
  return zeros:scatter_add(2, positions:expand(source:shape()), source):narrow(2, 1, size):contiguous():view(input)
end

return windows
