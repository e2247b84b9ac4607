--- Nested tensors: rows of different lengths in one packed buffer, so that an op is not a loop over them.
local Rows = require("moth.wrappers.nested.rows")
local dimensions = require("moth.wrappers.nested.dimensions")
local elements = require("moth.wrappers.nested.elements")
local install = require("moth.wrappers.named.install")
local moth = require("moth")
local named = require("moth.wrappers.named")
local packed = require("moth.wrappers.nested.packed")
local padding = require("moth.wrappers.nested.padding")

jit.off(true, true)

local make, show_shape, raise = packed.make, packed.show_shape, moth.raise

---@class moth.Nested: moth.Wrapper
local Nested = packed.key

-- Ops

--- Runs an op by its own rule, or else by that for its tags.
---@type moth.NestedRule
local function by_rule(call, x)
  local op, tags = call.op, call.op.tags
  local rule, is_from_library = op:rule("nested")
  if is_from_library then
    local results = { rule(unpack(call, 1, call.n)) }
    return #op.returns == 1 and results[1] or results
  end
  rule = rule
    or tags.pointwise and elements.pointwise
    or tags.along_dim and dimensions.along
    or tags.reduction and op:rule("neutral") and dimensions.reduce
  if rule then return rule(call, x) end
  -- A library's composite is decomposed, unless that would lose its own derivative.
  if tags.composite and not op.is_builtin and not op:has_derivative() then return nil end
  return packed.refuse(call, "it does not support nested tensors")
end

--- Returns nil to have the op decomposed. A call with names goes to the named wrapper first, whichever key ranks
--- higher, since the names do not fit the packed values.
---@param call moth.Call
---@return any
local function handle(call)
  local x, has_names = nil, false
  for _, t in ipairs(call:tensors()) do
    if Nested:is(t) then
      x = x or t
    else
      has_names = has_names or named:is(t)
    end
  end
  if not x then return call:forward() end
  if has_names then
    return moth.map(call, function(t) return Nested:is(t) and named:wrap(t) or t end):forward()
  end
  return by_rule(call, x --[[@as moth.NestedTensor]])
end

-- Constructors

---@param caller string
---@param what string
---@param t any
---@param ndim integer the least
local function check_plain(caller, what, t, ndim)
  if not moth.is_tensor(t) then raise("%s: %s must be a tensor, got a %s", caller, what, type(t)) end
  if t:ndim() < ndim or show_shape(t):find("ragged") then
    raise("%s: %s must have %d or more dimensions, and none ragged, got {%s}", caller, what, ndim, show_shape(t))
  end
end

--- An int64 cdata as a number, and any other value as it is.
---@param value any
---@return any
local function as_number(value) return type(value) == "cdata" and tonumber(value) or value end

--- The rows that a script's list, or tensor, of lengths describes.
---@param caller string
---@param given any
---@return moth.Rows
local function rows_of(caller, given)
  local lengths, list = {}, moth.is_tensor(given) and given:totable() or given
  if type(list) ~= "table" then raise("%s: the lengths must be a list or a vector, got %s", caller, tostring(list)) end
  for i = 1, table.maxn(list) do
    local length = as_number(list[i])
    if type(length) ~= "number" or not (length >= 0 and length <= 2 ^ 53 and length % 1 == 0) then
      raise("%s: length %d must be an integer from 0 to 2^53, got %s", caller, i, tostring(length))
    end
    lengths[i] = math.abs(length) -- -0 would be written as another length than 0
  end
  return Rows.new(lengths)
end

--- Makes a nested tensor. The names of named values move outside it, where they apply to its dimensions.
---@param values moth.Tensor
---@param rows moth.Rows
---@return moth.NestedTensor
local function of_values(values, rows)
  if not named:is(values) then return make(values, rows, 2) end
  return named:wrap(make(values.inner, rows, 2), { names = { false, unpack(values.names) } })
end

--- Copies tensors that differ only in the size of their first dimension. Gradients flow back to them.
---@param tensors moth.Tensor[]
---@return moth.NestedTensor
function Nested:from(tensors)
  if self ~= Nested or type(tensors) ~= "table" or moth.is_tensor(tensors) or tensors[1] == nil then
    raise("from: needs a list of one or more tensors, as in nested:from({ a, b })")
  end
  local function describe(t)
    local sizes = table.concat(t:shape(), ", ", 2)
    return ("%s {%s} on %s"):format(t:dtype(), sizes, t:device())
  end
  local lengths, first = {}, nil
  for i = 1, table.maxn(tensors) do
    check_plain("from", "row " .. i, tensors[i], 1)
    lengths[i], first = tensors[i]:size(1), first or describe(tensors[1])
    if describe(tensors[i]) ~= first then
      local rule = "rows may differ only in their first size"
      raise("from: %s, but row 1 has elements of %s, and row %d of %s", rule, first, i, describe(tensors[i]))
    end
  end
  return of_values(moth.cat(tensors), Rows.new(lengths))
end

--- Divides the first dimension of `values` into rows, without a copy.
---@param values moth.Tensor
---@param lengths integer[]|moth.Tensor
---@return moth.NestedTensor
function Nested.from_packed(_, values, lengths)
  check_plain("from_packed", "the values", values, 1)
  local rows = rows_of("from_packed", lengths)
  if rows.total ~= values:size(1) then
    raise("from_packed: the lengths add up to %.0f, but the values are %s", rows.total, show_shape(values))
  end
  return of_values(values, rows)
