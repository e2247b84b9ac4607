--- What the optimizers share: groups of parameters, options, and the step.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local is_list = require("moth.internal.is_list")
local last_index = require("moth.internal.last_index")
local master_copy = require("moth.wrappers.autograd.master_copy")
local moth = require("moth")
local saved = require("moth.optim.saved")
local tensor = require("moth.internal.tensor")

--- What makes one kind of optimizer.
---@class moth.optim.Rule
---@field name string
---@field defaults table<string, number|boolean|number[]>
---@field check fun(options: table): string? what is wrong with the options, if their types are right
---@field buffers string[] the tensors in a parameter's state, each shaped like it and of at least 32 bits
---@field optional table<string, true>? the buffers, never the first, that only some options need
---@field mend (fun(options: table, state: table))? repairs a state that was saved in float16
---@field counts_steps boolean? the state also has the number `step`
---@field update fun(options: table, parameter: moth.Tensor, grad: moth.Tensor, state: table)

--- A group has `params`, and the options in which it differs from its optimizer.
---@alias moth.optim.Group { params: moth.Tensor[], [string]: any }

--- An optimizer's options are fields, and a script may change them between steps: `optimizer.lr = 1e-4`.
---@class moth.optim.Optimizer
---@field lr number
---@field param_groups moth.optim.Group[]
---@field _rule moth.optim.Rule
---@field _states table<moth.Tensor, table>
---@field [string] any
local Optimizer = {}
Optimizer.__index = Optimizer

local function check_self(self, method)
  local rule = errors.is_table(self) and self._rule --[[@as any]]
  errors.check_self(errors.is_table(rule) and errors.is_table(rule.defaults) and self, method)
end

--- A copy of the options and the state, which later steps leave alone.
---@return table<string, moth.Tensor>
function Optimizer:state_dict()
  check_self(self, "state_dict")
  return saved.collect(self)
end

--- Restores the options and the state from what `state_dict` gave. An error leaves the optimizer unchanged.
---@param tensors table<string, moth.Tensor>
function Optimizer:load_state_dict(tensors)
  check_self(self, "load_state_dict")
  saved.load(self, tensors)
end

--- Drops the gradients.
function Optimizer:zero_grad()
  check_self(self, "zero_grad")
  for _, group in ipairs(self.param_groups) do
    for _, parameter in ipairs(group.params) do
      parameter.grad = nil
    end
  end
end

--- Converts the state of a parameter that a module's `to` has converted.
---@param state table
---@param buffers string[]
---@param parameter moth.Tensor
local function follow(state, buffers, parameter)
  local first, device, dtype = state[buffers[1]], parameter:device(), saved.state_dtype(parameter)
  local master = parameter:element_size() == 2 and state.master or nil
  state.master = master and (master:device() == device and master or master:to(device):keep())
  if not first or (first:device() == device and first:dtype() == dtype) then return end
  for i = #buffers, 1, -1 do
    state[buffers[i]] = state[buffers[i]] and state[buffers[i]]:to(device, dtype):keep()
  end
end

--- Updates a 16-bit parameter through its master copy, which is part of its state.
---@param rule moth.optim.Rule
---@param options table
---@param parameter moth.Tensor
---@param state table
local function update_narrow(rule, options, parameter, state)
  if not state.master then
    tensor.notify("on_unrepeatable", parameter, "starts an optimizer's state; trace a later step")
  end
  state.master = master_copy(parameter, state.master):keep()
  rule.update(options, state.master, parameter.grad:to("float32"), state)
  parameter:copy_(state.master)
end

---@param self moth.optim.Optimizer
local function update_all(self)
  local rule, states = self._rule, self._states
  for _, group in ipairs(self.param_groups) do
    for _, parameter in ipairs(group.params) do
      local grad = parameter.grad
      if grad then
        local state = states[parameter] or {}
        states[parameter] = state
        follow(state, rule.buffers, parameter)
        if parameter:element_size() == 2 then
          moth.scope(update_narrow, rule, group, parameter, state)
        else
          rule.update(group, parameter, grad, state)
        end
      end
    end
  end
end

--- Updates each parameter that has a gradient.
function Optimizer:step()
  check_self(self, "step")
  moth.no_grad(update_all, self)
end

--- Copies the options that were given, once their types are checked.
---@param rule moth.optim.Rule
---@param given any
---@param types table<string, string> of what it may have besides options
---@param into table
---@return table into
local function with_options(rule, given, types, into)
  for name, default in entries(rule.defaults) do
    types[name] = type(default)
  end
  for name, value in entries(errors.options(rule.name, given, types)) do
    into[name] = errors.is_table(value) and table.move(value, 1, last_index(value), 1, {}) or value
  end
  local err = rule.check(into)
  return err and errors.raise("%s: %s", rule.name, err) or into
end

--- Adds groups. A parameter may be in only one. Errors number the parameters across all groups.
---@param self moth.optim.Optimizer
---@param groups moth.optim.Group[]
local function add_groups(self, groups)
  local caller, places, count = self._rule.name, {}, 0
  local function note(params)
    for i = 1, table.maxn(params) do
      local parameter = params[i]
      count = count + 1
      errors.check(moth.is_tensor(parameter), caller, "parameter " .. count, "a tensor", parameter)
      local history, earlier = rawget(parameter, "_node"), places[parameter]
      if history and not history.leaf then
        errors.raise("%s: parameter %d is not a leaf, so it never gets a gradient", caller, count)
      end
      if earlier then errors.raise("%s: parameters %d and %d are the same tensor", caller, earlier, count) end
      places[parameter:keep()] = count
    end
  end
  for _, other in ipairs(self.param_groups) do
    note(other.params)
  end
  for _, given in ipairs(groups) do
    local group = with_options(self._rule, given, { params = "table" }, setmetatable({}, { __index = self }))
    local params = rawget(given, "params")
    errors.check(is_list(params), caller, "'params' of a group", "a list of tensors", params)
    group.params = held.expand(group.params, caller)
    note(group.params)
    table.insert(self.param_groups, group)
  end
end

--- Adds parameters, with options of their own: `{ params = list, lr = 0.1 }`.
---@param group moth.optim.Group
function Optimizer:add_param_group(group)
  check_self(self, "add_param_group")
  add_groups(self, { group == nil and {} or group })
end

---@param rule moth.optim.Rule
---@param parameters moth.Tensor[]|moth.optim.Group[]
---@param options table?
---@return moth.optim.Optimizer
return function(rule, parameters, options)
  local suits = is_list(parameters) and parameters[1]
  errors.check(suits, rule.name, "the parameters", "a list of tensors, or of groups", parameters)
  local self = with_options(rule, rule.defaults, {}, { param_groups = {}, _rule = rule, _states = {} })
  setmetatable(with_options(rule, options, {}, self), Optimizer)
  local grouped = errors.is_table(parameters[1]) and not getmetatable(parameters[1])
  add_groups(self, grouped and parameters or { { params = parameters } })
  return self
end
