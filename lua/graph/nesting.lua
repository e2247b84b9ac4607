--- A function's arguments and results may nest in plain tables, while a graph's inputs and outputs are flat lists.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")

jit.off(true, true)

--- A position in the flat list, a table, or a value that never changes.
---@alias moth.Nesting integer|{ keys: any[], items: moth.Nesting[] }|{ fixed: any }

local nesting = { DEEPEST = 32 }

---@param value any
---@return boolean
function nesting.is_plain_table(value) return type(value) == "table" and getmetatable(value) == nil end

local function precedes(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "number" or type(a) == "string" then return a < b end
  return tostring(a) < tostring(b)
end

---@param who string
---@param value any
---@param is_leaf fun(value: any): boolean
---@param flat any[]
---@param depth integer
---@return moth.Nesting
local function flatten(who, value, is_leaf, flat, depth)
  if not nesting.is_plain_table(value) then
    if not is_leaf(value) then return { fixed = value } end
    flat[#flat + 1] = value
    return #flat
  end
  if depth > nesting.DEEPEST then
    errors.raise("%s: tables nest more than %d deep; does one contain itself?", who, nesting.DEEPEST)
  end
  local keys, items = {}, {}
  for key in entries(value) do
    keys[#keys + 1] = key
  end
  table.sort(keys, precedes)
  for i, key in ipairs(keys) do
    items[i] = flatten(who, value[key], is_leaf, flat, depth + 1)
  end
  return { keys = keys, items = items }
end

--- Lists the leaves of `list[1]` to `list[list.n]`, those of a table in the order of their keys.
---@param who string
---@param list table
---@param is_leaf fun(value: any): boolean
---@return any[] flat
---@return moth.Nesting[]
function nesting.flatten(who, list, is_leaf)
  local flat, items = {}, {}
  for i = 1, list.n do
    items[i] = flatten(who, list[i], is_leaf, flat, 1)
  end
  return flat, items
end

---@param item moth.Nesting
---@param flat any[]
---@return any
local function build(item, flat)
  if type(item) == "number" then return flat[item] end
  if not item.keys then return item.fixed end
  local built = {}
  for i, key in ipairs(item.keys) do
    built[key] = build(item.items[i], flat)
  end
  return built
end

--- The reverse of `flatten`.
---@param items moth.Nesting[]
---@param flat any[]
---@return table list
function nesting.build(items, flat)
  local list = { n = #items }
  for i, item in ipairs(items) do
    list[i] = build(item, flat)
  end
  return list
end

---@param count integer
---@return moth.Nesting[]
function nesting.flat(count)
  local items = {}
  for i = 1, count do
    items[i] = i
  end
  return items
end

---@param items moth.Nesting[]
---@return boolean
function nesting.is_flat(items)
  for i, item in ipairs(items) do
    if item ~= i then return false end
  end
  return true
end

---@param a moth.Nesting?
---@param b moth.Nesting?
---@return boolean
local function is_same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then return a == b end
  if not (a.keys and b.keys) then
    return a.keys == b.keys
      and (
        rawequal(a.fixed, b.fixed) or errors.is_integer(a.fixed) and errors.is_integer(b.fixed) and a.fixed == b.fixed
      )
  end
  for i = 1, math.max(#a.keys, #b.keys) do
    if not rawequal(a.keys[i], b.keys[i]) or not is_same(a.items[i], b.items[i]) then return false end
  end
  return true
end

local ABSENT = {}

--- The first position at which two lists nest differently, if there is one.
---@param a moth.Nesting[]
---@param b moth.Nesting[]
---@return integer?
function nesting.difference(a, b)
  for i = 1, math.max(#a, #b) do
    if not is_same(a[i] or ABSENT, b[i] or ABSENT) then return i end
  end
end

---@return table list
function nesting.pack(...) return { n = select("#", ...), ... } end

return nesting
