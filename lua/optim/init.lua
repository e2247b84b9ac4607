--- Optimizers, schedules and gradient clipping, under PyTorch's names.
local clip = require("moth.optim.clip")
local errors = require("moth.internal.errors")
local exact = require("moth.internal.exact")
local moth = require("moth")
local new = require("moth.optim.optimizer")
local tensor = require("moth.internal.tensor")

---@class moth.optim
---@field lr_scheduler moth.optim.lr_scheduler
local optim = setmetatable({ clip_grad_norm_ = clip.by_norm, clip_grad_value_ = clip.by_value }, {
  __index = function(_, name) return name == "lr_scheduler" and require("moth.optim.lr_scheduler") or nil end,
})

--- Names the first of these options that is negative or not finite.
---@param options table
---@param names string[]
---@return string?
local function check_signs(options, names)
  for _, name in ipairs(names) do
    local value = options[name]
    local fits = value >= 0 and value < math.huge
    if not fits then return ("%s must be a number from 0, got %s"):format(name, errors.show(value)) end
  end
end

---@type moth.optim.Rule
local SGD = {
  name = "SGD",
  defaults = { lr = 1e-3, momentum = 0, dampening = 0, weight_decay = 0, nesterov = false },
  buffers = { "momentum_buffer" },
  check = function(options)
    if options.nesterov and (options.momentum == 0 or options.dampening ~= 0) then
      return "nesterov needs a momentum, and no dampening"
    end
    return check_signs(options, { "lr", "momentum", "dampening", "weight_decay" })
  end,
  update = function(options, parameter, grad, state)
    if options.weight_decay ~= 0 then grad = grad:add(parameter, { alpha = options.weight_decay }) end
    local momentum, velocity = options.momentum, state.momentum_buffer
    if momentum ~= 0 then
      if not velocity then tensor.notify("on_unrepeatable", parameter, "starts SGD's momentum; trace a later step") end
      velocity = velocity and velocity:mul_(momentum):add_(grad, { alpha = 1 - options.dampening })
        or grad:clone():keep()
      state.momentum_buffer, grad = velocity, options.nesterov and grad:add(velocity, { alpha = momentum }) or velocity
    end
    parameter:sub_(grad, { alpha = options.lr })
  end,
}

--- One of a state's buffers, which starts as zeros.
---@param state table
---@param name string
---@param grad moth.Tensor
---@return moth.Tensor
local function buffer(state, name, grad)
  if not state[name] then
    tensor.notify("on_unrepeatable", grad, "starts an optimizer's state; trace a later step")
    state[name] = moth.zeros_like(grad):keep()
  end
  return state[name]
end

---@type moth.optim.Rule
local RMSPROP = {
  name = "RMSprop",
  defaults = { lr = 1e-2, alpha = 0.99, eps = 1e-8, weight_decay = 0, momentum = 0, centered = false },
  buffers = { "square_avg", "momentum_buffer", "grad_avg" },
  optional = { momentum_buffer = true, grad_avg = true },
  check = function(options)
    if options.alpha > 1 then return "alpha must be from 0 to 1, got " .. options.alpha end
    return check_signs(options, { "lr", "alpha", "eps", "weight_decay", "momentum" })
  end,
  update = function(options, parameter, grad, state)
    if options.weight_decay ~= 0 then grad = grad:add(parameter, { alpha = options.weight_decay }) end
    local share = 1 - options.alpha
    local variance = buffer(state, "square_avg", grad):lerp_(grad:square(), share)
    if options.centered then -- rounding may take the difference below 0
      variance = (variance - buffer(state, "grad_avg", grad):lerp_(grad, share):square()):relu_()
    end
    local step = grad / variance:sqrt():add_(options.eps)
    if options.momentum ~= 0 then step = buffer(state, "momentum_buffer", grad):mul_(options.momentum):add_(step) end
    parameter:sub_(step, { alpha = options.lr })
  end,
}

