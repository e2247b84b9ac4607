--- Builds ONNX nodes. `onnx.Add(a, 1)` gives the value of a new node, and so does `a + 1`. Among the inputs, a number
--- becomes a constant of the dtype of the values beside it, a list an int64 vector, and false an input that is left
--- out. A last table with string keys has the attributes.
local entries = require("moth.internal.entries")

jit.off(true, true)

---@class moth.onnx.ExportedNode
---@field op_type string? nil for an input, a captured tensor and a refusal
---@field inputs (moth.onnx.Value|false)[]
---@field attributes table<string, any>
---@field serial integer a node is made after those that it uses
---@field scope moth.onnx.Scope? the body of the loop that it is in
---@field data any? of a constant: a tensor, a number or a list
---@field dtype string of its first output
---@field outputs integer? how many it must have, even if they are unused
---@field name string?
---@field refusal string? why it has no translation, which is an error only if an output needs the node

---@class moth.onnx.Scope
---@field inputs moth.onnx.Value[]
---@field outputs moth.onnx.Value[]

---@class moth.onnx.Value
---@field node moth.onnx.ExportedNode
---@field index integer among the node's outputs
---@field dtype string
---@field shape (integer|string|false)[] of a rule's argument: for a size that may vary, its name or false
---@field ndim integer likewise
---@field [string] any
local Value = {}
Value.__index = Value

--- New nodes go in `scope`, and a refusal names `origin`, the op that is being translated.
---@type table<string, any>
local onnx = { scope = false, origin = "" }

local function set_of(words)
  local set = {}
  for word in words:gmatch("%S+") do
    set[word] = true
  end
  return set
end

