--- What the operators share. ONNX counts axes and indices from 0, and Moth from 1. Negative ones count from
--- the end in both.
local errors = require("moth.internal.errors")
local moth = require("moth")
local numbers = require("moth.graph.numbers")
local quote = require("moth.io.file_errors").quote

jit.off(true, true)

local support = {}

local LEAST_INT64 = require("ffi").new("int64_t", -2 ^ 63)

--- The least and the greatest number of each type that has no infinity.
support.LIMITS = {
  bool = { 0, 1 },
  uint4 = { 0, 15 },
  int4 = { -8, 7 },
  uint8 = { 0, 255 },
  int8 = { -128, 127 },
  uint16 = { 0, 65535 },
  int16 = { -32768, 32767 },
  int32 = { -2 ^ 31, 2 ^ 31 - 1 },
  int64 = { LEAST_INT64, LEAST_INT64 - 1 },
}

--- Moth's positive dimension for an axis.
---@param axis integer
---@param ndim integer
---@return integer
function support.dim(axis, ndim)
  if not (axis >= -ndim and axis < ndim and axis % 1 == 0) then
    errors.raise("the axis %.14g is out of range for %d dimensions", axis, ndim)
  end
  return axis % ndim + 1
end

--- Moth's dimensions for a list of axes; without one, the first `count`, which is by default all.
---@param axes integer[]?
---@param ndim integer
---@param count integer?
---@return integer[]
function support.dims(axes, ndim, count)
  local dims, is_listed = {}, {}
  for i = 1, axes and #axes or count or ndim do
    dims[i] = support.dim(axes and axes[i] or i - 1, ndim)
    is_listed[dims[i]] = not is_listed[dims[i]] or errors.raise("the axis %d is given twice", dims[i] - 1)
  end
  return dims
end

---@param first integer
---@param last integer
---@return integer[]
function support.span(first, last)
  local list = {}
  for i = first, last do
    list[#list + 1] = i
  end
  return list
end

--- Joins lists.
---@param ... any[]
---@return any[]
function support.joined(...)
  local all = {}
  for _, list in ipairs({ ... }) do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

--- The sizes of `x` from one dimension to another, or to its last.
---@param x moth.Tensor
---@param first integer
---@param last integer?
---@return integer[]
function support.sizes(x, first, last) return { unpack(x:shape(), first, last or x:ndim()) } end

--- Moth's form of a tensor of indices.
---@param indices moth.Tensor
---@return moth.Tensor
function support.from_one(indices) return indices:to("int64") + indices:ge(0) end

--- The numbers from 0 to `count` - 1, which may be none.
---@param count integer
---@param place any a device, or a tensor on it
---@param dtype string?
---@return moth.Tensor
function support.iota(count, place, dtype)
  local device = type(place) == "string" and place or place:device()
  return (moth.range(0, count, { dtype = dtype or "int64", device = device }):narrow(1, 1, count))
end

--- Shapes a vector so that it broadcasts along one of `ndim` dimensions. One with a single element serves for all.
---@param vector moth.Tensor
---@param dim integer
---@param ndim integer
---@return moth.Tensor
function support.along(vector, dim, ndim)
  local shape = { vector:numel() }
  for i = 2, ndim - dim + 1 do
    shape[i] = 1
  end
  return (vector:reshape(shape))
end

--- Whether a tensor has no elements. That adds no guard to a trace.
---@param x moth.Tensor
---@return boolean
function support.is_empty(x) return numbers.plain(x:numel()) == 0 end

--- What `choices` has for an attribute's value. Raises if it has nothing.
---@generic T
---@param attributes table
---@param name string
---@param choices table<string|number, T>
---@return T
function support.choose(attributes, name, choices)
  local chosen = choices[attributes[name]]
  if chosen == nil then errors.raise("Moth does not have the %s %s", name, quote(tostring(attributes[name]))) end
  return chosen
end

return support
