--- Lists of names, one for each dimension. A function that can fail returns nil and the reason.
jit.off(true, true)

---@alias moth.Names (string|false)[] false for a dimension that has none

local names = {}

--- In a list from a script, "..." stands for the dimensions that the list leaves out.
local REST = "..."

---@param name any
---@return string
local function show_one(name) return type(name) == "string" and ("%q"):format(name) or tostring(name) end

---@param list moth.Names
---@return string
function names.show(list)
  local parts = {}
  for i, name in ipairs(list) do
    parts[i] = show_one(name)
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

---@param count integer
---@return moth.Names
function names.none(count)
  local list = {}
  for i = 1, count do
    list[i] = false
  end
  return list
end

--- The first place of `name` in a list.
---@param list moth.Names
---@param name any
---@return integer?
function names.find(list, name)
  for i = 1, #list do
    if list[i] == name then return i end
  end
end

--- A dimension's number, given that or its name.
---@param list moth.Names
---@param dim any
---@return any dim
---@return string? err
function names.resolve(list, dim)
  if type(dim) ~= "string" then return dim end
  local found = names.find(list, dim)
  return found, not found and ("there is no dimension %q among %s"):format(dim, names.show(list)) or nil
end

--- The first name that occurs twice in a list, if any.
---@param list moth.Names
---@return string?
function names.repeated(list)
  for i, name in ipairs(list) do
    if name and names.find(list, name) < i then return name end
  end
end

--- The keys of a plain table; nil for any other value.
---@param value any
---@return any[]?
function names.keys_of(value)
  if type(value) ~= "table" or getmetatable(value) then return nil end
  local keys, key = {}, next(value)
  while key ~= nil do
    keys[#keys + 1], key = key, next(value, key)
  end
  return keys
end

--- Says why a script's value is not a list of distinct names.
---@param list any
---@return string?
local function error_in(list)
  local keys = names.keys_of(list)
  if not keys or #keys ~= #list then
    return 'the names must be a list, such as { "N", false, "C" }, with false for a dimension that has none'
  end
  for i = 1, #list do
    if list[i] ~= false and (type(list[i]) ~= "string" or list[i] == "") then
      return ("name %d must be a string that is not empty, or false, got %s"):format(i, show_one(list[i]))
    end
  end
  local twice = names.repeated(list)
  return twice and ("%q stands twice in %s"):format(twice, names.show(list))
end

--- A copy of `list`, with `middle` in place of its items from `first` to `last`.
---@generic T
---@param list T[]
---@param first integer
---@param last integer
---@param middle T[]
---@return T[]
function names.spliced(list, first, last, middle)
  local result = {}
  for i = 1, math.min(first - 1, #list) do
    result[i] = list[i]
  end
  for _, item in ipairs(middle) do
    result[#result + 1] = item
  end
  for i = math.max(last + 1, 1), #list do
    result[#result + 1] = list[i]
  end
  return result
end

--- A copy of a script's list, as new names for dimensions that have `current`. A "..." keeps those at its place.
---@param list any
---@param current moth.Names
---@return moth.Names? checked
---@return string? err
function names.checked(list, current)
  local err = error_in(list)
  if err then return nil, err end
  local rest = names.find(list, REST)
  if #list ~= #current and not (rest and #list - 1 <= #current) then
    return nil, ("needs a name for each of %d dimensions, got %s"):format(#current, names.show(list))
  end
  if not rest then return { unpack(list) } end
  local kept = { unpack(current, rest, rest + #current - #list) }
  if names.find(kept, REST) then return nil, '"..." cannot be the name of a dimension' end
  return names.checked(names.spliced(list, rest, rest, kept), current)
end

--- For each dimension of a tensor that is aligned to `wanted`, the one of `current` that it is, or false if it is new.
---@param current moth.Names
---@param wanted any
---@return (integer|false)[]? sources
---@return string? err
function names.alignment(current, wanted)
  local err = error_in(wanted) or names.find(wanted, false) and "each dimension to align to needs a name"
  if err then return nil, err end
  local sources, others = {}, {}
  for i, name in ipairs(wanted) do
    sources[i] = names.find(current, name) or false
  end
  for dim = 1, #current do
    if not names.find(sources, dim) then others[#others + 1] = dim end
  end
  local rest = names.find(wanted, REST)
  if rest then return names.spliced(sources, rest, rest, others) end
  if not others[1] then return sources end
  local message = '%s leaves out dimension %d of %s; list it, or write "..." for all the others'
  return nil, message:format(names.show(wanted), others[1], names.show(current))
end

return names
