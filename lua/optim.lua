--- Optimizers, under PyTorch's names.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")

---@class moth.optim
local optim = {}

--- Its options are fields, and a script may change them between steps: `optimizer.lr = 1e-4`.
---@class moth.optim.Optimizer
---@field lr number
---@field package _parameters moth.Tensor[]
---@field package _states table[] one for each parameter
---@field package _update fun(self: moth.optim.Optimizer, parameter: moth.Tensor, grad: moth.Tensor, state: table)
---@field [string] any
local Optimizer = {}
Optimizer.__index = Optimizer

--- Drops the gradients.
function Optimizer:zero_grad()
  errors.check_self(self, "zero_grad")
  for _, parameter in ipairs(self._parameters) do
    parameter.grad = nil
  end
end

---@param self moth.optim.Optimizer
local function update_all(self)
  for i, parameter in ipairs(self._parameters) do
    local grad = parameter.grad
    if grad then self:_update(parameter, grad, self._states[i]) end
  end
end

--- Updates each parameter that has a gradient.
function Optimizer:step()
  errors.check_self(self, "step")
  moth.no_grad(update_all, self)
end

---@param who string
---@param parameters moth.Tensor[]
---@param options table?
---@param defaults table
---@param update function
---@return moth.optim.Optimizer
local function new(who, parameters, options, defaults, update)
  errors.check(errors.is_table(parameters) and parameters[1], who, "the parameters", "a list of tensors", parameters)
  local self, types, seen = { _parameters = {}, _states = {}, _update = update }, {}, {}
  for i, parameter in ipairs(parameters) do
    errors.check(moth.is_tensor(parameter), who, "parameter " .. i, "a tensor", parameter)
    local history = rawget(parameter, "_node")
    if history and not history.leaf then
      errors.raise("%s: parameter %d is not a leaf, so it never gets a gradient", who, i)
    end
    if seen[parameter] then errors.raise("%s: parameters %d and %d are the same tensor", who, seen[parameter], i) end
    self._parameters[i], self._states[i], seen[parameter] = parameter:keep(), {}, i
  end
  for name, default in entries(defaults) do
    self[name], types[name] = default, type(default)
  end
  for name, value in entries(errors.options(who, options, types)) do
    errors.check(type(value) ~= "number" or (value >= 0 and value < math.huge), who, name, "a number from 0", value)
    self[name] = value
  end
  return setmetatable(self, Optimizer)
end

local function sgd_update(self, parameter, grad, state)
  if self.weight_decay ~= 0 then grad = grad:add(parameter, { alpha = self.weight_decay }) end
  if self.momentum ~= 0 then
    state.velocity = state.velocity and state.velocity:mul_(self.momentum):add_(grad) or grad:clone():keep()
    grad = state.velocity
  end
  parameter:sub_(grad, { alpha = self.lr })
end

---@param parameters moth.Tensor[]
---@param options { lr: number?, momentum: number?, weight_decay: number? }?
---@return moth.optim.Optimizer
function optim.SGD(parameters, options)
  return new("SGD", parameters, options, { lr = 1e-3, momentum = 0, weight_decay = 0 }, sgd_update)
end

local function adam_update(self, parameter, grad, state)
  if not state.step then
    state.exp_avg, state.exp_avg_sq, state.step = moth.zeros_like(grad):keep(), moth.zeros_like(grad):keep(), 0
  end
  moth.adam_step_(parameter, grad, state.exp_avg, state.exp_avg_sq, state.step + 1, {
    lr = self.lr,
    beta1 = self.betas[1],
    beta2 = self.betas[2],
    eps = self.eps,
    weight_decay = self.weight_decay,
  })
  state.step = state.step + 1
end

---@param parameters moth.Tensor[]
---@param options { lr: number?, betas: number[]?, eps: number?, weight_decay: number? }?
---@return moth.optim.Optimizer
function optim.Adam(parameters, options)
  local defaults = { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = 0 }
  local self = new("Adam", parameters, options, defaults, adam_update)
  for i = 1, 2 do
    local beta = self.betas[i]
    errors.check(
      type(beta) == "number" and beta >= 0 and beta < 1,
      "Adam",
      "each of two betas",
      "from 0 to under 1",
      beta
    )
  end
  return self
end

return optim