end

--- Copies the first `lengths[i]` elements of each row `padded[i]`.
---@param padded moth.Tensor
---@param lengths integer[]|moth.Tensor
---@return moth.NestedTensor
function Nested.from_padded(_, padded, lengths)
  check_plain("from_padded", "the padded tensor", padded, 2)
  local rows = rows_of("from_padded", lengths)
  if rows.count ~= padded:size(1) or rows.longest > padded:size(2) then
    raise("from_padded: %d rows of up to %.0f do not fit %s", rows.count, rows.longest, show_shape(padded))
  end
  local result = padding.unpad(named:unwrap(padded), rows, 2)
  return named:is(padded) and padded:with_inner(result) or result
end

function Nested.wrap() raise("wrap: a nested tensor is made by nested:from, from_packed or from_padded") end
function Nested.new() raise("new: a nested tensor is made by nested:from, from_packed or from_padded") end

-- Methods

---@class moth.NestedTensor
local methods = {}

--- A plain tensor in which `filler` follows each row, up to the length of the longest, or up to `shape`.
---@param filler number|boolean? 0 by default
---@param shape integer[]?
---@return moth.Tensor
function methods:to_padded(filler, shape)
  if filler == nil then filler = 0 end
  if type(as_number(filler)) ~= "number" and type(filler) ~= "boolean" then
    raise("to_padded: the padding must be a number or a boolean, got a %s", type(filler))
  end
  local padded, widths = padding.pad(self, filler), {}
  if shape == nil then return padded:contiguous() end
  for dim = self:ndim(), 1, -1 do
    local size = type(shape) == "table" and #shape == self:ndim() and as_number(shape[dim])
    if type(size) ~= "number" or not (size >= padded:size(dim) and size % 1 == 0) then
      raise("to_padded: the shape must be a list of sizes no smaller than %s", show_shape(padded))
    end
    widths[#widths + 1], widths[#widths + 2] = 0, size - padded:size(dim)
  end
  return padded:pad(widths, "constant", filler)
end

--- All rows, end to end along the ragged dimension, sharing the tensor's elements.
---@return moth.Tensor
function methods:values() return self.inner end

---@return moth.Tensor
function methods:lengths() return Rows.integers(self._rows.lengths, self:device()) end

--- How many elements come before each row, and then how many there are in all.
---@return moth.Tensor
function methods:offsets() return Rows.integers(self._rows.offsets, self:device()) end

--- A tensor with the same rows, of other values.
---@param values moth.Tensor
---@return moth.NestedTensor
function methods:with_inner(values)
  check_plain("with_inner", "the values", values, self._ragged - 1)
  if values:size(self._ragged - 1) ~= self._rows.total then
    raise("with_inner: values of %s cannot replace those of %s", show_shape(values), show_shape(self.inner))
  end
  return make(values, self._rows, self._ragged)
end

--- The shape has "ragged" for that dimension, so that arithmetic on it fails. An op that takes a shape reads it as -1.
---@return any[]
function methods:shape()
  local shape = { self._rows.count, unpack(self.inner:shape()) } ---@type any[]
  shape[self._ragged] = "ragged"
  return shape
end

---@param dim integer
---@return integer
function methods:size(dim)
  local shape = self:shape()
  dim = as_number(dim)
  local size = shape[type(dim) == "number" and dim < 0 and dim + #shape + 1 or dim]
  if size == "ragged" then raise("size: dimension %d is ragged, and has no one size; use :lengths()", self._ragged) end
  return size or raise("size: there is no dimension %s in %s", tostring(dim), show_shape(self))
end

function methods.strides() raise("strides: a nested tensor has none; its :values() have") end

for _, method in ipairs({ "numel", "is_contiguous", "version" }) do
  methods[method] = function(t) return t.inner[method](t.inner) end
end

-- The row comes first, since the range of the other indices depends on it.
for _, method in ipairs({ "get", "set" }) do
  methods[method] = function(t, index, ...)
    local count = select("#", ...) + (method == "get" and 1 or 0)
    if count ~= t:ndim() then raise("%s: needs an index for each of %d dimensions, got %d", method, t:ndim(), count) end
    local row = t:select(1, index)
    return row[method](row, ...)
  end
end

local SUMMARY_FROM, EDGE = 10, 3

--- Each row as it would print by itself, with the middle of a long list left out.
---@return string
function methods:__tostring()
  local count, lines = self:size(1), {}
  for line = 1, count > SUMMARY_FROM and 2 * EDGE + 1 or count do
    local row = count > SUMMARY_FROM and line > EDGE and count - 2 * EDGE - 1 + line or line
    local is_gap = count > SUMMARY_FROM and line == EDGE + 1
    lines[line] = is_gap and ("... %d more"):format(count - 2 * EDGE)
      or tostring(moth.no_grad(moth.select, self, 1, row))
  end
  local rows = table.concat(lines, ",\n"):gsub("\n(%f[^\n])", "\n        ")
  return ("nested({%s}%s)"):format(rows, self:requires_grad() and ", requires_grad=true" or "")
end

local GUARDED = "to_padded values lengths offsets with_inner shape size numel is_contiguous version get set"

install(Nested, handle, methods, GUARDED, function(t, method)
  if not Nested:is(t) then raise("%s: call it on a nested tensor, with a colon", method) end
end)

return Nested
