--- How ops act along the dimensions of a nested tensor: reductions, softmax, sorting, picking and the like.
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
  local chosen = { arg = call.op.dim_args[1], given = {}, has = {} }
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
---@param opened moth.Call? the call on packed values, if the other tensors are plain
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

--- Adapts an infinite or NaN filler to integer values. A Lua number cannot hold the extremes of an int64, but those of
--- the values serve as well.
---@param filler any
---@param values moth.Tensor
---@return moth.Tensor|number
local function fitted(filler, values)
  if values:is_floating_point() or math.abs(filler) < INF then return filler end
  return values:numel() == 0 and 0 or filler < 0 and values:amin() or values:amax()
end

--- Runs an op on rows that are padded with its `neutral`. `finish` gets each tensor of the result, and the rows that
--- went into it.
---@param call moth.Call
---@param x moth.NestedTensor
---@param finish (fun(t: moth.Tensor, x: moth.NestedTensor): moth.Tensor)?
---@return any
function dimensions.padded(call, x, finish)
  local neutral = call.op:rule("neutral")
  if type(neutral) == "function" then neutral = neutral(call) end
  return padding.in_groups(call, x, function(group)
    local rows = group[1]
    local result = moth.map(group, function() return padding.pad(rows, fitted(neutral, rows.inner)) end):forward()
    return finish and moth.map(result, function(t) return finish(t, rows) end) or result
  end)
end

--- The rule of an op that is tagged `along_dim`. Along the ragged dimension, the op needs a `neutral`.
---@type moth.NestedRule
function dimensions.along(call, x)
  local chosen = dimensions.chosen(call, x)
  if not (chosen.has[x._ragged] and call.op:rule("neutral")) then return dimensions.regular(call, x, chosen) end
  return dimensions.padded(call, x, function(t, rows) return padding.unpad(t, rows._rows, x._ragged) end)
end

--- The rule of a reduction. One over the ragged dimension but not the rows runs `within_rows`, or else on padded rows.
---@param call moth.Call
---@param x moth.NestedTensor
---@param within_rows (fun(call: moth.Call, x: moth.NestedTensor, chosen: moth.Chosen): any)?
---@return any
function dimensions.reduce(call, x, within_rows)
  local chosen = dimensions.chosen(call, x)
  if not chosen.has[x._ragged] then return dimensions.regular(call, x, chosen) end
  if not chosen.has[1] then return within_rows and within_rows(call, x, chosen) or dimensions.padded(call, x) end
  if x._ragged ~= 2 and chosen.arg and not call.op.args[chosen.arg].list then
    refuse(call, "an index among all elements needs dimension 2 to be the ragged one, got %s", show_shape(x))
  end
  local result = forward_packed(Nested:unwrap(call), chosen)
  return chosen.arg and call:arg("keepdim") and moth.map(result, function(t) return t:unsqueeze(1) end) or result
end

--- Checks an index, and makes it positive.
---@param call moth.Call
---@param index integer
---@param count integer
---@param row integer? the row that the index is in; nil for an index of a row
---@return integer
function dimensions.position(call, index, count, row)
  if index == 0 then call:error("indices start at 1, got 0") end
  if math.abs(index) > count then
    call:error("index %.0f is out of range for %.0f %s", index, count, row and "elements in row " .. row or "rows")
  end
  return index > 0 and index or index + count + 1
end

--- Runs an op that picks along one dimension, given its rules for where that is the first, and the ragged one.
---@param call moth.Call
---@param x moth.NestedTensor
---@param on_rows moth.NestedRule
---@param on_ragged moth.NestedRule?
---@return any
function dimensions.pick(call, x, on_rows, on_ragged)
  if x ~= call[1] or Nested:is(call[3]) then refuse(call, "the index cannot be nested") end
  local chosen = dimensions.chosen(call, x)
  if chosen.has[1] then return on_rows(call, x) end
  if not chosen.has[x._ragged] then return dimensions.regular(call, x, chosen, Nested:unwrap(call)) end
  if on_ragged then return on_ragged(call, x) end
  call:error("there is no view along the ragged dimension of %s; index_select copies from it", show_shape(x))
end

return dimensions
