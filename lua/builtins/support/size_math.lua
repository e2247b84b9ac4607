--- What composites and derivatives use in place of `math` on sizes. Inside a trace a size may be dynamic, and is then
--- no Lua number: it has arithmetic, and each comparison adds a guard to the graph (see graph/numbers.lua).
local tensor = require("moth.internal.tensor")

local size_math = {}

---@param a number
---@param b number
---@return number
function size_math.max(a, b) return tensor.sizes and tensor.sizes.calculate("max", a, b) or math.max(a, b) end

---@param a number
---@param b number
---@return number
function size_math.min(a, b) return tensor.sizes and tensor.sizes.calculate("min", a, b) or math.min(a, b) end

---@param a number
---@return integer
function size_math.floor(a) return tensor.sizes and tensor.sizes.calculate("floor", a) or math.floor(a) end

---@param a number
---@return integer
function size_math.ceil(a) return tensor.sizes and 0 - size_math.floor(-a) or math.ceil(a) end

--- The Lua number that a size has now, for a message, or for a choice between two ways to the same result.
---@param size number
---@return number
function size_math.example(size) return tensor.sizes and tensor.sizes.plain(size) or size end

--- Sizes as text, for a message.
---@param sizes integer[]
---@param separator string
---@return string
function size_math.show(sizes, separator)
  local examples = {}
  for dim, size in ipairs(sizes) do
    examples[dim] = size_math.example(size)
  end
  return table.concat(examples, separator)
end

--- The Lua number that a size has now, for the count of a loop. A graph then raises for any other.
---@param size integer
---@return integer
function size_math.fixed(size) return tensor.sizes and tensor.sizes.fixed(size) or size end

--- Whether two lists have the same sizes.
---@param a integer[]
---@param b integer[]
---@return boolean
function size_math.same_shape(a, b)
  for dim, size in ipairs(a) do
    if size ~= b[dim] then return false end
  end
  return #a == #b
end

--- The size to which two sizes broadcast, or nil. It compares a dynamic size with 1 only where that decides.
---@param a integer
---@param b integer
---@return integer?
function size_math.broadcast(a, b)
  if rawequal(a, 1) then return b end
  if rawequal(b, 1) or a == b or b == 1 then return a end
  return a == 1 and b or nil
end

return size_math
