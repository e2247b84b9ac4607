--- Softmax and the normalisation layers. A vmap rule returns nil where the decomposition does as well.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local batch, dimensions, elements = kits.batch, kits.dimensions, kits.elements
local check_float, infer, narrowed, widened = common.check_float, common.infer, common.narrowed, common.widened
local INF = math.huge

local builtins = {} ---@type table<string, moth.Builtin>

-- Softmax

--- Returns x - max(x, dim), so that exp cannot overflow. The softmax is the same.
---@param x moth.Tensor
---@param dim integer|string
---@return moth.Tensor
local function shifted(x, dim)
  check_float(x)
  x = widened(x)
  return x:numel() == 0 and x or x - x:detach():amax(dim, true)
end

--- Converts to `dtype` before padding, since integers cannot be padded with an infinity.
---@type moth.NestedRule
local function nested_softmax(call, x)
  if call:arg("dtype") and not x:is_floating_point() then call[1] = x:to(call:arg("dtype")) end
  return dimensions.along(call, call[1])
end

for _, name in ipairs({ "softmax", "log_softmax" }) do
  local backward = name .. "_backward"
  local function rule(grad, out, _, dim) return moth[backward](grad, out, dim) end
  builtins[name] = { vjp = { x = rule }, neutral = -INF, nested = nested_softmax }
  builtins[backward] = { lacks = "neutral" }
end

function builtins.softmax.composite(x, dim, dtype)
  dtype = dtype or x:dtype()
  local powers = shifted(narrowed(x, dtype), dim):exp()
  return narrowed(powers / powers:sum(dim, true), dtype)
end

function builtins.log_softmax.composite(x, dim, dtype)
  dtype = dtype or x:dtype()
  local logits = shifted(narrowed(x, dtype), dim)
  return narrowed(logits - logits:exp():sum(dim, true):log(), dtype)
end

--- The shape rule gets dimension 1, since `dim` may be a name. The sum checks `dim`.
function builtins.softmax_backward.composite(grad, out, dim)
  infer("softmax_backward", grad, out, 1)
  local product = widened(grad) * out
  return narrowed(product - out * product:sum(dim, true), grad:dtype())
end

function builtins.log_softmax_backward.composite(grad, out, dim)
  infer("log_softmax_backward", grad, out, 1)
  return narrowed(grad - widened(out):exp() * widened(grad):sum(dim, true), grad:dtype())
end

builtins.normalize = {
  schema = "(Tensor x, float p=2, dim dim=2, float eps=1e-12) -> Tensor",
  tags = "along_dim autocast_float32",
  nested = kits.decomposed,
}

function builtins.normalize.composite(x, p, dim, eps)
  check_float(x)
  local wide = widened(x)
  return narrowed(wide / wide:norm(p, dim, true):clamp(eps), x:dtype())
end

builtins.cosine_similarity = {
  schema = "(Tensor a, Tensor b, dim dim=2, float eps=1e-8) -> Tensor",
  tags = "autocast_float32",
  named = function(call, x, of) return kits.naming.without(kits.naming.broadcast(call, x, of), call[3]) end,
  lacks = "nested flops",
}

function builtins.cosine_similarity.composite(a, b, dim, eps)
  check_float(a)
  check_float(b)
  if eps < 0 then raise("eps cannot be negative, got %g", eps) end
  local shape = common.broadcast(a, b)
  local x, y = widened(a):expand(shape), widened(b):expand(shape)
  local out = (x * y):sum(dim) / x:norm(2, dim):clamp(eps) / y:norm(2, dim):clamp(eps)
  return a:dtype() == b:dtype() and narrowed(out, a:dtype()) or out
end

-- Norms over the last dimensions

