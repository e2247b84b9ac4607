--- The derivatives of the ops of neural networks that have fused kernels.
local attention = require("moth.builtins.networks.attention")
local loss = require("moth.builtins.networks.loss")
local moth = require("moth")

---@type table<string, table<string, function>|false>
local derivatives = {}

derivatives.relu = { x = function(grad, out) return moth.relu_backward(grad, out) end }
derivatives.gelu = { x = function(grad, _, x, approximate) return moth.gelu_backward(grad, x, approximate) end }
derivatives.softmax = { x = function(grad, out, _, dim) return moth.softmax_backward(grad, out, dim) end }
derivatives.log_softmax = { x = function(grad, out, _, dim) return moth.log_softmax_backward(grad, out, dim) end }

--- The rules of a norm whose backward op gives the gradients of x, the weight and the bias at once.
---@param backward function
---@return table<string, function>
local function norm_rules(backward)
  local function rule(...)
    local x, weight, bias = backward(...)
    return { x = x, weight = weight, bias = bias }
  end
  return { x = rule, weight = rule, bias = rule }
end

derivatives.layer_norm = norm_rules(
  function(grad, _, x, shape, weight, _, eps) return moth.layer_norm_backward(grad, x, shape, weight, eps) end
)
derivatives.batch_norm = norm_rules(
  function(grad, _, x, mean, variance, weight, _, training, _, eps)
    return moth.batch_norm_backward(grad, x, mean, variance, weight, training, eps)
  end
)

derivatives.cross_entropy = {
  x = function(grad, _, ...) return moth.cross_entropy_backward(grad, ...) end,
  target = loss.target_gradient,
}

derivatives.conv2d = {
  x = function(grad, _, x, weight, _, ...) return moth.conv2d_backward_input(grad, weight, x:shape(), ...) end,
  weight = function(grad, _, x, weight, _, ...)
    return moth.conv2d_backward_weight(grad, x, { weight:size(3), weight:size(4) }, ...)
  end,
  bias = function(grad) return grad:sum(grad:ndim() == 4 and { 1, 3, 4 } or { 2, 3 }) end,
}
derivatives.max_pool2d = { x = function(grad, _, ...) return moth.max_pool2d_backward(grad, ...) end }
derivatives.avg_pool2d = { x = function(grad, _, x, ...) return moth.avg_pool2d_backward(grad, x:shape(), ...) end }
derivatives.adaptive_avg_pool2d =
  { x = function(grad, _, x) return moth.adaptive_avg_pool2d_backward(grad, x:shape()) end }

local function attention_rule(grad, _, ...)
  local query, key, value = moth.attention_backward(grad, ...)
  return { query = query, key = key, value = value }
end

derivatives.attention = {
  query = attention_rule,
  key = attention_rule,
  value = attention_rule,
  attn_mask = function(grad, _, ...) return (attention.score_gradient(grad, ...)) end,
}

return derivatives
