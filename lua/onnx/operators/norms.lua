--- Normalisations and losses.
local common = require("moth.builtins.support.common")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")

local dim_of, narrowed, sizes_of, widened = support.dim, common.narrowed, support.sizes, common.widened

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

operators.BatchNormalization = {
  "x weight bias mean:state variance:state | epsilon=1e-5 momentum=0.9 training_mode=0 spatial=1",
  function(a, x, weight, bias, mean, variance)
    local function like_x(t) return narrowed(t, x:dtype()) end
    if a.training_mode == 0 then
      return x:batch_norm(like_x(mean), like_x(variance), like_x(weight), like_x(bias), false, 0, a.epsilon)
    end
    local rows = x:detach():transpose(1, 2):flatten(2)
    return x:batch_norm(nil, nil, like_x(weight), like_x(bias), true, 0, a.epsilon),
      mean:lerp(rows:mean(2):to(mean:dtype()), 1 - a.momentum),
      variance:lerp(rows:var(2, false):to(variance:dtype()), 1 - a.momentum)
  end,
  check = function(a) support.choose(a, "spatial", { true }) end,
}

operators.InstanceNormalization = {
  "x weight bias | epsilon=1e-5",
  function(a, x, weight, bias) return x:group_norm(x:size(2), weight, bias, a.epsilon) end,
}

--- Before opset 21, the weight and the bias have an element for each group.
operators.GroupNormalization = {
  "x weight bias | num_groups epsilon=1e-5 stash_type?",
  function(a, x, weight, bias)
    local function for_channels(t)
      if t:numel() == x:size(2) then return t end
      return t:repeat_interleave(x:size(2) / a.num_groups)
    end
    return x:group_norm(a.num_groups, for_channels(weight), for_channels(bias), a.epsilon)
  end,
}

--- Calls `normalize(weight, bias)` if those have the normalised shape, and otherwise applies them afterwards.
local function with_affine(normalize, shape, weight, bias)
  if size_math.same_shape(weight:shape(), shape) and (not bias or size_math.same_shape(bias:shape(), shape)) then
    return normalize(weight, bias)
  end
  return bias and normalize() * weight + bias or normalize() * weight
end

operators.LayerNormalization = {
  "x weight bias? | axis=-1 epsilon=1e-5 stash_type?",
  function(a, x, weight, bias)
    local dim = dim_of(a.axis, x:ndim())
    local shape, dims = sizes_of(x, dim), support.span(dim, x:ndim())
    local y = with_affine(function(w, b) return x:layer_norm(shape, w, b, a.epsilon) end, shape, weight, bias)
    if a.output_count == 1 then return y end
    x = x:to("float32")
    return y, x:mean(dims, true), (x:var(dims, false, true) + a.epsilon):rsqrt()
  end,
}

operators.RMSNormalization = {
  "x weight | axis=-1 epsilon=1e-5 stash_type?",
  function(a, x, weight)
    local shape = sizes_of(x, dim_of(a.axis, x:ndim()))
    if x:dtype() ~= weight:dtype() then return x:rms_norm(shape, nil, a.epsilon):to(weight:dtype()) * weight end
    return with_affine(function(w) return x:rms_norm(shape, w, a.epsilon) end, shape, weight)
  end,
}

operators.LpNormalization = {
  "x | axis=-1 p=2",
  function(a, x)
    local norm = x:norm(a.p, dim_of(a.axis, x:ndim()), true)
    return x / moth.where(norm:eq(0), 1, norm)
  end,
}

operators.MeanVarianceNormalization = {
  "x | axes:list? epsilon=1e-9",
  function(a, x)
    local dims = support.dims(a.axes or { 0, 2, 3 }, x:ndim())
    return (x - x:mean(dims, true)) / (x:std(dims, false, true) + a.epsilon)
  end,
}

operators.LRN = {
  "x | size alpha=1e-4 beta=0.75 bias=1",
  function(a, x)
    local squares =
      widened(x):square():movedim(2, -1):pad({ math.floor((a.size - 1) / 2), math.ceil((a.size - 1) / 2) })
    local sums = squares:unfold(-1, a.size, 1):sum(-1):movedim(-1, 2)
    return narrowed(x * (sums * (a.alpha / a.size) + a.bias):pow(-a.beta), x:dtype())
  end,
}

local function nll(a, log_probabilities, target, weight)
  local ignored = -100
  target = target:to("int64") + 1
  if a.ignore_index then target = target:masked_fill(target:eq(a.ignore_index + 1), ignored) end
  return (log_probabilities:nll_loss(target, weight, { ignore_index = ignored, reduction = a.reduction }))
end

local LOSS = "x target weight:state? | ignore_index? reduction=mean"

operators.NegativeLogLikelihoodLoss = { LOSS, nll }

operators.SoftmaxCrossEntropyLoss = {
  LOSS,
  function(a, x, target, weight)
    local log_probabilities = x:log_softmax(2)
    return nll(a, log_probabilities, target, weight), log_probabilities
  end,
}

return operators