--- The dimensions from `first` to `last`, except `skipped`.
---@param first integer
---@param last integer
---@param skipped integer?
---@return integer[]
local function dims_between(first, last, skipped)
  local dims = {}
  for dim = first, last do
    if dim ~= skipped then dims[#dims + 1] = dim end
  end
  return dims
end

local function layer_dims(x, normalized_shape) return dims_between(x:ndim() - #normalized_shape + 1, x:ndim()) end

--- Returns x - mean, the variance and the mean, over `dims`.
---@param x moth.Tensor
---@param dims integer[]
---@return moth.Tensor, moth.Tensor, moth.Tensor
local function centred(x, dims)
  local mean = widened(x):mean(dims, true)
  local deviations = x - mean
  return deviations, deviations:square():mean(dims, true), mean
end

---@param x moth.Tensor
---@param weight moth.Tensor?
---@param bias moth.Tensor?
---@return moth.Tensor
local function affine(x, weight, bias)
  x = weight and x * weight or x
  return bias and x + bias or x
end

--- Backpropagates through the mean and the variance over `dims`, by subtracting their terms from `grad`.
---@param grad moth.Tensor
---@param standard moth.Tensor the input, at mean 0 and variance 1
---@param dims integer[]
---@return moth.Tensor
local function projected(grad, standard, dims)
  return grad - grad:mean(dims, true) - standard * (grad * standard):mean(dims, true)
end

--- The gradients that a norm's backward op gives at once, by name.
local function by_name(x, weight, bias) return { x = x, weight = weight, bias = bias } end

---@param rule function
---@return table<string, function>
local function norm_rules(rule) return { x = rule, weight = rule, bias = rule } end

local function on_normalized_dims(call, x) return elements.on_last(call, x, #call[2]) end

--- The vmap rule of a norm whose parameters are the same for all examples.
---@type moth.BatchingRule
local function batched_norm(level, call)
  batch.infer(level, call)
  if batch.varies_from(level, call, 2) then return nil end
  call[1] = call[1].inner
  return call:forward()
end

--- Sums `t` over its dimensions from `first` up to the normalized ones, into a new tensor.
---@param t moth.Tensor
---@param first integer
---@param normalized_shape integer[]
---@return moth.Tensor
local function over_rows(t, first, normalized_shape)
  local rows = dims_between(first, t:ndim() - #normalized_shape)
  return rows[1] and t:sum(rows) or t:clone()
end

builtins.layer_norm = {
  vjp = norm_rules(function(grad, _, x, shape, weight, _, eps)
    local of_x, of_weight, of_bias = moth.layer_norm_backward(grad, x, shape, weight, eps)
    return by_name(of_x, of_weight, of_bias)
  end),
  vmap = batched_norm,
  named = kits.unified_names,
  nested = on_normalized_dims,
  lacks = "flops",
}

function builtins.layer_norm.composite(x, normalized_shape, weight, bias, eps)
  infer("layer_norm", x, normalized_shape, weight, bias, eps)
  local deviations, variance = centred(x, layer_dims(x, normalized_shape))
  return narrowed(affine(deviations * (variance + eps):rsqrt(), weight, bias), x:dtype())
end

builtins.layer_norm_backward = { lacks = "named nested flops" }

function builtins.layer_norm_backward.composite(grad, x, shape, weight, eps)
  infer("layer_norm_backward", grad, x, shape, weight, eps)
  local dims = layer_dims(x, shape)
  local deviations, variance = centred(x, dims)
  local scale, wide = (variance + eps):rsqrt(), widened(grad)
  local standard = deviations * scale
  local of_x = projected(affine(wide, weight), standard, dims) * scale
  return narrowed(of_x, x:dtype()), over_rows(wide * standard, 1, shape), over_rows(wide, 1, shape)
end

--- The kernel would sum the gradients of the weight and the bias over the examples.
function builtins.layer_norm_backward.vmap(level, call)
  batch.infer(level, call)
  local grad, x, shape, weight, eps = unpack(call, 1, 5)
  if level:is(weight) or x:element_size() == 2 then return nil end
  grad, x = batch.of(level, grad), batch.of(level, x)
  local of_x = moth.layer_norm_backward(grad, x, shape, weight, eps)
  return { of_x, over_rows(grad * x:layer_norm(shape, nil, nil, eps), 2, shape), over_rows(grad, 2, shape) }
end

--- Returns x over its root mean square, and the reciprocal of that root.
---@param x moth.Tensor
---@param dims integer[]
---@param eps number?
---@return moth.Tensor, moth.Tensor
local function at_unit_rms(x, dims, eps)
  local wide = widened(x)
  eps = eps or wide:dtype() == "float64" and 2 ^ -52 or 2 ^ -23
  local scale = (wide:square():mean(dims, true) + eps):rsqrt()
  return wide * scale, scale
end

local function rms_rule(grad, _, x, shape, weight, eps)
  local of_x, of_weight = moth.rms_norm_backward(grad, x, shape, weight, eps)
  return by_name(of_x, of_weight)
end

builtins.rms_norm = {
  vjp = { x = rms_rule, weight = rms_rule },
  vmap = batched_norm,
  named = kits.unified_names,
  nested = on_normalized_dims,
  lacks = "flops",
}

function builtins.rms_norm.composite(x, normalized_shape, weight, eps)
  infer("rms_norm", x, normalized_shape, weight, eps)
  return narrowed(affine(at_unit_rms(x, layer_dims(x, normalized_shape), eps), weight), x:dtype())
end

builtins.rms_norm_backward = { lacks = "named nested flops" }

function builtins.rms_norm_backward.composite(grad, x, shape, weight, eps)
  infer("rms_norm_backward", grad, x, shape, weight, eps)
  local dims, wide = layer_dims(x, shape), widened(grad)
  local unit, scale = at_unit_rms(x, dims, eps)
  local of_unit = affine(wide, weight)
  local of_x = (of_unit - unit * (of_unit * unit):mean(dims, true)) * scale
  return narrowed(of_x, x:dtype()), over_rows(wide * unit, 1, shape)
end

-- Batch norm

--- One element for each channel, laid out to broadcast against `x`.
---@param t moth.Tensor?
---@param x moth.Tensor
---@return moth.Tensor?
local function per_channel(t, x)
  local shape = { x:size(2) }
  for dim = 2, x:ndim() - 1 do
    shape[dim] = 1
  end
  return t and widened(t):view(shape)
end

--- Returns what `centred` does for each channel: from the batch when training, and else from the running statistics.
---@return moth.Tensor, moth.Tensor, moth.Tensor?
local function channels_centred(x, running_mean, running_var, training)
  if training then return centred(x, dims_between(1, x:ndim(), 2)) end
  return x - per_channel(running_mean, x), assert(per_channel(running_var, x))
end

builtins.batch_norm = {
  vjp = norm_rules(
    function(grad, _, x, mean, variance, weight, _, training, _, eps)
      return by_name(moth.batch_norm_backward(grad, x, mean, variance, weight, training, eps))
    end
  ),
  named = kits.same_names,
  lacks = "nested flops autocast",
}

function builtins.batch_norm.composite(x, running_mean, running_var, weight, bias, training, momentum, eps)
  infer("batch_norm", x, running_mean, running_var, weight, bias, training, momentum, eps)
  local deviations, variance, mean = channels_centred(x, running_mean, running_var, training)
  local out = affine(deviations * (variance + eps):rsqrt(), per_channel(weight, x), per_channel(bias, x))
  if mean and running_mean and x:numel() > 0 then
    local count = x:numel() / x:size(2)
    local function update(running, now)
      running:copy_(widened(running) * (1 - momentum) + now:detach():view({ -1 }) * momentum)
    end
    update(running_mean, mean)
    update(running_var, variance * (count / (count - 1)))
  end
  return narrowed(out, x:dtype())
end

--- Outside training, samples are independent, so the examples can join the batch.
function builtins.batch_norm.vmap(level, call)
  local out = batch.infer(level, call)
  if call:arg("training") or batch.varies_from(level, call, 2) then return nil end
  call[1] = batch.merged(level, call[1])
  return batch.shaped(level, call:forward(), out)
end

builtins.batch_norm_backward = { lacks = "named nested flops" }

function builtins.batch_norm_backward.composite(grad, x, running_mean, running_var, weight, training, eps)
  infer("batch_norm_backward", grad, x, running_mean, running_var, weight, training, eps)
  local dims, wide = dims_between(1, x:ndim(), 2), widened(grad)
  local deviations, variance = channels_centred(x, running_mean, running_var, training)
  local scale = (variance + eps):rsqrt()
  local standard = deviations * scale
  local of_x = (training and projected(wide, standard, dims) or wide) * affine(scale, per_channel(weight, x))
  return narrowed(of_x, x:dtype()), (wide * standard):sum(dims), wide:sum(dims)
end

-- Norms within each example

builtins.group_norm = {
  schema = "(Tensor x, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
  tags = "autocast_float32",
  named = kits.same_names,
  lacks = "nested flops",
}

function builtins.group_norm.composite(x, num_groups, weight, bias, eps)
  check_float(x)
  if x:ndim() < 2 or num_groups < 1 or x:size(2) % num_groups ~= 0 then
    raise(
      "needs an input of {batch, channels, ...} with channels for %d groups, got %s",
      num_groups,
      common.shape_of(x)
    )
  end
  local length = common.product(x:shape(), 2) / num_groups
  local out =
    widened(x):reshape({ x:size(1), num_groups, length }):layer_norm({ length }, nil, nil, eps):view(x:shape())
  if weight or bias then -- with a mean of 0 and a variance of 1, batch_norm scales and shifts the channels in one pass
    local zeros = moth.zeros({ x:size(2) }, { dtype = out:dtype(), device = x:device() })
    out = out:batch_norm(zeros, zeros + 1, weight and widened(weight), bias and widened(bias), false, 0, 0)
  end
  return narrowed(out, x:dtype())
end

builtins.instance_norm = {
  schema = "(Tensor x, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, Tensor? weight=None, "
    .. "Tensor? bias=None, bool use_input_stats=True, float momentum=0.1, float eps=1e-5) -> Tensor",
  named = kits.same_names,
  lacks = "nested flops autocast",
}

--- Batch norm of one example, whose channels are those of all the examples.
function builtins.instance_norm.composite(x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
  if not use_input_stats then return x:batch_norm(running_mean, running_var, weight, bias, false, momentum, eps) end
  local length = common.product(x:shape(), 3)
  if length == 1 then raise("needs more than one value in each channel of an example, got %s", common.shape_of(x)) end
  infer("batch_norm", x, running_mean, running_var, weight, bias, true, momentum, eps)
  local examples, channels = x:size(1), x:size(2)
  local function repeated(t) return t and widened(t):tile({ examples }) end
  local means, variances, joined = repeated(running_mean), repeated(running_var), { 1, examples * channels, length }
  local out = x:reshape(joined):batch_norm(means, variances, repeated(weight), repeated(bias), true, momentum, eps)
  if means and x:numel() > 0 then
    running_mean:copy_(means:view({ examples, channels }):mean(1))
    running_var:copy_(variances:view({ examples, channels }):mean(1))
  end
  return out:view(x:shape())
end

return builtins
