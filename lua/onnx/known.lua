--- A **known** value is a small array that lies in Lua: a shape, a constant, or what is computed from those. So shape
--- arithmetic calls no op and reads no tensor, and is no break in a compiled call. Inside a trace, its items may be
--- dynamic sizes. A boolean is 0 or 1. It has those methods of a tensor that the operators use to move elements.
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local numbers = require("moth.graph.numbers")
local product = require("moth.builtins.support.common").product

local raise, is_tracer = errors.raise, numbers.is_tracer

jit.off(true, true)

---@class moth.onnx.Known
---@field items any[] with the last index varying fastest
---@field sizes integer[]
---@field type string
local Known = {}
Known.__index = Known

local known = { MOST_ITEMS = 64 }

local LISTS = { "items", "sizes" }

---@param items any[]
---@param dtype string
---@param sizes integer[]? a vector's by default
---@return moth.onnx.Known
function known.new(items, dtype, sizes)
  return setmetatable({ items = items, type = dtype, sizes = sizes or { #items } }, Known)
end

---@param value any
---@return boolean
function known.is(value) return getmetatable(value) == Known end

--- The elements of a known value or of a tensor, which has to be read for them.
---@param value any
---@return any[]
function known.items(value)
  if known.is(value) then return { unpack(value.items) } end
  return (value:dtype() == "bool" and value:to("uint8") or value):detach():reshape({ -1 }):totable()
end

---@param t moth.Tensor
---@return moth.onnx.Known
function known.of(t) return (known.new(known.items(t), t:dtype(), t:shape())) end

--- Turns int64 cdata, alone or in a list, into Lua numbers. Beyond 2^53 a size or an index only means "to the end".
---@generic T
---@param value T
---@return T
function known.doubles(value)
  if type(value) ~= "table" then return is_tracer(value) and value or value and tonumber(value) end
  for i, item in ipairs(value) do
    value[i] = known.doubles(item)
  end
  return value
end

---@param items any[]
---@return boolean
function known.has_tracer(items)
  for _, item in ipairs(items) do
    if is_tracer(item) then return true end
  end
  return false
end

--- Whether two are the same, with the very same dynamic sizes.
---@param a moth.onnx.Known
---@param b moth.onnx.Known
---@return boolean
function known.are_equal(a, b)
  for _, field in ipairs(LISTS) do
    local first, second = a[field], b[field]
    for i = 1, math.max(#first, #second) do
      if not rawequal(first[i], second[i]) then return false end
    end
  end
  return a.type == b.type
end

--- Where each element of an array with these strides lies, from `start`.
---@return integer[]
local function positions(sizes, strides, start)
  local list = { start }
  for dim, size in ipairs(sizes) do
    local longer = {}
    for _, position in ipairs(list) do
      for i = 0, size - 1 do
        longer[#longer + 1] = position + i * strides[dim]
      end
    end
    list = longer
  end
  return list
end

function Known:strides()
  local strides = {}
  for dim = 1, #self.sizes do
    strides[dim] = product(self.sizes, dim + 1)
  end
  return strides
end

function Known:strided(sizes, strides, start)
  local items = positions(sizes, strides, start or 1)
  for i, position in ipairs(items) do
    items[i] = self.items[position]
  end
  return known.new(items, self.type, sizes)
end

function Known:shape() return { unpack(self.sizes) } end

function Known:size(dim) return self.sizes[dim] end

function Known:ndim() return #self.sizes end

function Known:numel() return #self.items end

function Known:dtype() return self.type end

function Known:is_floating_point() return self.type:find("float") ~= nil end

function Known:reshape(shape)
  local sizes, total = { unpack(shape) }, product(shape)
  for dim, size in ipairs(sizes) do
    if size == -1 and total < 0 and #self.items % total == 0 then
      sizes[dim], total = #self.items / -total, #self.items
    elseif size < 0 or size > known.MOST_ITEMS then
      total = -1 / 0
    end
  end
  if total ~= #self.items then
    raise("cannot give %d elements the shape {%s}", #self.items, table.concat(shape, ", "))
  end
  return known.new(self.items, self.type, sizes)
end

function Known:unsqueeze(dim)
  local sizes = self:shape()
  table.insert(sizes, dim, 1)
  return (self:reshape(sizes))
end

function Known:permute(order)
  local sizes, strides, own = {}, {}, self:strides()
  for dim, from in ipairs(order) do
    sizes[dim], strides[dim] = self.sizes[from], own[from]
  end
  return (self:strided(sizes, strides))
end

--- Unlike a tensor's, the ends lie within the dimension, and the step may be negative.
function Known:slice(dim, first, last, step)
  local sizes, strides = self:shape(), self:strides()
  local start = 1 + (first - 1) * strides[dim]
  sizes[dim], strides[dim] = math.max(math.floor((last - first) / step) + 1, 0), strides[dim] * step
  return (self:strided(sizes, strides, start))
end

function Known:narrow(dim, first, length) return (self:slice(dim, first, first + length - 1, 1)) end

function Known:flip(dim) return (self:slice(dim, self.sizes[dim], 1, -1)) end

--- Checks an index, which may count from the end, and gives it from 1.
function Known:position(dim, index)
  local size = self.sizes[dim]
  local at = index < 0 and index + size + 1 or index
  return at >= 1 and at <= size and at or raise("an index is out of range for a size of %d", size)
end

function Known:select(dim, index)
  local at, sizes = self:position(dim, index), self:shape()
  table.remove(sizes, dim)
  return (self:narrow(dim, at, 1):reshape(sizes))
end

function Known:expand(sizes)
  local strides, own, added = {}, self:strides(), #sizes - #self.sizes
  for dim = 1, #sizes do
    strides[dim] = self.sizes[dim - added] == sizes[dim] and own[dim - added] or 0
  end
  return (self:strided(sizes, strides))
end

---@param parts moth.onnx.Known[]
---@param dim integer
---@return moth.onnx.Known
function known.cat(parts, dim)
  local items, sizes, total = {}, parts[1]:shape(), 0
  for _, part in ipairs(parts) do
    sizes[dim] = part.sizes[dim] or -1
    if table.concat(sizes, "x") ~= table.concat(part.sizes, "x") then raise("the inputs have different shapes") end
    total = total + sizes[dim]
  end
  for row = 0, product(sizes, 1, dim - 1) - 1 do
    for _, part in ipairs(parts) do
      local length = product(part.sizes, dim)
      table.move(part.items, row * length + 1, (row + 1) * length, #items + 1, items)
    end
  end
  sizes[dim] = total
  return (known.new(items, parts[1].type, sizes))
end

local single = ffi.new("float[1]")

--- Rounds to float32. A dynamic size is rounded by arithmetic alone, as in Veltkamp's splitting.
---@param number any
---@return any
function known.float32(number)
  if is_tracer(number) then
    local scaled = number * (2 ^ 29 + 1)
    return scaled - (scaled - number)
  end
  single[0] = number
  return single[0]
end

--- The whole numbers that a dtype and a double both hold.
local LIMITS = { bool = 2, int32 = 2 ^ 31, int64 = 2 ^ 53 }

--- Applies `fn` to the items of values that broadcast. Gives nil where a tensor must do it: for a value that is not
--- known, for a large result, and for numbers that a double does not compute as the dtype would.
---@param fn function
---@param dtype string of the result
---@param ... any
---@return moth.onnx.Known?
function known.map(fn, dtype, ...)
  local operands, sizes, items = { ... }, {}, {}
  if not (LIMITS[dtype] or dtype == "float32" or dtype == "float64") then return nil end
  for _, operand in ipairs(operands) do
    if not known.is(operand) then return nil end
    for i, size in ipairs(operand.sizes) do
      local dim = i - #operand.sizes - 1
      if size ~= 1 and (sizes[dim] or 1) ~= 1 and sizes[dim] ~= size then return nil end
      sizes[dim] = size == 1 and sizes[dim] or size
    end
  end
  local shape = {}
  while sizes[-#shape - 1] do
    table.insert(shape, 1, sizes[-#shape - 1])
  end
  if product(shape) > known.MOST_ITEMS then return nil end
  for i, operand in ipairs(operands) do
    operands[i] = operand:numel() == product(shape) and operand.items or operand:expand(shape).items
  end
  for i = 1, product(shape) do
    local arguments = {}
    for j, operand in ipairs(operands) do
      local number = numbers.plain(operand[i])
      if type(number) ~= "number" or number ~= number then return nil end
      arguments[j] = operand[i]
    end
    local item = fn(unpack(arguments))
    local example = numbers.plain(item)
    if LIMITS[dtype] and not (example % 1 == 0 and math.abs(example) < LIMITS[dtype]) then return nil end
    items[i] = dtype == "float32" and known.float32(item) or item
  end
  return (known.new(items, dtype, shape))
end

return known
