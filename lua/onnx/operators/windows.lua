--- The geometry of the windows that convolutions and pools slide over the dimensions after the first two.
local errors = require("moth.internal.errors")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")

jit.off(true, true)

local windows = { ATTRIBUTES = " auto_pad=NOTSET dilations:list? pads:list? strides:list? " }

---@class moth.onnx.Windows
---@field kernel integer[]
---@field strides integer[]
---@field dilations integer[]
---@field spans integer[] from a window's first element to its last
---@field before integer[] the padding
---@field after integer[]

--- Splits a padding between the two ends. The odd one goes to the end for SAME_UPPER, and otherwise to the start.
---@param a table
---@param total integer
---@return integer before
---@return integer after
function windows.halves(a, total)
  local half = size_math.floor(total / 2)
  if a.auto_pad == "SAME_UPPER" then return half, total - half end
  return total - half, half
end

---@param a table a node's attributes
---@param sizes integer[] of the dimensions that the windows slide over
---@param kernel integer[]
---@return moth.onnx.Windows
function windows.of(a, sizes, kernel)
  local self, count = { kernel = kernel, strides = {}, dilations = {}, spans = {}, before = {}, after = {} }, #sizes
  local is_same = support.choose(a, "auto_pad", { NOTSET = false, VALID = false, SAME_UPPER = true, SAME_LOWER = true })
  local pads = a.auto_pad == "NOTSET" and a.pads or nil
  if
    count == 0
    or #kernel ~= count
    or #(a.strides or kernel) ~= count
    or #(a.dilations or kernel) ~= count
    or pads and #pads ~= 2 * count
  then
    errors.raise("its kernel, strides, dilations and pads do not fit an input with %d spatial dimensions", count)
  end
  for i, size in ipairs(sizes) do
    local stride, dilation = a.strides and a.strides[i] or 1, a.dilations and a.dilations[i] or 1
    if stride < 1 or dilation < 1 or kernel[i] < 1 then
      errors.raise("its kernel, strides and dilations must be positive")
    end
    self.strides[i], self.dilations[i], self.spans[i] = stride, dilation, (kernel[i] - 1) * dilation + 1
    if is_same then
      local left_over = stride == 1 and 1 or (size - 1) % stride + 1
      self.before[i], self.after[i] = windows.halves(a, size_math.max(self.spans[i] - left_over, 0))
    else
      self.before[i], self.after[i] = pads and pads[i] or 0, pads and pads[i + count] or 0
    end
  end
  return self
end

--- Whether each dimension has one padding at both its ends, whatever the dynamic sizes are.
---@param self moth.onnx.Windows
---@return boolean
function windows.is_even(self)
  for i, before in ipairs(self.before) do
    if not rawequal(before, self.after[i]) then return false end
  end
  return true
end

--- Pads the last dimensions of `x`; with `sign` -1, crops them.
---@param x moth.Tensor
---@param before integer[]
---@param after integer[]
---@param value number?
---@param sign integer?
---@return moth.Tensor
function windows.pad(x, before, after, value, sign)
  local widths = {}
  for i = #before, 1, -1 do
    widths[#widths + 1], widths[#widths + 2] = before[i] * (sign or 1), after[i] * (sign or 1)
  end
  return (x:pad(widths, "constant", value))
end

--- A view of the windows of a padded tensor: its dimensions count the windows, and new ones at its end run over each.
---@param self moth.onnx.Windows
---@param x moth.Tensor
---@return moth.Tensor
function windows.unfold(self, x)
  for i, span in ipairs(self.spans) do
    x = x:unfold(2 + i, span, self.strides[i]):slice(-1, 1, -1, self.dilations[i])
  end
  return x
end

return windows
