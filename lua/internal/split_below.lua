--- A mode that has no answer for a composite gets its parts. If the op has a derivative of its own, autograd must see
--- it whole first, so for that call the mode moves below autograd.
local entries = require("moth.internal.entries")
local moth = require("moth")

jit.off(true, true)

--- The wrappers that stand for such modes now. Each is below the one before it in its coroutine, as their modes are.
---@type table<moth.Wrapper, integer>
local depths = setmetatable({}, { __mode = "k" })

---@param call moth.Call
---@return boolean
local function is_recorded(call)
  for _, t in ipairs(moth.is_grad_enabled() and call:tensors() or {}) do
    if t:requires_grad() then return true end
  end
  return false
end

---@param mode moth.Mode
---@param call moth.Call
---@param expand fun(call: moth.Call): any runs the op's parts
---@return any
return function(mode, call, expand)
  if not is_recorded(call) then return (expand(call)) end
  local above, depth = "autograd", 0 ---@type string|moth.Wrapper, integer
  for key, own in entries(depths) do
    if own > depth and key:is_entered() then
      above, depth = key, own
    end
  end
  local function enter(_, lower) return moth.with(mode, lower.forward, lower) end
  local stand_in = moth.wrapper({ name = mode.name, below = above, fallback = enter })
  depths[stand_in] = depth + 1
  local result = moth.without(mode, moth.with, stand_in, call.forward, call)
  depths[stand_in] = nil
  return result
end
