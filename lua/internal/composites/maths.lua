--- The built-in reductions, products, activations and losses that are made of other ops.
local errors = require("moth.internal.errors")
local library = require("moth.internal.library")

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

local raise = errors.raise

---@param x moth.Tensor
---@return string
local function shape_of(x) return x:ndim() == 0 and "0-d" or table.concat(x:shape(), "x") end

---@param x moth.Tensor
local function check_float(x)
  if not x:is_floating_point() then raise("needs a float dtype, got %s", x:dtype()) end
end

--- The 16-bit floats are too coarse for the steps in between.
---@param x moth.Tensor
---@return moth.Tensor
local function widened(x) return x:element_size() == 2 and x:to("float32") or x end

---@param x moth.Tensor
---@param dtype string
---@return moth.Tensor
local function narrowed(x, dtype) return x:dtype() == dtype and x or x:to(dtype) end

local function mean(x, dims, keepdim, dtype)
  x = dtype and x:to(dtype) or x
  check_float(x)
  local total = widened(x):sum(dims, keepdim)
  return narrowed(total / (x:numel() / math.max(total:numel(), 1)), x:dtype())
end

local function linear(x, weight, bias)
  local product = x:matmul(weight:t())
  if bias and bias:dtype() ~= x:dtype() then raise("got %s and %s, which must be the same", x:dtype(), bias:dtype()) end
  return bias and product + bias:expand(product:shape()) or product
end

local function dot(a, b)
  if a:ndim() ~= 1 or b:ndim() ~= 1 then raise("needs two vectors, got %s and %s", shape_of(a), shape_of(b)) end
  return a:matmul(b)
end

local function outer(a, b)
  if a:ndim() ~= 1 or b:ndim() ~= 1 then raise("needs two vectors, got %s and %s", shape_of(a), shape_of(b)) end
  return a:unsqueeze(2) * b
end

--- Less its largest element along `dim`, which the softmax ignores, so that no exponential overflows.
---@param x moth.Tensor
---@param dim integer|string
---@return moth.Tensor
local function shifted(x, dim)
  check_float(x)
  x = widened(x)
  return x:numel() == 0 and x or x - x:detach():amax(dim, true)
end

local function softmax(x, dim)
  local powers = shifted(x, dim):exp()
  return narrowed(powers / powers:sum(dim, true), x:dtype())
end

local function log_softmax(x, dim)
  local logits = shifted(x, dim)
  return narrowed(logits - logits:exp():sum(dim, true):log(), x:dtype())
end

---@param losses moth.Tensor
---@param reduction string
---@return moth.Tensor
local function reduced(losses, reduction)
  if reduction == "mean" then return losses:mean() end
  if reduction == "sum" then return losses:sum() end
  if reduction ~= "none" then raise('reduction must be "mean", "sum" or "none", got %s', errors.show(reduction)) end
  return losses
end

local function cross_entropy(x, target, reduction)
  local dim, expected = math.min(x:ndim(), 2), x:shape()
  local classes = table.remove(expected, dim)
  if not classes or table.concat(expected, "x") ~= table.concat(target:shape(), "x") then
    raise("scores of %s need targets of {%s}, got %s", shape_of(x), table.concat(expected, ", "), shape_of(target))
  end
  local scores = x:log_softmax(dim)
  target:one_hot(classes) -- refuses a negative class, which gather would count from the end
  return reduced(scores:gather(dim, target:unsqueeze(dim)):squeeze(dim):neg(), reduction)
end

local function mse_loss(x, target, reduction)
  local difference = x:sub(target)
  check_float(difference)
  return reduced(difference:square(), reduction)
end

local function adam_step(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay)
  grad = grad:add(param, { alpha = weight_decay })
  exp_avg:lerp_(grad, 1 - beta1)
  exp_avg_sq:lerp_(grad:square(), 1 - beta2)
  local scale = exp_avg_sq:sqrt() / math.sqrt(1 - beta2 ^ step) + eps
  return param:sub_(exp_avg / scale, { alpha = lr / (1 - beta1 ^ step) })
end

local REDUCTION = { reduction = true }
local POSITION = "(Tensor x, dim? dim=None, bool keepdim=False) -> Tensor"
local LOSS = '(Tensor x, Tensor target, *, str reduction="mean") -> Tensor'

library.define_builtins({
  { "mean", mean },
  { "argmax" .. POSITION, function(x, dim, keepdim) return (select(2, x:max(dim, keepdim))) end, tags = REDUCTION },
  { "argmin" .. POSITION, function(x, dim, keepdim) return (select(2, x:min(dim, keepdim))) end, tags = REDUCTION },
  { "linear", linear },
  { "dot(Tensor a, Tensor b) -> Tensor", dot },
  { "outer(Tensor a, Tensor b) -> Tensor", outer },
  { "softmax(Tensor x, dim dim) -> Tensor", softmax },
  { "log_softmax(Tensor x, dim dim) -> Tensor", log_softmax },
  { "cross_entropy" .. LOSS, cross_entropy },
  { "mse_loss" .. LOSS, mse_loss },
  { "adam_step_", adam_step },
})
