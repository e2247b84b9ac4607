--- Decomposes an op that has its own derivative, which autograd must see undecomposed. A mode is moved below autograd
--- for that call, as a **proxy** wrapper. A real wrapper holds autograd's tensors and cannot move, so it gets an error.
local blocks = require("moth.internal.blocks")
local entries = require("moth.internal.entries")
local native = require("moth.internal.native")
local keys = require("moth.internal.keys")
local tensor = require("moth.internal.tensor")

local is_freed, is_reserved = tensor.is_freed, tensor.is_reserved

jit.off(true, true)

--- The proxies in use, by nesting depth. Each ranks below the one before it in its coroutine, as their modes do.
---@type table<moth.Wrapper, integer>
local depths = setmetatable({}, { __mode = "k" })

--- Whether a tensor requires grad, or one in a wrapper's fields or in a plain table does.
---@param seen table<table, true>
local function requires_grad(value, seen)
  if type(value) ~= "table" or seen[value] then return false end
  seen[value] = true
  if tensor.is_tensor(value) and not is_freed(value) and value:requires_grad() then return true end
  local has_fields = not getmetatable(value) or tensor.is_tensor(value) and rawget(value, "_handlers")
  for name, item in entries(has_fields and value or {}) do
    if not is_reserved(name) and requires_grad(item, seen) then return true end
  end
  return false
end

---@param handlers moth.HandlerTable? of the key that decomposes it
---@param call moth.Call
---@param decompose fun(call: moth.Call): any runs the op's composite
---@return any
return function(handlers, call, decompose)
  if not (native.is_grad_enabled() and requires_grad(call:tensors(), {})) then return (decompose(call)) end
  if not handlers or handlers.kind ~= "mode" then
    local format =
      "decomposing it here would lose its own derivative; give '%s' a handler that forwards it, or use no_grad"
    call:error(format, handlers and handlers.name or "the key")
  end
  local mode = assert(handlers).key --[[@as moth.Mode]]
  local above, depth = "autograd", 0 ---@type string|moth.Wrapper, integer
  for key, own in entries(depths) do
    if own > depth and key:is_entered() then
      above, depth = key, own
    end
  end
  local function enter(_, lower) return blocks.with(mode, lower.op == call.op and decompose or lower.forward, lower) end
  local proxy = keys.wrapper({ name = mode.name, below = above, fallback = enter })
  depths[proxy] = depth + 1
  local result = blocks.without(mode, blocks.with, proxy, call.forward, call)
  depths[proxy] = nil
  return result
end
