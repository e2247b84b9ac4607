--- Gradient clipping.
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local is_list = require("moth.internal.is_list")
local moth = require("moth")

local clip = {}

--- The gradients of the parameters that have one. A parameter that is listed twice counts once.
---@param caller string
---@param parameters any
---@return moth.Tensor[]
local function gradients_of(caller, parameters)
  if moth.is_tensor(parameters) then parameters = { parameters } end
  errors.check(is_list(parameters), caller, "the parameters", "a list of tensors", parameters)
  parameters = held.expand(parameters, caller)
  local gradients, seen = {}, {}
  for i = 1, #parameters do
    local parameter = parameters[i]
    errors.check(moth.is_tensor(parameter), caller, "parameter " .. i, "a tensor", parameter)
    local grad = not seen[parameter] and parameter.grad
    if grad and grad:numel() > 0 then gradients[#gradients + 1] = grad end
    seen[parameter] = true
  end
  return gradients
end

---@param gradients moth.Tensor[]
---@param max_norm number
---@param p number
---@param refuse_nonfinite boolean?
---@return moth.Tensor
local function scale_down(gradients, max_norm, p, refuse_nonfinite)
  local norms = {}
  for i, grad in ipairs(gradients) do
    local dtype = grad:element_size() < 4 and "float32" or grad:dtype() -- the norm of float16 soon overflows
    norms[i] = grad:to(dtype):norm(p):to(gradients[1]:device())
  end
  local total = norms[1] and moth.stack(norms):norm(p) or moth.zeros({})
  if refuse_nonfinite and not total:isfinite():item() then
    errors.raise("clip_grad_norm_: the norm of the gradients is %s", tostring(total:item()))
  end
  local factor = (max_norm / (total + 1e-6)):clamp(nil, 1)
  for _, grad in ipairs(gradients) do
    grad:mul_(factor:to(grad:device()))
  end
  return total
end

--- Scales the gradients so that their norm, taken together, is at most `max_norm`. Returns the norm from before.
---@param parameters moth.Tensor[]|moth.Tensor
---@param max_norm number
---@param options { norm_type: number?, error_if_nonfinite: boolean? }?
---@return moth.Tensor
function clip.by_norm(parameters, max_norm, options)
  local caller = "clip_grad_norm_"
  local gradients = gradients_of(caller, parameters)
  errors.check(type(max_norm) == "number" and max_norm >= 0, caller, "max_norm", "a number from 0", max_norm)
  options = errors.options(caller, options, { norm_type = "number", error_if_nonfinite = "boolean" })
  local p = options.norm_type or 2
  errors.check(p > 0, caller, "norm_type", "above 0", p)
  return moth.no_grad(scale_down, gradients, max_norm, p, options.error_if_nonfinite)
end

--- Clamps each element of the gradients to within `clip_value` of 0.
---@param parameters moth.Tensor[]|moth.Tensor
---@param clip_value number
function clip.by_value(parameters, clip_value)
  local caller = "clip_grad_value_"
  local gradients = gradients_of(caller, parameters)
  errors.check(type(clip_value) == "number" and clip_value >= 0, caller, "clip_value", "a number from 0", clip_value)
  for _, grad in ipairs(gradients) do
    moth.no_grad(moth.clamp_, grad, -clip_value, clip_value)
  end
end

return clip
