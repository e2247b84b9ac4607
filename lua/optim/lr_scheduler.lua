--- Schedules of the learning rate, under PyTorch's names. As there, most derive each rate from the one before, so
--- several can act on one optimizer. A **holder** of a rate is a group, or the optimizer, whose rate groups inherit.
local Mismatches = require("moth.nn.mismatches")
local errors = require("moth.internal.errors")
local exact = require("moth.internal.exact")
local is_list = require("moth.internal.is_list")
local layer = require("moth.nn.layer")
local moth = require("moth")

--- Gives a holder's rate at `epoch`, from its present one and its first. The optimizer counts as group 1.
---@alias moth.optim.Schedule fun(epoch: integer, lr: number, initial: number, group: integer): number

---@class moth.optim.Scheduler
---@field optimizer moth.optim.Optimizer
---@field last_epoch integer how many steps it has taken
---@field _schedule moth.optim.Schedule
local Scheduler = {}
Scheduler.__index = Scheduler

--- The rate that each holder had when a scheduler first met it.
---@type table<table, number>
local initial_rates = setmetatable({}, { __mode = "k" })

--- The optimizer's rate and then each group's, and their initial rates.
---@param self moth.optim.Scheduler
---@param method string
---@return number[] rates
---@return number[] initial
local function rates_of(self, method)
  errors.check_self(getmetatable(self) == Scheduler and self, method)
  local optimizer, rates, initial = self.optimizer, {}, {}
  for i = 1, #optimizer.param_groups + 1 do
    local holder = optimizer.param_groups[i - 1] or optimizer
    errors.check(type(holder.lr) == "number", method, "the optimizer's lr", "a number", holder.lr)
    initial_rates[holder] = initial_rates[holder] or rawget(holder, "lr") or initial[1]
    rates[i], initial[i] = holder.lr, initial_rates[holder]
  end
  return rates, initial
end

--- Sets the rates and the epoch. A group goes on inheriting its rate for as long as that is right.
---@param self moth.optim.Scheduler
---@param rates number[]
---@param epoch integer
local function set_rates(self, rates, epoch)
  self.optimizer.lr, self.last_epoch = rates[1], epoch
  for i, group in ipairs(self.optimizer.param_groups) do
    if group.lr ~= rates[i + 1] then group.lr = rates[i + 1] end
  end
end

local function is_rate(value) return type(value) == "number" and value >= 0 and value < math.huge end

--- Sets the rates of the next epoch. Call it after the optimizer's step.
---@param epoch nil
function Scheduler:step(epoch)
  local rates, initial = rates_of(self, "step")
  if epoch ~= nil then errors.raise("step: a scheduler takes no epoch; call it once for each") end
  for i, lr in ipairs(rates) do
    rates[i] = self._schedule(self.last_epoch + 1, lr, initial[i], math.max(i - 1, 1))
  end
  set_rates(self, rates, self.last_epoch + 1)
end

--- The rate of each group.
---@return number[]
function Scheduler:get_last_lr() return { unpack(rates_of(self, "get_last_lr"), 2) } end

---@return table<string, moth.Tensor>
function Scheduler:state_dict()
  local rates, initial = rates_of(self, "state_dict")
  return {
    last_epoch = moth.tensor(self.last_epoch, { dtype = "int64" }),
    lr = moth.tensor(rates, { dtype = "float64" }),
    initial_lr = moth.tensor(initial, { dtype = "float64" }),
  }
end

--- Restores the epoch, and the rates of the optimizer. An error leaves both unchanged.
---@param tensors table<string, moth.Tensor>
function Scheduler:load_state_dict(tensors)
  local count, mismatches = #rates_of(self, "load_state_dict"), Mismatches.of(tensors)
  local function read(name, shape, fits, wanted)
    local t = mismatches:take(name, shape)
    local values = t and t:flatten():totable() or {}
    for _, value in ipairs(values) do
      if not fits(value, 0) then mismatches:add(name, "must be %s from 0, got %s", wanted, tostring(value)) end
    end
    return values
  end
  local epoch = read("last_epoch", {}, errors.is_whole, "an integer")[1]
  local rates, initial = read("lr", { count }, is_rate, "numbers"), read("initial_lr", { count }, is_rate, "numbers")
  mismatches:finish(true)
  for i, lr in ipairs(initial) do
    initial_rates[self.optimizer.param_groups[i - 1] or self.optimizer] = lr
  end
  set_rates(self, rates, epoch)
end

