--- The names of a graph's inputs and outputs.
local errors = require("moth.internal.errors")

jit.off(true, true)

local names = {}

---@param name any
---@return boolean
local function is_name(name) return type(name) == "string" and name ~= "" and not name:find("%z") end

--- Notes the keys that lead to each leaf, joined by dots, if one of them is a string.
---@param item moth.Structure
---@param path string?
---@param has_word boolean?
---@param paths table<integer, string>
local function note_paths(item, path, has_word, paths)
  if type(item) == "number" then
    paths[item] = has_word and is_name(path) and path or nil
    return
  end
  for _, key in ipairs(item.keys or {}) do
    local part = (type(key) == "string" or type(key) == "number") and tostring(key)
    if part then note_paths(item.items[key], path and path .. "." .. part or part, has_word or part == key, paths) end
  end
end

--- Names each leaf by its keys, or else by its position. A name that is taken gets the position added.
---@param values moth.Values
---@param count integer of the leaves
---@param kind "input"|"output"
---@return string[]
function names.default(values, count, kind)
  local list, taken = {}, {}
  for i = 1, values.n do
    note_paths(values.items[i] or {}, nil, false, list)
  end
  for i = 1, count do
    local name = list[i] or kind .. i
    while taken[name] do
      name = name .. "_" .. i
    end
    list[i], taken[name] = name, true
  end
  return list
end

--- Returns a copy of the names that a script or a file has given.
---@param caller string
---@param given any
---@param count integer
---@param kind "input"|"output"
---@return string[]
function names.checked(caller, given, count, kind)
  local suits = errors.is_table(given) and #given == count
  errors.check(suits, caller, ("the %s names"):format(kind), ("a list of %d"):format(count), given)
  local list, taken = {}, {}
  for i = 1, count do
    local name = given[i]
    errors.check(is_name(name), caller, ("the name of %s %d"):format(kind, i), "text that is not empty", name)
    if taken[name] then errors.raise("%s: %ss %d and %d are both named '%s'", caller, kind, taken[name], i, name) end
    list[i], taken[name] = name, i
  end
  return list
end

return names
