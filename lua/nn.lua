--- Layers of neural networks, under PyTorch's names.
local errors = require("moth.internal.errors")
local moth = require("moth")

---@class moth.nn
local nn = {}

--- `module(x)` is `module:forward(x)`.
---@class moth.nn.Module
---@field forward fun(self: moth.nn.Module, ...): moth.Tensor
---@field package _parameter_names string[]
---@field [integer] moth.nn.Module its children
---@overload fun(...): moth.Tensor
local Module = {}

--- Lists the parameters with their names, in a fixed order. A child's name counts from 0, as in PyTorch's files.
---@param module moth.nn.Module
---@param prefix string
---@param into { name: string, tensor: moth.Tensor }[]
---@return { name: string, tensor: moth.Tensor }[]
local function named_parameters(module, prefix, into)
  for _, name in ipairs(module._parameter_names) do
    if module[name] then into[#into + 1] = { name = prefix .. name, tensor = module[name] } end
  end
  for i, child in ipairs(module) do
    named_parameters(child, prefix .. (i - 1) .. ".", into)
  end
  return into
end

--- A parameter that layers share is listed once.
---@return moth.Tensor[]
function Module:parameters()
  errors.check_self(self, "parameters")
  local found, seen = {}, {}
  for _, each in ipairs(named_parameters(self, "", {})) do
    if not seen[each.tensor] then found[#found + 1] = each.tensor end
    seen[each.tensor] = true
  end
  return found
end

--- The parameters by name, detached.
---@return table<string, moth.Tensor>
function Module:state_dict()
  errors.check_self(self, "state_dict")
  local state = {}
  for _, each in ipairs(named_parameters(self, "", {})) do
    state[each.name] = each.tensor:detach()
  end
  return state
end

--- Makes the metatable of a kind of module.
---@param parameter_names string[]
---@param forward function
---@return table
local function class(parameter_names, forward)
  local methods = setmetatable({ _parameter_names = parameter_names, forward = forward }, { __index = Module })
  return { __index = methods, __call = function(self, ...) return (self:forward(...)) end }
end

local linear = moth.linear
local Linear = class({ "weight", "bias" }, function(self, x) return (linear(x, self.weight, self.bias)) end)

--- Its `weight` and `bias` start uniform within 1 / sqrt(in_features).
---@param in_features integer
---@param out_features integer
---@param options { bias: boolean?, dtype: string?, device: string? }?
---@return moth.nn.Module
function nn.Linear(in_features, out_features, options)
  errors.check(errors.is_whole(in_features, 1), "Linear", "in_features", "a positive integer", in_features)
  errors.check(errors.is_whole(out_features, 1), "Linear", "out_features", "a positive integer", out_features)
  options = errors.options("Linear", options, { bias = "boolean", dtype = "string", device = "string" })
  local function parameter(shape)
    local uniform = moth.rand(shape, { dtype = options.dtype, device = options.device })
    return uniform:mul_(2):sub_(1):div_(math.sqrt(in_features)):requires_grad_():keep()
  end
  local layer = { in_features = in_features, out_features = out_features }
  layer.weight = parameter({ out_features, in_features })
  layer.bias = options.bias ~= false and parameter({ out_features }) or nil
  return setmetatable(layer, Linear)
end

local relu = moth.relu
local ReLU = class({}, function(_, x) return (relu(x)) end)

---@return moth.nn.Module
function nn.ReLU() return setmetatable({}, ReLU) end

local Sequential = class({}, function(self, x)
  for i = 1, #self do
    x = self[i]:forward(x)
  end
  return x
end)

--- Runs its modules one after another. They are `module[1]` and on.
---@param ... moth.nn.Module
---@return moth.nn.Module
function nn.Sequential(...)
  local children = { ... }
  for i = 1, select("#", ...) do
    local child = children[i]
    errors.check(errors.is_table(child) and child._parameter_names, "Sequential", "argument " .. i, "a module", child)
  end
  return setmetatable(children, Sequential)
end

return nn
