--- The modules that only hold others: in a list, as `module[1]` and on, or by name.
local Module = require("moth.nn.module")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local is_list = require("moth.internal.is_list")
local tree = require("moth.nn.tree")

---@class moth.nn.ModuleList: moth.nn.Module
local ModuleList = Module:extend("ModuleList")

---@param modules moth.nn.Module[]?
function ModuleList:init(modules)
  tree.check_self(self, "init")
  modules = modules or {}
  errors.check(is_list(modules), self._name, "the argument", "a list of modules", modules)
  for i = 1, table.maxn(modules) do
    self:append(modules[i])
  end
end

---@param module moth.nn.Module
---@return self
function ModuleList:append(module)
  tree.check_self(self, "append")
  errors.check(tree.is_module(module), self._name, "child " .. #self + 1, "a module", module)
  self[#self + 1] = module
  return self
end

--- Runs its children one after another: the numbered ones, and then those that have names.
---@class moth.nn.Sequential: moth.nn.ModuleList
local Sequential = ModuleList:extend("Sequential")

---@param ... moth.nn.Module
function Sequential:init(...)
  tree.check_self(self, "init")
  for i = 1, select("#", ...) do
    local module = select(i, ...)
    errors.check(tree.is_module(module), self._name, "argument " .. i, "a module", module)
    self[i] = module
  end
end

function Sequential:forward(x)
  tree.check_self(self, "forward")
  for i = 1, #self do
    if not errors.is_callable(self[i]) then errors.check(false, self._name, "child " .. i, "a module", self[i]) end
    x = self[i](x)
  end
  for _, name in ipairs(tree.names(self)) do
    if tree.is_module(self[name]) then x = self[name](x) end
  end
  return x
end

---@class moth.nn.ModuleDict: moth.nn.Module
local ModuleDict = Module:extend("ModuleDict")

--- A table by name has no order, so its modules are sorted by name. A list of pairs keeps its order.
---@param modules table<string, moth.nn.Module>|[string, moth.nn.Module][]|nil
function ModuleDict:init(modules)
  tree.check_self(self, "init")
  modules = modules or {}
  local is_table = errors.is_table(modules) and not tree.is_module(modules)
  errors.check(is_table, self._name, "the argument", "a table of modules by name, or a list of pairs", modules)
  local items = is_list(modules) and modules or {}
  if items ~= modules then
    for name, module in entries(modules) do
      items[#items + 1] = { name, module }
    end
    table.sort(items, function(a, b) return tostring(a[1]) < tostring(b[1]) end)
  end
  for _, item in ipairs(items) do
    local name = errors.is_table(item) and item[1] or nil
    errors.check(type(name) == "string" and self[name] == nil, self._name, "each name", "a string not yet in use", name)
    errors.check(tree.is_module(item[2]), self._name, errors.show(name), "a module", item[2])
    self[assert(name)] = item[2]
  end
end

--- `for name, module in dict:items() do`, in the order of their assignment.
---@return fun(): string?, moth.nn.Module?
function ModuleDict:items()
  tree.check_self(self, "items")
  local names, i = tree.names(self), 0
  return function()
    repeat
      i = i + 1
    until not names[i] or tree.is_module(self[names[i]])
    return names[i], names[i] and self[names[i]]
  end
end

return { ModuleDict = ModuleDict, ModuleList = ModuleList, Sequential = Sequential }
