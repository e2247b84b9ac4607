--- Holds a function to the result and the gradients that recorded/linalg.py has from PyTorch.
local complex = require("moth.wrappers.complex")
local moth = require("moth")

local recorded = moth.load("spec/support/recorded/linalg.safetensors")

local function noise(shape)
  local count = moth.empty(shape, { device = "meta" }):numel()
  return moth.range(1, count, { dtype = "float64" }):square():sin():view(shape)
end

---@param name string
---@param fn function
---@param ... integer[] the shapes of its inputs
return function(name, fn, ...)
  local inputs = {}
  for i, shape in ipairs({ ... }) do
    inputs[i] = (noise(shape) * i):requires_grad_()
  end
  local out = fn(unpack(inputs))
  out = complex:is(out) and out:view_as_real() or out
  local all = { out:detach():flatten() }
  if inputs[1] then (out * noise(out:shape())):sum():backward() end
  for i, input in ipairs(inputs) do
    all[i + 1] = input.grad:flatten()
  end
  local ok, message = pcall(moth.testing.assert_close, moth.cat(all):to("float32"), recorded[name])
  assert(ok, name .. ": " .. tostring(message))
end