-- What ONNX Runtime has kernels for. The operators that compute get no dtype below 32 bits, and 16-bit floats are
-- computed in float32 by Moth too.
local WIDER = { bool = "int32", uint8 = "int32", int8 = "int32", float16 = "float32", bfloat16 = "float32" }
local MOVES = set_of("And Or Xor Not Concat Expand Gather GatherElements GatherND NonZero Pad Size Slice")
local ANY_DTYPE = set_of("Cast Identity Loop Reshape Shape Squeeze Transpose Unsqueeze")
local NO_FLOAT64 = set_of("Acos Acosh Asin Asinh Atan Atanh Cosh Erf Sinh Tan")
local GIVES_BOOL = set_of("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
local GIVES_INT64 = set_of("ArgMax ArgMin NonZero Shape Size")

local serial = 0

--- The first output of a new node.
---@param node table
---@param dtype string
---@return moth.onnx.Value
function onnx.value(node, dtype)
  serial = serial + 1
  node.serial, node.inputs, node.attributes = serial, node.inputs or {}, node.attributes or {}
  node.scope, node.dtype = node.data == nil and onnx.scope or nil, dtype
  return setmetatable({ node = node, index = 1, dtype = dtype }, Value)
end

---@param item any
---@return boolean
function onnx.is_value(item) return getmetatable(item) == Value end

local is_value = onnx.is_value

--- Whether an argument, or a list, has nothing that only a run can tell.
---@param item any
---@return boolean
function onnx.is_fixed(item)
  for _, each in entries(type(item) == "table" and not is_value(item) and not item.outputs and item or {}) do
    if not onnx.is_fixed(each) then return false end
  end
  return not is_value(item)
end

--- Whether a number is an integer at every run.
---@param number any
---@return boolean
function onnx.is_whole(number)
  if is_value(number) then return number.dtype == "int64" end
  return type(number) == "cdata" or number % 1 == 0 and math.abs(number) <= 2 ^ 53
end

---@param reason string
---@param dtype string?
---@return moth.onnx.Value
function onnx.refuse(reason, dtype) return onnx.value({ refusal = onnx.origin .. ": " .. reason }, dtype or "int64") end

--- Converts a value, or makes a constant of a number or a boolean.
---@param item any
---@param dtype string
---@return moth.onnx.Value
function onnx.cast(item, dtype)
  if not is_value(item) then return onnx.value({ op_type = "Constant", data = item }, dtype) end
  if item.dtype == dtype then return item end
  return onnx.value({ op_type = "Cast", inputs = { item }, attributes = { to = dtype } }, dtype):like(item)
end

--- Converts a value to the dtype in which arithmetic on it is done.
---@param item any
---@param dtype string? of the value, by default
---@return moth.onnx.Value
function onnx.widened(item, dtype)
  dtype = dtype or item.dtype
  return onnx.cast(is_value(item) and onnx.cast(item, dtype) or item, WIDER[dtype] or dtype)
end

--- The int64 vector of a list of numbers and 0-d values.
---@param list any[]
---@return moth.onnx.Value
local function vector(list)
  if onnx.is_fixed(list) then return onnx.cast({ unpack(list) }, "int64") end
  local parts = {}
  for i, item in ipairs(list) do
    parts[i] = is_value(item) and onnx.Unsqueeze(onnx.cast(item, "int64"), { 0 }) or vector({ item })
  end
  return parts[2] and onnx.node("Concat", parts, { axis = 0 }) or parts[1]
end

---@param op_type string
---@param inputs any[]
---@param attributes table<string, any>?
---@return moth.onnx.Value
function onnx.node(op_type, inputs, attributes)
  local first, dtype = op_type == "Where" and 2 or 1, nil
  while inputs[#inputs] == false do -- ONNX Runtime crashes on some that end the list
    inputs[#inputs] = nil
  end
  for i = first, #inputs do
    local input = inputs[i]
    if type(input) == "table" and not is_value(input) then input = vector(input) end
    if is_value(input) and not (ANY_DTYPE[op_type] or MOVES[op_type] and input.dtype ~= "bfloat16") then
      input = onnx.widened(input)
    end
    inputs[i], dtype = input, dtype or is_value(input) and input.dtype or nil
  end
  for i, input in ipairs(inputs) do
    if input and not is_value(input) then inputs[i] = onnx.cast(input, dtype or "int64") end
  end
  dtype = GIVES_BOOL[op_type] and "bool" or GIVES_INT64[op_type] and "int64" or dtype or "int64"
  local reason = dtype == "float64" and NO_FLOAT64[op_type] and "ONNX Runtime lacks it for float64; convert to float32"
    or not onnx.is_fixed(attributes) and "its options cannot vary between runs"
  local node = { op_type = op_type, inputs = inputs, attributes = attributes }
  node.refusal = reason and onnx.origin .. ": " .. reason or nil
  return onnx.value(node, dtype)
end

--- Zeros of the shape of `holds`, by a node that fails where that is false. ONNX has no operator that asserts, but an
--- index out of range is an error, and runtimes show the name of the node.
---@param holds moth.onnx.Value
---@param message string
---@return moth.onnx.Value
function onnx.check(holds, message)
  local zeros = onnx.Gather({ 0 }, onnx.cast(onnx.Not(holds), "int64"))
  zeros.node.name = message
  return zeros
end

--- The same output, with the shape of `other`.
---@param other { shape: any[]? }
---@return moth.onnx.Value
function Value:like(other)
  local copy = self:output(self.index, self.dtype)
  if other.shape then
    copy.shape, copy.ndim = other.shape, #other.shape
  end
  return copy
end

--- Another output of the same node.
---@param index integer
---@param dtype string
---@return moth.onnx.Value
function Value:output(index, dtype) return setmetatable({ node = self.node, index = index, dtype = dtype }, Value) end

--- The axis, from 0, of one of Moth's dimensions.
---@param dim integer
---@return integer
function Value:axis(dim) return dim > 0 and dim - 1 or dim + math.max(self.ndim, 1) end

--- A number if the size is the same at every run, and else a value.
---@param axis integer
---@return any
function Value:size(axis)
  local size = self.shape[axis + 1]
  return type(size) == "number" and size or onnx.Gather(onnx.Shape(self), onnx.cast(axis, "int64"))
end

---@return boolean
function Value:is_float() return self.dtype:find("float") ~= nil end

for method, op_type in entries({ __add = "Add", __sub = "Sub", __mul = "Mul", __div = "Div" }) do
  Value[method] = function(a, b) return onnx.node(op_type, { a, b }) end
end

function Value.__unm(a) return onnx.Neg(a) end

return setmetatable(onnx, {
  __index = function(_, op_type)
    return function(...)
      local inputs = { ... }
      local last = inputs[#inputs]
      local is_named = type(last) == "table" and not is_value(last) and type((entries(last)(last))) == "string"
      return onnx.node(op_type, inputs, is_named and table.remove(inputs) or nil)
    end
  end,
})
