--- What an op would return, where no built-in shape rule tells: it runs on meta.
local blocks = require("moth.internal.blocks")
local foreign = require("moth.internal.foreign")
local moth = require("moth")

jit.off(true, true)

---@param t moth.Tensor
---@return moth.Tensor
local function stand_in(t) return moth.empty(t:shape(), { dtype = t:dtype(), device = "meta" }) end

---@param call moth.Call
---@param device string
---@return any
local function describe(call, device)
  call = moth.map(call, stand_in)
  for i, arg in ipairs(call.op.args) do
    if arg.type:find("^device") then call[i] = "meta" end
  end
  return moth.map(call:forward(), function(t) return { shape = t:shape(), dtype = t:dtype(), device = device } end)
end

---@param id integer
---@param device string of the results
---@param ... any the arguments, in schema order
---@return any
return function(id, device, ...)
  local call = setmetatable({ ... }, foreign.calls[id])
  local track, depth = foreign.enter_backend()
  return (blocks.run(track, depth, nil, describe, call, device))
end
