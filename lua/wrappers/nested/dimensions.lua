--- The ops that act along dimensions: reductions, softmax, sorting and the like.
local moth = require("moth")
local packed = require("moth.wrappers.nested.packed")
local padding = require("moth.wrappers.nested.padding")

jit.off(true, true)

local Nested, make, refuse, show_shape, INF = packed.key, packed.make, packed.refuse, packed.show_shape, math.huge

local dimensions = {}

--- The dimensions that a call acts along.
---@class moth.Chosen
---@field arg integer? the argument that gives them
---@field given integer[] from 1 up
---@field has table<integer, true> all of them, if none is given

---@param call moth.Call
---@param x moth.NestedTensor
---@return moth.Chosen
function dimensions.chosen(call, x)
  local chosen = { given = {}, has = {} }
  for i, arg in ipairs(call.op.args) do
    chosen.arg = chosen.arg or arg.type:find("^dim") and i
  end
  local given = chosen.arg and call[chosen.arg]
  for i, each in ipairs(type(given) == "table" and given or { given }) do
    local dim = packed.dimension(call, each, x:ndim())
    if chosen.has[dim] then call:error("dimension %d is given twice", dim) end
    chosen.given[i], chosen.has[dim] = dim, true
  end
  for dim = 1, chosen.given[1] and 0 or x:ndim() do
    chosen.has[dim] = true
  end
  return chosen
end