---@param options table
---@return string?
local function check_adam(options)
  local betas = errors.is_table(options.betas) and options.betas or {}
  for i = 1, 2 do
    local beta = betas[i]
    local fits = type(beta) == "number" and beta >= 0 and beta < 1
    if not fits then return "each of two betas must be from 0 to under 1, got " .. errors.show(beta) end
  end
  if #betas > 2 then return "betas must be two numbers, got " .. #betas end
  return check_signs(options, { "lr", "eps", "weight_decay" })
end

local ADAM_STEP = moth.op("adam_step_")

local function update_adam(options, parameter, grad, state)
  if not state.step then
    state.exp_avg, state.exp_avg_sq, state.step = moth.zeros_like(grad):keep(), moth.zeros_like(grad):keep(), 0
  end
  local betas, decay, is_decoupled = options.betas, options.weight_decay, options.decoupled_weight_decay
  local arguments = {
    parameter,
    grad,
    state.exp_avg,
    state.exp_avg_sq,
    state.step + 1,
    options.lr,
    betas[1],
    betas[2],
    options.eps,
    decay,
    is_decoupled,
  }
  local call = setmetatable(arguments, ADAM_STEP) --[[@as moth.Call]]
  call:forward() -- reading named arguments would take as long as a small update
  state.step = state.step + 1
  tensor.notify("on_unrepeatable", parameter, "steps Adam, which counts its steps in Lua; step it outside")
end

--- Repairs an `exp_avg_sq` that was saved in float16, where underflow makes the steps explode and overflow stops them.
--- Such elements get the value that a steady gradient would have given, so that their steps have the size of `lr`.
---@param options table
---@param state table
local function mend_adam(options, state)
  local squares, step = state.exp_avg_sq, math.max(state.step, 1)
  local first, second = 1 - exact.power(options.betas[1], step), 1 - exact.power(options.betas[2], step)
  local steady = state.exp_avg:square() * (second / (first * first))
  local underflowed = squares:lt(2 ^ -14):logical_and(squares:lt(steady / 2))
  squares:copy_(moth.where(squares:isinf(), steady:clamp(65504), moth.where(underflowed, steady, squares)))
end

---@param name string
---@param decay number
---@param decoupled boolean
---@return moth.optim.Rule
local function adam(name, decay, decoupled)
  return {
    name = name,
    defaults = {
      lr = 1e-3,
      betas = { 0.9, 0.999 },
      eps = 1e-8,
      weight_decay = decay,
      decoupled_weight_decay = decoupled,
    },
    buffers = { "exp_avg", "exp_avg_sq" },
    counts_steps = true,
    check = check_adam,
    update = update_adam,
    mend = mend_adam,
  }
end

---@alias moth.optim.Parameters moth.Tensor[]|moth.optim.Group[]
---@alias moth.optim.AdamOptions { lr: number?, betas: number[]?, eps: number?, weight_decay: number? }

---@param parameters moth.optim.Parameters
---@param options { lr: number?, momentum: number?, dampening: number?, weight_decay: number?, nesterov: boolean? }?
---@return moth.optim.Optimizer
function optim.SGD(parameters, options) return new(SGD, parameters, options) end

---@param parameters moth.optim.Parameters
---@param options { lr: number?, alpha: number?, eps: number?, weight_decay: number?, momentum: number?,
---  centered: boolean? }?
---@return moth.optim.Optimizer
function optim.RMSprop(parameters, options) return new(RMSPROP, parameters, options) end

---@param parameters moth.optim.Parameters
---@param options moth.optim.AdamOptions?
---@return moth.optim.Optimizer
function optim.Adam(parameters, options) return new(adam("Adam", 0, false), parameters, options) end

--- Adam, with a weight decay that shrinks the parameter rather than adding to its gradient.
---@param parameters moth.optim.Parameters
---@param options moth.optim.AdamOptions?
---@return moth.optim.Optimizer
function optim.AdamW(parameters, options) return new(adam("AdamW", 1e-2, true), parameters, options) end

return optim
