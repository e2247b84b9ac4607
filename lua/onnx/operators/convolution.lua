--- Convolutions, and the sum of overlapping patches.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local moth = require("moth")
local support = require("moth.onnx.operators.support")
local windows = require("moth.onnx.operators.windows")

local joined, sizes_of = support.joined, support.sizes

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

local ATTRIBUTES = " | group=1 kernel_shape:list?" .. windows.ATTRIBUTES

local function op_for(stem, count)
  return moth[("%s%dd"):format(stem, count)] or errors.raise("Moth has no %s over %d dimensions", stem, count)
end

operators.Conv = {
  "x weight bias?" .. ATTRIBUTES,
  function(a, x, weight, bias)
    local w = windows.of(a, sizes_of(x, 3), sizes_of(weight, 3))
    local is_even = windows.is_even(w)
    x = is_even and x or windows.pad(x, w.before, w.after)
    return op_for("conv", #w.kernel)(x, weight, bias, w.strides, is_even and w.before or 0, w.dilations, a.group)
  end,
}

--- The whole transposed convolution over three dimensions: a convolution by the flipped kernel, of the input with
--- zeros between its elements.
local function transposed_3d(x, weight, w, groups)
  local edges = {}
  for i, stride in ipairs(w.strides) do
    local length, dim = (x:size(2 + i) - 1) * stride + 1, 2 + i
    x = x:movedim(dim, -1):unsqueeze(-1):pad({ 0, stride - 1 }):flatten(-2):narrow(-1, 1, length):movedim(-1, dim)
    edges[i] = w.spans[i] - 1
  end
  weight = weight:unflatten(1, { groups, weight:size(1) / groups }):transpose(2, 3):flatten(1, 2):flip({ 3, 4, 5 })
  return x:conv3d(weight, nil, 1, edges, w.dilations, groups)
end

operators.ConvTranspose = {
  "x weight bias?" .. ATTRIBUTES .. "output_padding:list? output_shape:list?",
  function(a, x, weight, bias)
    local sizes = sizes_of(x, 3)
    local w, count = windows.of(a, sizes, sizes_of(weight, 3)), #sizes
    local is_plain = not a.output_shape and not a.auto_pad:find("SAME") and windows.is_even(w)
    for i, size in ipairs(sizes) do
      local extra = a.output_padding and a.output_padding[i] or 0
      local wanted = a.output_shape and a.output_shape[#a.output_shape - count + i]
      if wanted or a.auto_pad:find("SAME") then
        local total = w.spans[i] + extra + (wanted and (size - 1) * w.strides[i] - wanted or -w.strides[i])
        w.before[i], w.after[i] = windows.halves(a, total)
        if total < 0 then
          w.before[i], w.after[i] = 0, wanted and total or 0
        end
      end
      w.after[i], is_plain = w.after[i] - extra, is_plain and extra < w.strides[i]
    end
    local op = count ~= 3 and op_for("conv_transpose", count)
    if op and is_plain then return op(x, weight, bias, w.strides, w.before, a.output_padding, a.group, w.dilations) end
    local y = op and op(x, weight, nil, w.strides, 0, 0, a.group, w.dilations) or transposed_3d(x, weight, w, a.group)
    y = windows.pad(y, w.before, w.after, nil, -1)
    return bias and y + support.along(bias, 2, y:ndim()) or y
  end,
}

operators.Col2Im = {
  "x image:list block:list | dilations:list? pads:list? strides:list?",
  function(a, x, image, block)
    local w, padded = windows.of(setmetatable({ auto_pad = "NOTSET" }, { __index = a }), image, block), {}
    for i, size in ipairs(image) do
      padded[i] = w.before[i] + size + w.after[i]
    end
    local area, volume = common.product(padded), common.product(block)
    local targets =
      windows.unfold(w, (support.iota(area, x) + 1):view(joined({ 1, 1 }, padded))):reshape({ -1, volume }):t()
    local leading = { x:size(1), x:size(2) / volume }
    local sums = moth.zeros(joined(leading, { area }), { dtype = x:dtype(), device = x:device() })
    sums = sums:index_add(3, targets:flatten(), x:reshape(joined(leading, { targets:numel() })))
    return windows.pad(sums:view(joined(leading, padded)), w.before, w.after, nil, -1)
  end,
}

operators.CausalConvWithState = {
  "x weight bias? past? | dilation=1 activation=none",
  function(a, x, weight, bias, past)
    local history = (weight:size(3) - 1) * a.dilation
    local all = past and moth.cat({ past, x }, 3) or x:pad({ history, 0 })
    local y = all:conv1d(weight, bias, 1, 0, a.dilation, x:size(2))
    local is_activated = support.choose(a, "activation", { none = false, silu = true, swish = true })
    return is_activated and y:silu() or y, all:narrow(3, x:size(3) + 1, history)
  end,
}

return operators
