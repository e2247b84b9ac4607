--- The helpers that samples are written with. An input describes a tensor, by default of the dtype under test, and its
--- last arguments are its shape.
local entries = require("moth.internal.entries")
local last_index = require("moth.internal.last_index")
local moth = require("moth")

jit.off(true, true)

local FLOAT64 = { dtype = "float64" }
local FLOATS = { "float16", "bfloat16", "float32", "float64" }
local NUMERIC = { "uint8", "int8", "int32", "int64", unpack(FLOATS) }

local input = {
  ALL = { "bool", unpack(NUMERIC) },
  NUMERIC = NUMERIC,
  FLOATS = FLOATS,
  SIGNED = { "int8", "int32", "int64", unpack(FLOATS) },
  INTEGERS = { "uint8", "int8", "int32", "int64" },
  INF = math.huge,
  NAN = 0 / 0,
  -- These stand for the names of the dtype and the device under test, and for a new generator.
  DTYPE = { text = "DTYPE" },
  DEVICE = { text = "DEVICE" },
  GENERATOR = { text = "GENERATOR" },
}

---@param dtype string|false|nil
---@return boolean
function input.is_float(dtype) return dtype and dtype:find("float") ~= nil or false end

---@class moth.testing.Input
---@field [any] any
local Input = {}
Input.__index = Input

---@param value any
---@return boolean
function input.is(value) return getmetatable(value) == Input end

--- A table's keys: the positions, with those that hold nil, and then the names in order.
---@param value table
---@return (integer|string)[]
function input.keys(value)
  local keys = {}
  for key in entries(value) do
    keys[#keys + 1] = type(key) == "string" and key or nil
  end
  table.sort(keys)
  for i = 1, last_index(value) do
    table.insert(keys, i, i)
  end
  return keys
end

--- A list of arguments, much as a sample spells it.
---@param values table
---@return string
function input.show(values)
  local parts = {}
  for i, key in ipairs(input.keys(values)) do
    local value = values[key]
    local text = type(value) == "string" and '"' .. value .. '"' or value ~= value and "nan" or tostring(value)
    if type(value) == "table" then text = value.text or ("{%s}"):format(input.show(value)) end
    parts[i] = type(key) == "string" and key .. "=" .. text or text
  end
  return table.concat(parts, ",")
end

---@param word string
---@param args any[]
---@param fields table
---@return moth.testing.Input
local function new(word, args, fields)
  fields.text = ("%s(%s)"):format(word, input.show(args))
  return setmetatable(fields, Input)
end

--- Draws tenths in a float dtype, which gives ties and uses every bit of the mantissa. Other dtypes get integers.
function input.between(low, high, ...) return new("between", { low, high, ... }, { low, high, shape = { ... } }) end

function input.real(...) return new("real", { ... }, { -4, 4, shape = { ... } }) end

function input.positive(...) return new("positive", { ... }, { 0.5, 3, shape = { ... } }) end

--- From -1 to 1, and whole in every dtype, so that sums are exact in any order.
function input.unit(...) return new("unit", { ... }, { -1, 1, shape = { ... }, whole = true }) end

--- From -4 to 4 without ties, as far as the dtype can tell that many apart.
function input.distinct(...) return new("distinct", { ... }, { -4, 4, shape = { ... }, distinct = true }) end

function input.mask(...) return new("mask", { ... }, { 0, 1, shape = { ... }, dtype = "bool" }) end

--- Indices from 1 to `size`, which may repeat.
function input.index(size, ...)
  return new("index", { size, ... }, { 1, size, shape = { ... }, dtype = "int64", is_index = true })
end

--- A tensor of exactly these values: a number, or nested lists.
function input.given(values) return new("given", { values }, { values = values }) end

function input.indices(list) return new("indices", { list }, { values = list, dtype = "int64", is_index = true }) end

--- Zero, the infinities and NaN among other numbers, as a row, or as a column that meets each element of the row.
function input.special(direction)
  ---@type any[]
  local values = { 0, 1, -1, 0.5, -2.5, 2 ^ -12, 30, -30, input.INF, -input.INF, input.NAN }
  for i = 1, direction == "column" and #values or 0 do
    values[i] = { values[i] }
  end
  return new("special", { direction }, { values = values, is_rough = true })
end

---@param suffix string
---@param fields table
---@return moth.testing.Input
function Input:with(suffix, fields)
  for key, value in entries(self) do
    if fields[key] == nil then fields[key] = value end
  end
  fields.text = self.text .. suffix
  return setmetatable(fields, Input)
end

--- Copies the input with a fixed dtype, whichever is under test.
function Input:as(dtype) return self:with(":" .. dtype, { dtype = dtype }) end

--- Copies the input with the dtype under test.
function Input:tested() return self:with(":tested", { dtype = false }) end

--- Copies the input, marked as one that the op gives no gradient.
function Input:fixed() return self:with(":fixed", { is_fixed = true }) end

--- Draws a CPU tensor from the random stream. `smooth` asks for floats without ties, away from any op's kinks.
---@param dtype string
---@param smooth boolean?
---@return moth.Tensor
function Input:make(dtype, smooth)
  dtype = self.dtype or dtype
  if self.values then return moth.tensor(self.values, FLOAT64):to(dtype) end
  local low, high, count = self[1], self[2], 1
  for _, size in ipairs(self.shape) do
    count = count * size
  end
  local steps = input.is_float(dtype) and not self.whole and 10 or 1
  smooth = smooth or self.distinct and count > 1e5 -- so long a permutation would take most of a test's time
  if smooth and steps > 1 then return (moth.rand(self.shape, FLOAT64) * (high - low) + low):to(dtype) end
  if self.distinct then
    local ranks = moth.randperm(count):view(self.shape)
    return (steps > 1 and ranks:to("float64") * ((high - low) / count) + low or ranks):to(dtype)
  end
  if dtype == "bool" or dtype == "uint8" then
    low, high = math.max(low, 0), dtype == "bool" and 1 or high
  end
  return (moth.randint(math.ceil(low * steps), math.floor(high * steps), self.shape, FLOAT64) / steps):to(dtype)
end

--- A sample for each length of row around a warp and a block, and for one that is `n` long. `sample(rows, length)`
--- is given enough rows for `n` elements. More samples may follow.
---@param n integer
---@param sample fun(rows: integer, length: integer): table
---@return table[]
function input.rows(n, sample, ...)
  local samples = { ... }
  for i, length in ipairs({ 33, 1, 31, 1025, n }) do
    table.insert(samples, i, sample(math.floor(n / length) + 1, length))
  end
  return samples
end

return input
