--- The modules that hold a list of others, as `module[1]` and on.
local Module = require("moth.nn.module")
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

return { ModuleList = ModuleList, Sequential = Sequential }