--- Forwards a call whose tensors are packed values, along those of the dimensions that the values have.
---@param opened moth.Call
---@param chosen moth.Chosen
---@return any
local function forward_packed(opened, chosen)
  local dims = {}
  for _, dim in ipairs(chosen.given) do
    dims[#dims + 1] = dim > 1 and dim - 1 or nil
  end
  if dims[1] then opened[chosen.arg] = opened.op.args[chosen.arg].list and dims or dims[1] end
  return opened:forward()
end

--- Runs an op along dimensions that all rows share. Its other tensors must be nested like `x`.
---@param call moth.Call
---@param x moth.NestedTensor
---@param chosen moth.Chosen
---@param opened moth.Call? the call on packed values, where that does not hold
---@return any
function dimensions.regular(call, x, chosen, opened)
  if chosen.has[1] or chosen.has[x._ragged] then
    local which = chosen.has[1] and "across the rows" or "along the ragged dimension"
    refuse(call, "it is not supported %s of a nested tensor, here %s", which, show_shape(x))
  end
  opened = opened or moth.map(call, function(t) return packed.matching(call, x, t) end)
  return moth.map(forward_packed(opened, chosen), function(t)
    local ragged = x._ragged
    for dim = 2, t:ndim() < x.inner:ndim() and x._ragged or 0 do
      ragged = chosen.has[dim] and ragged - 1 or ragged
    end
    return make(t, x._rows, ragged)
  end)
end

-- What each op pads a row with, so that its result stays the same

---@alias moth.Filler fun(values: moth.Tensor, call: moth.Call): moth.Tensor|number

local function always(value)
  return function() return value end
end

--- A number cannot hold the extremes of an int64, but those of the values serve as well.
---@param float number
---@param extreme "amin"|"amax"
---@return moth.Filler
local function beyond(float, extreme)
  return function(values)
    return values:is_floating_point() and float or values:numel() > 0 and values[extreme](values) or 0
  end
end

local least, most, last = beyond(-INF, "amin"), beyond(INF, "amax"), beyond(0 / 0, "amax")

---@type table<string, moth.Filler>
local FILLERS = {
  sum = always(0),
  cumsum = always(0),
  any = always(0),
  prod = always(1),
  all = always(1),
  amax = least,
  max = least,
  argmax = least,
  logsumexp = least,
  softmax = least,
  log_softmax = least,
  amin = most,
  min = most,
  argmin = most,
  norm = function(values, call) return call:arg("p") < 0 and most(values, call) or 0 end,
  sort = function(values, call) return (call:arg("descending") and least or last)(values, call) end,
}
FILLERS.argsort = FILLERS.sort

--- Runs an op on padded rows. `finish` gets each tensor of the result, and the rows that went into it.
---@param call moth.Call
---@param x moth.NestedTensor
---@param finish fun(t: moth.Tensor, x: moth.NestedTensor): moth.Tensor
---@return any
local function on_padded(call, x, finish)
  return padding.in_groups(call, x, function(group)
    local rows, filler = group[1], FILLERS[call.op.name]
    local padded = moth.map(group, function() return padding.pad(rows, filler(rows.inner, call)) end)
    return moth.map(padded:forward(), function(t) return finish(t, rows) end)
  end)
end

--- Converts the tensor first, where the op would, since an integer cannot be padded with an infinity.
---@param call moth.Call
---@param x moth.NestedTensor
---@return moth.NestedTensor
local function floating(call, x)
  local dtype = call.op.name == "logsumexp" and "float32" or call.op.name:find("softmax$") and call:arg("dtype")
  if dtype and not x:is_floating_point() then call[1] = x:to(dtype) end
  return call[1]
end

-- Ops that keep the length of each row

---@type moth.NestedRule
local function scan(call, x)
  local chosen = dimensions.chosen(call, x)
  if not chosen.has[x._ragged] then return dimensions.regular(call, x, chosen) end
  return on_padded(call, floating(call, x), function(t, rows) return padding.unpad(t, rows._rows, x._ragged) end)
end

-- Reductions

---@param t moth.Tensor
local function itself(t) return t end

--- Of a reduction that has a value for no elements, or else fails as it does on an empty tensor.
---@param call moth.Call
---@param x moth.NestedTensor
local function check_not_empty(call, x)
  local name = call.op.name
  if not (name:find("m[ai][xn]$") or name == "norm" and math.abs(call:arg("p")) == INF) then return end
  for row, length in ipairs(x._rows.lengths) do
    if length == 0 then call:error("row %d is empty, and has no such element", row) end
  end
end

--- A number for each row, laid out to broadcast against a reduction's result.
---@param t moth.Tensor
---@param x moth.NestedTensor
---@param of_length fun(length: integer): number
---@return moth.Tensor
local function per_row(t, x, of_length)
  local numbers, shape = {}, {}
  for row, length in ipairs(x._rows.lengths) do
    numbers[row] = of_length(length)
  end
  for dim = 1, t:ndim() do
    shape[dim] = dim == 1 and x:size(1) or 1
  end
  return moth.tensor(numbers, { dtype = t:dtype(), device = t:device() }):view(shape)
end

--- Equal extremes share the gradient, so a row that is all as infinite as its padding would lose a part to that. A
--- factor gives it back, and leaves the infinity as it is.
---@param infinity number
---@return fun(t: moth.Tensor, x: moth.NestedTensor): moth.Tensor
local function unshared(infinity)
  return function(t, x)
    if not t:is_floating_point() then return t end
    local wide = t:element_size() == 2 and t:to("float32") or t
    local factors = per_row(wide, x, function(length) return x._rows.longest / length end)
    return (wide * moth.where(wide:eq(infinity), factors, 1)):to(t:dtype())
  end
end

---@type fun(call: moth.Call, x: moth.NestedTensor, chosen: moth.Chosen): any
local function reduce_padded(call, x)
  check_not_empty(call, x)
  local name = call.op.name
  local is_least = name == "amin" or name == "norm" and call:arg("p") == -INF
  return on_padded(call, floating(call, x), name == "amax" and unshared(-INF) or is_least and unshared(INF) or itself)
end

--- A rule for a reduction, which `within_rows` does where it takes the ragged dimension but leaves the rows apart.
---@param within_rows fun(call: moth.Call, x: moth.NestedTensor, chosen: moth.Chosen): any
---@return moth.NestedRule
local function reduction(within_rows)
  return function(call, x)
    local chosen = dimensions.chosen(call, x)
    if not chosen.has[x._ragged] then return dimensions.regular(call, x, chosen) end
    if not chosen.has[1] then return within_rows(call, x, chosen) end
    if x._ragged ~= 2 and chosen.arg and not call.op.args[chosen.arg].list then
      refuse(call, "an index among all elements needs dimension 2 to be the ragged one, got %s", show_shape(x))
    end
    local result = forward_packed(Nested:unwrap(call), chosen)
    return chosen.arg and call:arg("keepdim") and moth.map(result, function(t) return t:unsqueeze(1) end) or result
  end
end

--- Divides each row of a reduction's result by a function of how many elements went into it.
---@param total moth.Tensor
---@param x moth.NestedTensor
---@param chosen moth.Chosen
---@param divisor fun(count: integer): number
---@return moth.Tensor
local function divided(total, x, chosen, divisor)
  local others = 1
  for _, dim in ipairs(chosen.given) do
    others = dim == x._ragged and others or others * x:size(dim)
  end
  return total / per_row(total, x, function(length) return divisor(length * others) end)
end

--- The 16-bit floats are too coarse for the steps in between.
---@param call moth.Call
---@param x moth.Tensor
---@return moth.Tensor
local function widened(call, x)
  if not x:is_floating_point() then call:error("needs a float dtype, got %s", x:dtype()) end
  return x:element_size() == 2 and x:to("float32") or x
end

local function mean(call, x, chosen)
  x = call:arg("dtype") and x:to(call:arg("dtype")) or x
  return divided(widened(call, x):sum(chosen.given, call:arg("keepdim")), x, chosen, itself):to(x:dtype())
end

--- The variance or its root. The mean is taken out twice: where it is large, its rounding can exceed the spread.
local function spread(call, x, chosen)
  local dims, unbiased, keepdim, correction = chosen.given, call[3], call[4], call[5]
  if correction and unbiased ~= nil then call:error("takes unbiased or correction, not both") end
  local function freedom(count) return math.max(count - (correction or unbiased == false and 0 or 1), 0) end
  local wide = widened(call, x)
  local offsets = wide - wide:detach():mean(dims, true)
  local deviations = offsets - offsets:mean(dims, true)
  if call.op.name == "var" then
    return divided(deviations:square():sum(dims, keepdim), x, chosen, freedom):to(x:dtype())
  end
  local function root(count) return math.sqrt(freedom(count)) end
  return divided(deviations:norm(2, dims, keepdim), x, chosen, root):to(x:dtype())
end

---@type table<string, moth.NestedRule>
local rules = { mean = reduction(mean), var = reduction(spread), std = reduction(spread) }
dimensions.rules = rules

for name in ("sum prod any all amax amin max min argmax argmin logsumexp norm"):gmatch("%S+") do
  rules[name] = reduction(reduce_padded)
end
for name in ("softmax log_softmax cumsum sort argsort"):gmatch("%S+") do
  rules[name] = scan
end
for name in ("topk flip roll gather scatter scatter_add"):gmatch("%S+") do
  rules[name] = function(call, x) return dimensions.regular(call, x, dimensions.chosen(call, x)) end
end

return dimensions
