--- Infers the results of an op that has no built-in shape rule, by running it on meta tensors.
local blocks = require("moth.internal.blocks")
local native = require("moth.internal.native")
local core = require("moth.internal.library").namespaces.core
local map = require("moth.internal.call").map

jit.off(true, true)

---@param call moth.Call
---@param device string
local function describe(call, device)
  call = map(call, function(t) return core.empty(t:shape(), { dtype = t:dtype(), device = "meta" }) end)
  for i, arg in ipairs(call.op.args) do
    if arg.kind == "device" then call[i] = "meta" end
  end
  return map(call:forward(), function(t) return { shape = t:shape(), dtype = t:dtype(), device = device } end)
end

---@param op moth.Op
---@param device string of the results
---@param ... any the arguments, in schema order
---@return any
return function(op, device, ...)
  local call = setmetatable({ ... }, op)
  if native.without_tracers then call = native.without_tracers(call) end -- see graph/numbers.lua
  local stack, depth = native.enter_backend()
  return (blocks.run(stack, depth, nil, describe, call, device))
end
