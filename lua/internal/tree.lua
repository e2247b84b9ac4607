--- Trees: values in nested plain tables, as JAX's pytrees. `flatten` splits a tree into its leaves, which are tensors
--- unless the caller says otherwise, and its structure: the tables, and the fixed values, which are all the others.
--- A compound (see held.lua) that the caller does not take as a leaf counts as the table of its fields.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local is_tensor = require("moth.internal.tensor").is_tensor
local new_table = require("table.new")

jit.off(true, true)

--- A leaf's position in the list of leaves; a table, with its keys in order, its items by key and, if it stands for a
--- compound, its model; or a fixed value.
---@alias moth.Structure integer|moth.Branch|{ fixed: any }
---@alias moth.Branch { keys: any[], items: table<any, moth.Structure>, model: moth.CompoundModel? }

---@alias moth.Predicate fun(a: any, b: any): any

local tree = {}

---@param value any
---@return boolean
function tree.is_plain(value) return type(value) == "table" and getmetatable(value) == nil end

--- The leaves of a transform: the tensors that are no compounds.
---@param value any
---@return boolean
function tree.is_part(value) return is_tensor(value) and not held.is_compound(value) end

--- The leaves that can be differentiated, or updated: the integers in a compound are constants.
---@param value any
---@param is_held boolean?
---@return boolean
function tree.is_variable(value, is_held) return tree.is_part(value) and (not is_held or value:is_floating_point()) end

local function precedes(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "number" or type(a) == "string" then return a < b end
  return tostring(a) < tostring(b)
end

local function step(key) return ("[%s]"):format(errors.show(key)) end

--- For a cycle, returns nil and the path to it.
---@param open table<table, true?> the tables that contain `value`
---@param is_held boolean? the value is in a compound; `is_leaf` gets that too
---@return moth.Structure?, string?
local function flatten(value, is_leaf, leaves, open, is_held)
  local model
  if type(value) ~= "table" or getmetatable(value) ~= nil then
    if is_leaf(value, is_held) then
      leaves[#leaves + 1] = value
      return #leaves
    end
    if not held.is_compound(value) then return { fixed = value } end
    model, value = held.model(value), held.fields(value)
  end
  if open[value] then return nil, "" end
  local keys, count, is_sorted, has_only_names = new_table(4, 0), 0, true, true
  for key in entries(value) do
    count = count + 1
    keys[count], is_sorted = key, is_sorted and key == count
    has_only_names = has_only_names and type(key) == "string"
  end
  if not is_sorted then table.sort(keys, not has_only_names and precedes or nil) end
  local items, structure = new_table(is_sorted and count or 0, is_sorted and 0 or count), new_table(0, 3)
  structure.keys, structure.items, structure.model, open[value] = keys, items, model, true
  for i = 1, count do
    local item, path
    if model and not held.is_declared(model.handlers, keys[i]) then
      item = { fixed = value[keys[i]] }
    else
      item, path = flatten(value[keys[i]], is_leaf, leaves, open, is_held or model ~= nil)
    end
    if not item then return nil, step(keys[i]) .. path end
    items[keys[i]] = item
  end
  open[value] = nil
  return structure
end

--- Lists a tree's leaves, depth first, in the order of their keys.
---@param caller string
---@param value any
---@param is_leaf moth.Predicate
---@return any[] leaves
---@return moth.Structure
function tree.flatten(caller, value, is_leaf)
  local leaves = new_table(4, 0)
  local structure, path = flatten(value, is_leaf, leaves, new_table(0, 4))
  return leaves, structure or errors.raise("%s: tables may not contain themselves, as the one at %s does", caller, path)
end

--- As `flatten`, for an argument of a transform, which must not lose the tensors that a wrapper holds.
---@param caller string
---@param value any
---@param is_leaf moth.Predicate
---@return any[] leaves
---@return moth.Structure
function tree.arguments(caller, value, is_leaf)
  return tree.flatten(caller, value, function(each, is_held)
    held.check(each, caller)
    return is_leaf(each, is_held)
  end)
end

---@param structure moth.Structure
---@param leaves any[]
---@param is_plain boolean? a compound becomes the table of its fields, as it does anyway if a part is no tensor
---@return any
function tree.unflatten(structure, leaves, is_plain)
  if type(structure) == "number" then return leaves[structure] end
  if not structure.keys then return structure.fixed end
  local built, keys, is_whole = {}, structure.keys, structure.model and not is_plain
  for i = 1, #keys do
    local item = structure.items[keys[i]]
    built[keys[i]] = tree.unflatten(item, leaves, is_plain)
    is_whole = is_whole and (type(item) ~= "number" or is_tensor(built[keys[i]]))
  end
  return is_whole and held.rebuild(structure.model, built) or built
end

--- The path to a leaf, such as `["w"][1]`, for an error.
---@param structure moth.Structure
---@param position integer
---@return string?
function tree.path(structure, position)
  if type(structure) == "number" then return structure == position and "" or nil end
  for _, key in ipairs(structure.keys or {}) do
    local path = tree.path(structure.items[key], position)
    if path then return step(key) .. path end
  end
end

--- Fills `leaves` from a tree that should have a known structure. Returns nothing, or else the first mismatch.
---@param structure moth.Structure
---@param value any
---@param leaves any[]
---@param is_leaf moth.Predicate
---@param fits moth.Predicate whether a fixed value, or nil for an extra key, may be replaced by the second argument
---@return string? path
---@return string? wanted such as "a tensor"; nil in place of a fixed value
---@return any found
function tree.match(structure, value, leaves, is_leaf, fits)
  if type(structure) == "number" then
    leaves[structure] = value
    return not is_leaf(value) and "" or nil, "a tensor", value
  end
  if not structure.keys and is_tensor(structure.fixed) and is_tensor(value) then return nil end -- a compound's constant
  if not structure.keys then return not fits(structure.fixed, value) and "" or nil, nil, value end
  local handlers = structure.model and structure.model.handlers
  if handlers and not handlers.key:is(value) then return "", ("a '%s' tensor"):format(handlers.name), value end
  value = handlers and held.fields(value) or value
  if not tree.is_plain(value) then return "", "a table", value end
  for _, key in ipairs(structure.keys) do
    local path, wanted, found = tree.match(structure.items[key], value[key], leaves, is_leaf, fits)
    if path then return step(key) .. path, wanted, found end
  end
  for key, item in entries(value) do
    if not (structure.items[key] or fits(nil, item)) then return step(key), nil, item end
  end
end

return tree
