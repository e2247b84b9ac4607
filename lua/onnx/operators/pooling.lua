--- Pools. Those that PyTorch has too reach Moth's kernels, and the others reduce a view of their windows.
local common = require("moth.builtins.support.common")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")
local windows = require("moth.onnx.operators.windows")

local joined, product, sizes_of, span = support.joined, common.product, support.sizes, support.span

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

local ATTRIBUTES = " | kernel_shape:list ceil_mode=0" .. windows.ATTRIBUTES

--- Whether Moth's pools take these windows as they are.
---@param w moth.onnx.Windows
---@return boolean
local function is_usual(w)
  for i, before in ipairs(w.before) do
    if type(before) ~= "number" or before < 0 or 2 * before > w.kernel[i] then return false end
  end
  return #w.kernel <= 2 and windows.is_even(w)
end

--- The padding at the end that holds the last window. With `ceil_mode` that may reach past the pads, but it starts
--- within the input.
---@return integer[]
local function reach(a, w, x)
  local after = {}
  for i, stride in ipairs(w.strides) do
    local size = w.before[i] + x:size(2 + i)
    local last =
      size_math.min(size_math.ceil((size + w.after[i] - w.spans[i]) / stride), size_math.ceil(size / stride) - 1)
    after[i] = a.ceil_mode ~= 0 and last * stride + w.spans[i] - size or w.after[i]
  end
  return after
end

--- The sum of each window of `x`, which has the pads `before` and `after` still to come.
local function sums(w, x, before, after)
  return (windows.unfold(w, windows.pad(x, before, after)):sum(span(x:ndim() + 1, x:ndim() + #w.kernel)))
end

operators.AveragePool = {
  "x" .. ATTRIBUTES .. "count_include_pad=0",
  function(a, x)
    local w = windows.of(a, sizes_of(x, 3), a.kernel_shape)
    if is_usual(w) and product(w.dilations) == 1 then
      local pool = #w.kernel == 1 and moth.avg_pool1d or moth.avg_pool2d
      return pool(x, w.kernel, w.strides, w.before, a.ceil_mode ~= 0, a.count_include_pad ~= 0)
    end
    local after, counted = reach(a, w, x), moth.ones(joined({ 1, 1 }, sizes_of(x, 3)), { device = x:device() })
    local none, beyond = {}, {}
    for i, width in ipairs(after) do
      none[i], beyond[i] = 0, width - w.after[i]
    end
    counted = windows.pad(counted, w.before, w.after, a.count_include_pad ~= 0 and 1 or 0)
    return common.narrowed(sums(w, common.widened(x), w.before, after) / sums(w, counted, none, beyond), x:dtype())
  end,
}

operators.LpPool = {
  "x" .. ATTRIBUTES .. "p=2",
  function(a, x)
    local w = windows.of(a, sizes_of(x, 3), a.kernel_shape)
    return common.narrowed(sums(w, common.widened(x):abs():pow(a.p), w.before, reach(a, w, x)):pow(1 / a.p), x:dtype())
  end,
}

--- The position of each element of `x`. With `storage_order`, the spatial dimensions count in reverse.
local function positions(a, x)
  local order, shape = span(1, x:ndim()), x:shape()
  for dim = 3, a.storage_order == 0 and 0 or x:ndim() do
    order[dim], shape[dim] = x:ndim() + 3 - dim, x:size(x:ndim() + 3 - dim)
  end
  return (support.iota(x:numel(), x):view(shape):permute(order))
end

operators.MaxPool = {
  "x" .. ATTRIBUTES .. "storage_order=0",
  function(a, x)
    local w, ndim = windows.of(a, sizes_of(x, 3), a.kernel_shape), x:ndim()
    local pool = a.output_count == 1 and ({ moth.max_pool1d, moth.max_pool2d })[#w.kernel]
    if pool and is_usual(w) then return pool(x, w.kernel, w.strides, w.before, w.dilations, a.ceil_mode ~= 0) end
    local after = reach(a, w, x)
    local padded = windows.pad(x:is_floating_point() and x or x:to("float32"), w.before, after, -math.huge)
    if pool then return common.narrowed(pool(padded, w.kernel, w.strides, 0, w.dilations), x:dtype()) end
    local values, chosen = windows.unfold(w, padded):flatten(ndim + 1):max(-1, true)
    values = common.narrowed(values:squeeze(-1), x:dtype())
    if a.output_count == 1 then return values end
    local places = windows.unfold(w, windows.pad(positions(a, x), w.before, after, -1)):flatten(ndim + 1)
    return values, places:gather(-1, chosen):squeeze(-1)
  end,
}

operators.MaxUnpool = {
  "x indices shape:list? | kernel_shape:list pads:list? strides:list?",
  function(a, x, indices, shape)
    local w = windows.of(setmetatable({ auto_pad = "NOTSET" }, { __index = a }), sizes_of(x, 3), a.kernel_shape)
    local own = x:shape()
    for i, stride in ipairs(w.strides) do
      own[2 + i] = (own[2 + i] - 1) * stride + w.kernel[i] - w.before[i] - w.after[i]
    end
    shape = shape or own
    local zeros = moth.zeros({ product(shape) }, { dtype = x:dtype(), device = x:device() })
    return zeros:scatter(1, indices:flatten() + 1, x:flatten()):view(shape)
  end,
}

operators.GlobalAveragePool = { "x", function(_, x) return x:ndim() > 2 and x:mean(span(3, x:ndim()), true) or x end }
operators.GlobalMaxPool = { "x", function(_, x) return x:ndim() > 2 and x:amax(span(3, x:ndim()), true) or x end }
operators.GlobalLpPool = { "x | p=2", function(a, x) return x:norm(a.p, span(3, x:ndim()), true) end }

return operators
