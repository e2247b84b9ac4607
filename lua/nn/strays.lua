--- Finds strays: modules and parameters that a module holds only in a plain table. Nothing registers those, so they
--- would silently be left out of training and of checkpoints.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local tree = require("moth.nn.tree")

local NONE = {}
local LEFT_OUT = "%s: the plain table '%s' holds a %s, which would be left out; use nn.ModuleList, or the fields of an "
  .. "nn.Module()"

--- The set of modules and tensors registered under `root` or any of its ancestors. These are not strays, so a layer
--- may refer back to its parent or its siblings.
---@param root moth.nn.Module
---@param caller string
---@return table<any, true>
local function family_of(root, caller)
  local family, pending, seen = {}, { root }, { [root] = true }
  while pending[1] do
    local module = table.remove(pending)
    for _, members in ipairs({ tree.modules(module, caller), tree.tensors(module, caller, tree.ALL) }) do
      for _, member in ipairs(members) do
        family[member.value] = true
      end
    end
    for parent in entries(getmetatable(module).parents) do
      if not seen[parent] then table.insert(pending, parent) end
      seen[parent] = true
    end
  end
  return family
end

--- A table with more entries than this, such as a vocabulary, takes too long to search at each step.
local LARGE = 1000

--- The large tables that held no module, parameter or buffer when they were last searched.
---@type table<table, true?>
local cleared = setmetatable({}, { __mode = "k" })

--- Lists the modules, parameters and buffers in a field: among the keys and values of plain tables, and in the array
--- part of other tables. The named fields of an object, such as an optimizer, are not searched.
---@param field table
---@param seen table<table, true>
---@return table[]
local function search(field, seen)
  local pending, found, count = {}, {}, 0
  local function note(item)
    count = count + 1
    if type(item) ~= "table" or seen[item] then return end
    seen[item] = true
    table.insert((tree.is_module(item) or tree.marks[item]) and found or pending, item)
  end
  note(field)
  while pending[1] do
    local holder = table.remove(pending)
    for key, item in (getmetatable(holder) and ipairs or entries)(holder) do
      if type(key) == "table" then note(key) end
      note(item)
    end
  end
  cleared[field] = count > LARGE and not found[1] or nil
  return found
end

--- Raises if `root`, or a module below it, holds a stray.
---@param root moth.nn.Module
---@param caller string the method that asks
---@param is_frequent boolean? the method may run at each step, so the check skips the tables in `cleared`
return function(root, caller, is_frequent)
  local seen, family = {}, nil
  for _, member in ipairs(tree.modules(root, caller)) do
    for name, field in entries(getmetatable(member.value).fields) do
      local is_holder = errors.is_table(field) and not (tree.is_module(field) or is_frequent and cleared[field])
      for _, found in ipairs(is_holder and not seen[field] and search(field, seen) or NONE) do
        family = family or family_of(root, caller)
        if not family[found] then
          local path = member.name == "" and name or member.name .. "." .. name
          errors.raise(LEFT_OUT, caller, path, tree.marks[found] and "parameter or buffer" or "module")
        end
      end
    end
  end
end
