--- The base class of modules.
local check_strays = require("moth.nn.strays")
local errors = require("moth.internal.errors")
local hooks = require("moth.nn.hooks")
local state = require("moth.nn.state")
local tree = require("moth.nn.tree")

local PARAMETERS, BUFFERS = { parameter = true }, { buffer = true, transient = true }

--- Calling a class makes a module, and calling a module runs its `forward`.
---@class moth.nn.Module
---@field training boolean
---@field _name string of its class
---@field [integer] moth.nn.Module
---@field [string] any
---@overload fun(...): any
local Module = setmetatable({ _name = "Module" }, { __call = tree.new })

Module.to, Module.state_dict, Module.load_state_dict = state.convert, state.collect, state.load

--- Makes a subclass. Give it an `init` and a `forward`.
---@param name string
---@return moth.nn.Module
function Module:extend(name)
  errors.check_self(errors.is_table(self) and self.init and self, "extend")
  errors.check(type(name) == "string", "extend", "the name of the class", "a string", name)
  return setmetatable({ _name = name }, { __index = self, __call = tree.new })
end

--- Gets the arguments of the call that makes the module.
function Module:init(...)
  errors.check_self(self, "init")
  if select("#", ...) > 0 then errors.raise("%s: takes no arguments, as it has no init method", self._name) end
end

---@param ... any
---@return any ...
function Module:forward(...) -- luacheck: no unused args
  errors.check_self(self, "forward")
  return errors.raise("%s: it has no forward method", self._name)
end

--- Calls `hook(module, inputs, output)` after each `forward`, with a list of the arguments and then all the results. If
--- it returns any, they replace those.
---@param hook function
---@return moth.HookHandle
function Module:register_forward_hook(hook) return (hooks.add(self, "forward_hooks", hook)) end

--- Calls `hook(module, inputs)` before each `forward`. If it returns arguments, or a list of them, they replace those.
---@param hook function
---@return moth.HookHandle
function Module:register_forward_pre_hook(hook) return (hooks.add(self, "forward_pre_hooks", hook)) end

--- What `print` shows of the module besides its children.
---@return string
function Module:extra_repr() return "" end -- luacheck: no self

---@param members moth.nn.Member[]
---@return any[]
local function values(members)
  local list = {}
  for i, member in ipairs(tree.distinct(members)) do
    list[i] = member.value
  end
  return list
end

---@param members moth.nn.Member[]
---@return fun(): string?, any
local function named(members)
  local list, i = tree.distinct(members), 0
  return function()
    i = i + 1
    if list[i] then return list[i].name, list[i].value end
  end
end

---@param self moth.nn.Module
---@param caller string
---@param roles table<moth.nn.Role, true>
---@param options { recurse: boolean? }?
---@return moth.nn.Member[]
local function all_tensors(self, caller, roles, options)
  check_strays(self, caller, true)
  return tree.tensors(self, caller, roles, options)
end

--- A parameter that layers share is listed once.
---@param options { recurse: boolean? }?
---@return moth.Tensor[]
function Module:parameters(options) return values(all_tensors(self, "parameters", PARAMETERS, options)) end

---@param options { recurse: boolean? }?
---@return moth.Tensor[]
function Module:buffers(options) return values(all_tensors(self, "buffers", BUFFERS, options)) end

--- This module and all below it.
---@return moth.nn.Module[]
function Module:modules() return values(tree.modules(self, "modules")) end

--- `for name, parameter in module:named_parameters() do`
---@param options { recurse: boolean? }?
---@return fun(): string, moth.Tensor
function Module:named_parameters(options) return named(all_tensors(self, "named_parameters", PARAMETERS, options)) end

---@param options { recurse: boolean? }?
---@return fun(): string, moth.Tensor
function Module:named_buffers(options) return named(all_tensors(self, "named_buffers", BUFFERS, options)) end

---@return fun(): string, moth.nn.Module
function Module:named_modules() return named(tree.modules(self, "named_modules")) end

--- Calls `fn` on each module below this one, and then on this one. A module comes after its children.
---@param fn fun(module: moth.nn.Module)
---@return self
function Module:apply(fn)
  tree.modules(self, "apply") -- refuses a cycle
  errors.check(errors.is_callable(fn), "apply", "the argument", "a function", fn)
  tree.each_child(self, function(_, child) child:apply(fn) end)
  fn(self)
  return self
end

--- Sets `training`, and calls `train` of each child.
---@param mode boolean?
---@return self
function Module:train(mode)
  check_strays(self, "train", true) -- refuses a cycle too
  errors.check(mode == nil or type(mode) == "boolean", "train", "the argument", "true or false", mode)
  self.training = mode ~= false
  tree.each_child(self, function(_, child) child:train(self.training) end)
  return self
end

---@return self
function Module:eval()
  tree.check_self(self, "eval")
  self:train(false)
  return self
end

--- Drops the gradients.
function Module:zero_grad()
  for _, member in ipairs(tree.tensors(self, "zero_grad", PARAMETERS)) do
    member.value.grad = nil
  end
end

--- With false, freezes the parameters.
---@param wanted boolean?
---@return self
function Module:requires_grad_(wanted)
  for _, member in ipairs(all_tensors(self, "requires_grad_", PARAMETERS)) do
    if member.value:is_floating_point() then member.value:requires_grad_(wanted) end
  end
  return self
end

return Module
