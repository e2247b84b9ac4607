--- Softmax and the norms, made of other ops.
local common = require("moth.builtins.common")
local infer = require("moth.builtins.networks.infer")
local library = require("moth.internal.library")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local check_float, widened, narrowed = common.check_float, common.widened, common.narrowed

--- Less its largest element along `dim`, which the softmax ignores, so that no exponential overflows.
---@param x moth.Tensor
---@param dim integer|string
---@return moth.Tensor
local function shifted(x, dim)
  check_float(x)
  x = widened(x)
  return x:numel() == 0 and x or x - x:detach():amax(dim, true)
end

local function softmax(x, dim, dtype)
  dtype = dtype or x:dtype()
  local powers = shifted(narrowed(x, dtype), dim):exp()
  return narrowed(powers / powers:sum(dim, true), dtype)
end

local function log_softmax(x, dim, dtype)
  dtype = dtype or x:dtype()
  local logits = shifted(narrowed(x, dtype), dim)
  return narrowed(logits - logits:exp():sum(dim, true):log(), dtype)
end

--- Any dimension serves the shape rule, since `dim` may be a name, and the sums check it.
local function softmax_backward(grad, out, dim)
  infer("softmax_backward", grad, out, 1)
  local product = widened(grad) * out
  return narrowed(product - out * product:sum(dim, true), grad:dtype())
end

local function log_softmax_backward(grad, out, dim)
  infer("log_softmax_backward", grad, out, 1)
  return narrowed(grad - widened(out):exp() * widened(grad):sum(dim, true), grad:dtype())
end

local function normalize(x, p, dim, eps)
  check_float(x)
  local wide = widened(x)
  return narrowed(wide / wide:norm(p, dim, true):clamp(eps), x:dtype())
end

--- The dimensions of `x` from `first` to `last`, but for `skipped`.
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

---@param x moth.Tensor
---@param normalized_shape integer[]
---@return integer[]
local function layer_dims(x, normalized_shape) return dims_between(x:ndim() - #normalized_shape + 1, x:ndim()) end

--- Gives x less its mean over `dims`, its variance, and the mean.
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

--- Less what a change of the mean and the variance over `dims` takes back.
---@param grad moth.Tensor
---@param standard moth.Tensor the input, at mean 0 and variance 1
---@param dims integer[]
---@return moth.Tensor
local function projected(grad, standard, dims)
  return grad - grad:mean(dims, true) - standard * (grad * standard):mean(dims, true)
end

local function layer_norm(x, normalized_shape, weight, bias, eps)
  infer("layer_norm", x, normalized_shape, weight, bias, eps)
  local deviations, variance = centred(x, layer_dims(x, normalized_shape))
  return narrowed(affine(deviations * (variance + eps):rsqrt(), weight, bias), x:dtype())
end

local function layer_norm_backward(grad, x, normalized_shape, weight, eps)
  infer("layer_norm_backward", grad, x, normalized_shape, weight, eps)
  local dims, rows = layer_dims(x, normalized_shape), dims_between(1, x:ndim() - #normalized_shape)
  local deviations, variance = centred(x, dims)
  local scale, wide = (variance + eps):rsqrt(), widened(grad)
  local standard = deviations * scale
  local function total(t) return rows[1] and t:sum(rows) or t:clone() end
  local of_x = projected(affine(wide, weight), standard, dims) * scale
  return narrowed(of_x, x:dtype()), total(wide * standard), total(wide)
end

local function rms_norm(x, normalized_shape, weight, eps)
  local sizes, last = table.concat(normalized_shape, "x"), x:ndim() - #normalized_shape + 1
  check_float(x)
  if sizes == "" or last < 1 or table.concat(x:shape(), "x", last) ~= sizes then
    raise("normalized_shape must be the last sizes of the input, %s, got {%s}", common.shape_of(x), sizes)
  end
  if weight and common.shape_of(weight) ~= sizes then
    raise("'weight' must be of shape %s, got %s", sizes, common.shape_of(weight))
  end
  local wide = widened(x)
  eps = eps or wide:dtype() == "float64" and 2 ^ -52 or 2 ^ -23
  return narrowed(
    affine(wide * (wide:square():mean(layer_dims(x, normalized_shape), true) + eps):rsqrt(), weight),
    x:dtype()
  )
end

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

--- What `centred` gives for each channel, from the batch when training, and else from the running statistics.
---@return moth.Tensor, moth.Tensor, moth.Tensor?
local function channels_centred(x, running_mean, running_var, training)
  if training then return centred(x, dims_between(1, x:ndim(), 2)) end
  return x - per_channel(running_mean, x), assert(per_channel(running_var, x))
end

local function batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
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

local function batch_norm_backward(grad, x, running_mean, running_var, weight, training, eps)
  infer("batch_norm_backward", grad, x, running_mean, running_var, weight, training, eps)
  local dims, wide = dims_between(1, x:ndim(), 2), widened(grad)
  local deviations, variance = channels_centred(x, running_mean, running_var, training)
  local scale = (variance + eps):rsqrt()
  local standard = deviations * scale
  local of_x = (training and projected(wide, standard, dims) or wide) * affine(scale, per_channel(weight, x))
  return narrowed(of_x, x:dtype()), (wide * standard):sum(dims), wide:sum(dims)
end

library.define_builtins({
  { "softmax", softmax },
  { "log_softmax", log_softmax },
  { "softmax_backward", softmax_backward },
  { "log_softmax_backward", log_softmax_backward },
  { "normalize(Tensor x, float p=2, dim dim=2, float eps=1e-12) -> Tensor", normalize },
  { "layer_norm", layer_norm },
  { "layer_norm_backward", layer_norm_backward },
  { "rms_norm(Tensor x, int[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor", rms_norm },
  { "batch_norm", batch_norm },
  { "batch_norm_backward", batch_norm_backward },
})
