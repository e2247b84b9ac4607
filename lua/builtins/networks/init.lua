--- Defines the built-in ops of neural networks. Those that go by a bare name also have fused kernels.
local common = require("moth.builtins.common")
local infer = require("moth.builtins.networks.infer")
local library = require("moth.internal.library")
local moth = require("moth")

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

require("moth.builtins.networks.normalize")
require("moth.builtins.networks.loss")
require("moth.builtins.networks.convolution")
require("moth.builtins.networks.pooling")
require("moth.builtins.networks.attention")

local function relu_backward(grad, out)
  local _, dtype = infer("relu_backward", grad, out)
  return moth.where(out:le(0), 0, common.narrowed(grad, dtype))
end

local ROOT_HALF, ROOT_2_OVER_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)

local function gelu_slope(x, approximate)
  if approximate == "none" then return (1 + (x * ROOT_HALF):erf() + x * (-0.5 * x * x):exp() * ROOT_2_OVER_PI) / 2 end
  local t = (ROOT_2_OVER_PI * (x + 0.044715 * x * x * x)):tanh()
  return (1 + t + x * (1 - t * t) * ROOT_2_OVER_PI * (1 + 3 * 0.044715 * x * x)) / 2
end

local function gelu_backward(grad, x, approximate)
  local _, dtype = infer("gelu_backward", grad, x, approximate)
  return common.narrowed(grad * gelu_slope(common.widened(common.narrowed(x, dtype)), approximate), dtype)
end

local function adam_step(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay, decoupled)
  infer("adam_step_", param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay, decoupled)
  grad = common.widened(grad)
  grad = decoupled and grad or grad:add(param, { alpha = weight_decay })
  exp_avg:lerp_(grad, 1 - beta1)
  exp_avg_sq:lerp_(grad:square(), 1 - beta2)
  if decoupled then param:mul_(1 - lr * weight_decay) end
  local scale = exp_avg_sq:sqrt() / math.sqrt(1 - beta2 ^ step) + eps
  return param:sub_(exp_avg / scale, { alpha = lr / (1 - beta1 ^ step) })
end

library.define_builtins({
  { "relu_backward", relu_backward },
  { "gelu_backward", gelu_backward },
  { "adam_step_", adam_step },
})
