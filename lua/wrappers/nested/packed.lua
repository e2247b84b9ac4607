--- The representation of a nested tensor, and helpers for its rules.
---
--- Dimension 1 counts the rows, and one other is ragged. The packed values lack the first, and have all rows end
--- to end along the other. So dimension d of the tensor is d - 1 of its values, and a transpose is a view of them.
local Rows = require("moth.wrappers.nested.rows")
local moth = require("moth")

---@class moth.NestedTensor: moth.Tensor
---@field inner moth.Tensor the packed values
---@field _rows moth.Rows
---@field _ragged integer the ragged dimension

--- A rule gets the call, and the first nested tensor in it. Returning nil has the op decomposed.
---@alias moth.NestedRule fun(call: moth.Call, x: moth.NestedTensor): any

local Nested = moth.wrapper({ name = "nested", tensors = false })

local new = Nested.new

local packed = { key = Nested }

---@param value any
---@return boolean
function packed.is(value) return Nested:is(value) end

---@generic T
---@param value T
---@return T
function packed.unwrap(value) return Nested:unwrap(value) end

---@param values moth.Tensor
---@param rows moth.Rows
---@param ragged integer
---@return moth.NestedTensor
function packed.make(values, rows, ragged)
  local shape = values:shape()
  shape[ragged - 1] = rows.longest
  shape = { rows.count, shape[1], shape[2], shape[3], shape[4], shape[5], shape[6], shape[7], shape[8] }
  local description = { shape = shape, dtype = values:dtype(), device = values:device() }
  local t = new(Nested, description, { inner = values }) --[[@as moth.NestedTensor]]
  return rawset(rawset(t, "_rows", rows), "_ragged", ragged) -- as fields of `new`, they would be searched for tensors
end

---@param t moth.Tensor
---@return string
function packed.show_shape(t) return (table.concat(t:shape(), "x"):gsub("ragged", "(ragged)")) end

--- Checks a dimension, and makes it positive.
---@param call moth.Call
---@param dim integer|string
---@param ndim integer
---@return integer
function packed.dimension(call, dim, ndim)
  if type(dim) == "string" then call:error("a dimension is given by name, but the tensor has no names") end
  ---@cast dim integer
  if dim == 0 then call:error("dimensions start at 1, got 0") end
  if math.abs(dim) > ndim then call:error("dimension %.0f is out of range for %d dimensions", dim, ndim) end
  return dim > 0 and dim or dim + ndim + 1
end

--- Raises, for what a nested tensor cannot do.
---@param call moth.Call
---@param what string
---@return any
function packed.refuse(call, what, ...)
  call:error("%s; use :to_padded(), :unbind() or :values() to get plain tensors", what:format(...))
end

--- Raises unless `other` is nested as `x` is, whatever the lengths of its rows.
---@param call moth.Call
---@param x moth.NestedTensor
---@param other moth.Tensor
function packed.check_layout(call, x, other)
  if Nested:is(other) and other._ragged == x._ragged and other:ndim() == x:ndim() then return end
  call:error("%s and %s must be ragged in the same dimension", packed.show_shape(x), packed.show_shape(other))
end

---@param call moth.Call
---@param x moth.NestedTensor
---@param other moth.NestedTensor
function packed.check_count(call, x, other)
  if x:size(1) ~= other:size(1) then call:error("the tensors have %d and %d rows", x:size(1), other:size(1)) end
end

---@param call moth.Call
---@param x moth.NestedTensor
---@param other moth.NestedTensor
function packed.check_lengths(call, x, other)
  if x._rows.signature == other._rows.signature then return end
  packed.check_count(call, x, other)
  for i, length in ipairs(x._rows.lengths) do
    local theirs = other._rows.lengths[i]
    if length ~= theirs then
      call:error("row %d has the lengths %.0f and %.0f, which must be equal", i, length, theirs)
    end
  end
end

--- Raises unless a plain operand's dimensions in front of its matrices broadcast against those of `x`.
---@param call moth.Call
---@param x moth.NestedTensor
---@param t moth.Tensor
function packed.check_batch(call, x, t)
  local missing = x:ndim() - t:ndim()
  local fits = missing > 0 or missing == 0 and (t:size(1) == 1 or t:size(1) == x:size(1))
  local meets_ragged = x._ragged <= x:ndim() - 2 and x._ragged > missing
  if not fits or meets_ragged and t:size(x._ragged - missing) ~= 1 then
    call:error("cannot broadcast the batches of %s and %s", packed.show_shape(x), packed.show_shape(t))
  end
end

--- The values of a tensor that must be nested just as `x` is.
---@param call moth.Call
---@param x moth.NestedTensor
---@param other moth.Tensor
---@return moth.Tensor
function packed.matching(call, x, other)
  packed.check_layout(call, x, other)
  packed.check_lengths(call, x, other --[[@as moth.NestedTensor]])
  return other.inner
end

--- Copies runs of `values` end to end along `dim`. Run i has `runs.lengths[i]` elements, and starts after `before[i]`.
---@param values moth.Tensor
---@param dim integer
---@param runs moth.Rows
---@param before integer[]
---@return moth.Tensor
function packed.gathered(values, dim, runs, before)
  return values:index_select(dim, runs:places(runs:owners(values:device()), before))
end

--- A copy of some rows.
---@param x moth.NestedTensor
---@param chosen integer[]
---@return moth.NestedTensor
function packed.take(x, chosen)
  local lengths, before = {}, {}
  for i, row in ipairs(chosen) do
    lengths[i], before[i] = x._rows.lengths[row], x._rows.offsets[row]
  end
  local rows = Rows.new(lengths)
  return packed.make(packed.gathered(x.inner, x._ragged - 1, rows, before), rows, x._ragged)
end

return packed
