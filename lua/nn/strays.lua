--- Finds strays: modules and parameters that a module holds only in a plain table. Nothing registers those, so they
--- would silently be left out of training and of checkpoints.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local tree = require("moth.nn.tree")

local ALL = { parameter = true, buffer = true, transient = true }

--- All that is registered under `root`, or under a module that has it as a descendant. So a layer may refer back to
--- its parent or its siblings.
---@param root moth.nn.Module
---@param who string
---@return table<any, true>
local function family_of(root, who)
  local family, pending, seen = {}, { root }, { [root] = true }
  while pending[1] do
    local module = table.remove(pending)
    for _, members in ipairs({ tree.modules(module, who), tree.tensors(module, who, ALL) }) do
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

--- Calls `visit` for each module, parameter or buffer in a plain table, or in the plain tables within it.
---@param value any
---@param seen table<table, true>
---@param visit fun(found: table)
local function search(value, seen, visit)
  local pending = {}
  local function note(item)
    if type(item) ~= "table" or seen[item] then return end
    if not getmetatable(item) then
      pending[#pending + 1], seen[item] = item, true
    elseif tree.is_module(item) or tree.marks[item] then
      visit(item)
    end
  end
  note(value)
  while pending[1] do
    for _, item in entries(table.remove(pending)) do
      note(item)
    end
  end
end

--- Raises if `root`, or a module below it, holds a stray.
---@param root moth.nn.Module
---@param who string the method that asks
return function(root, who)
  local seen, family = {}, nil
  for _, member in ipairs(tree.modules(root, who)) do
    for name, field in entries(getmetatable(member.value).fields) do
      if type(field) == "table" and not getmetatable(field) then
        search(field, seen, function(found)
          family = family or family_of(root, who)
          if family[found] then return end
          errors.raise(
            "%s: the plain table '%s' holds a %s, which would be left out; %s",
            who,
            member.name == "" and name or member.name .. "." .. name,
            tree.marks[found] and "parameter or buffer" or "module",
            "use nn.ModuleList, or the fields of an nn.Module()"
          )
        end)
      end
    end
  end
end