local COUNT, FRACTION = layer.COUNT, layer.FRACTION
local RATE, LIST = layer.kind("a number from 0", is_rate), layer.kind("a list", is_list)
local POSITIVE_FRACTION = layer.kind("above 0 and at most 1", function(x) return FRACTION.accepts(x) and x > 0 end)
local FUNCTIONS = layer.kind(
  "a function, or a list of them",
  function(x) return errors.is_callable(x) or is_list(x) end
)

--- Makes a scheduler's constructor, whose arguments after the optimizer are bound as a layer's are.
---@param name string
---@param signature moth.nn.Argument[]
---@param make fun(arguments: table<string, any>, optimizer: moth.optim.Optimizer): moth.optim.Schedule
---@return fun(optimizer: moth.optim.Optimizer, ...): moth.optim.Scheduler
local function define(name, signature, make)
  local bind = layer.binder(name, signature)
  return function(optimizer, ...)
    local is_optimizer = errors.is_table(optimizer)
      and type(rawget(optimizer, "param_groups")) == "table"
      and optimizer._rule
    errors.check(is_optimizer, name, "the first argument", "an optimizer", optimizer)
    local self = { optimizer = optimizer, last_epoch = -1, _schedule = make(bind(...), optimizer) }
    setmetatable(self, Scheduler):step()
    return self
  end
end

local function stepped(given)
  return function(epoch, lr) return epoch > 0 and epoch % given.step_size == 0 and lr * given.gamma or lr end
end

local function linear(given)
  local first, last, steps = given.start_factor, given.end_factor, given.total_iters
  local function factor(epoch) return epoch < 0 and 1 or first + (last - first) * epoch / steps end
  return function(epoch, lr) return epoch > steps and lr or lr * factor(epoch) / factor(epoch - 1) end
end

local function cosine(given)
  local steps, least = given.T_max, given.eta_min
  local function height(epoch) return exact.power(exact.sin(math.pi / 2 * (1 - epoch % (2 * steps) / steps)), 2) end
  return function(epoch, lr, initial)
    if epoch == 0 then return lr end
    if height(epoch - 1) == 0 then return lr + (initial - least) * height(epoch) end
    return least + (lr - least) * height(epoch) / height(epoch - 1)
  end
end

local function by_function(given, optimizer)
  local functions, is_shared = given.lr_lambda, errors.is_callable(given.lr_lambda)
  if not is_shared and #functions ~= #optimizer.param_groups then
    errors.raise("LambdaLR: got %d functions for %d groups", #functions, #optimizer.param_groups)
  end
  return function(epoch, _, initial, group)
    local fn = is_shared and functions or functions[group]
    errors.check(errors.is_callable(fn), "LambdaLR", "lr_lambda of group " .. group, "a function", fn)
    local factor = fn(epoch)
    errors.check(is_rate(factor), "LambdaLR", "the result of lr_lambda", RATE.wanted, factor)
    return initial * factor
  end
end

local function in_turn(given, optimizer)
  local schedulers, milestones = given.schedulers, given.milestones
  if #milestones ~= #schedulers - 1 then
    errors.raise("SequentialLR: needs one more scheduler than milestones, got %d and %d", #schedulers, #milestones)
  end
  local schedules, starts = {}, { 0, unpack(milestones) }
  for i = 1, #schedulers do
    local each = schedulers[i]
    local fits = getmetatable(each) == Scheduler and each.optimizer == optimizer
    errors.check(fits, "SequentialLR", "scheduler " .. i, "a scheduler of the same optimizer", each)
    fits = errors.is_whole(starts[i], starts[i - 1] or 0)
    errors.check(fits, "SequentialLR", "the milestones", "rising integers from 0", starts[i])
    schedules[i] = each._schedule
  end
  return function(epoch, lr, initial, group)
    local turn = #starts
    while starts[turn] > epoch do
      turn = turn - 1
    end
    return schedules[turn](epoch - starts[turn], epoch == starts[turn] and initial or lr, initial, group)
  end
end

---@class moth.optim.lr_scheduler
local lr_scheduler = {
  StepLR = define("StepLR", { { "step_size", COUNT }, { "gamma", RATE, 0.1 } }, stepped),
  LinearLR = define("LinearLR", {
    { "start_factor", POSITIVE_FRACTION, 1 / 3 },
    { "end_factor", FRACTION, 1 },
    { "total_iters", COUNT, 5 },
  }, linear),
  CosineAnnealingLR = define("CosineAnnealingLR", { { "T_max", COUNT }, { "eta_min", RATE, 0 } }, cosine),
  LambdaLR = define("LambdaLR", { { "lr_lambda", FUNCTIONS } }, by_function),
  SequentialLR = define("SequentialLR", { { "schedulers", LIST }, { "milestones", LIST } }, in_turn),
}

return lr_scheduler
