--- The losses, made of other ops.
local common = require("moth.builtins.common")
local errors = require("moth.internal.errors")
local infer = require("moth.builtins.networks.infer")
local library = require("moth.internal.library")
local moth = require("moth")

jit.off(true, true)

local raise, shape_of, check_float = errors.raise, common.shape_of, common.check_float
local widened, narrowed = common.widened, common.narrowed

local loss = {}

---@param losses moth.Tensor
---@param reduction string
---@return moth.Tensor
local function reduced(losses, reduction)
  if reduction == "mean" then return losses:mean() end
  if reduction == "sum" then return losses:sum() end
  if reduction ~= "none" then raise('reduction must be "mean", "sum" or "none", got %s', errors.show(reduction)) end
  return losses
end

--- Moves the classes of scores or probabilities to the last dimension, or back.
---@param t moth.Tensor
---@param back boolean?
---@return moth.Tensor
local function classes_last(t, back)
  if t:ndim() <= 2 then return t end
  local order = { 1, back and t:ndim() or nil }
  for dim = 2, t:ndim() - 1 do
    order[#order + 1] = back and dim or dim + 1
  end
  order[t:ndim()] = order[t:ndim()] or 2
  return t:permute(order)
end

--- What cross entropy makes of its target. What takes no part is chosen away, as 0 times an infinity would be NaN.
---@class moth.Targets
---@field shares moth.Tensor the factor of each log-probability in the loss, with the classes last
---@field counted moth.Tensor? for class targets, the samples that are not ignored, laid out to broadcast
---@field taken moth.Tensor? likewise, the log-probabilities that take part
---@field total moth.Tensor|number what the mean divides by

---@return moth.Targets
local function targets_of(x, target, weight, ignore_index, label_smoothing)
  local classes = x:size(math.min(x:ndim(), 2))
  local function shares_of(chances, smoothing)
    if smoothing > 0 then chances = chances * (1 - smoothing) + smoothing / classes end
    return weight and chances * weight or chances
  end
  if target:is_floating_point() then
    return { shares = shares_of(widened(classes_last(target)), label_smoothing), total = x:numel() / classes }
  end
  target = narrowed(target, "int64")
  local is_counted = target:ne(ignore_index)
  local counted = is_counted:unsqueeze(-1)
  local own = moth.where(is_counted, target, 1):one_hot(classes):logical_and(counted)
  local chances = own:to(x:dtype() == "float64" and "float64" or "float32")
  local taken = label_smoothing > 0 and counted or own
  return {
    shares = moth.where(taken, shares_of(chances, label_smoothing), 0),
    counted = counted,
    taken = taken,
    total = moth.where(own, shares_of(chances, 0), 0):sum(),
  }
end

local function cross_entropy(x, target, reduction, weight, ignore_index, label_smoothing)
  infer("cross_entropy", x, target, reduction, weight, ignore_index, label_smoothing)
  local targets, scores = targets_of(x, target, weight, ignore_index, label_smoothing), widened(classes_last(x))
  local logs = (targets.counted and moth.where(targets.counted, scores, 0) or scores):log_softmax(-1)
  local losses = ((targets.taken and moth.where(targets.taken, logs, 0) or logs) * -targets.shares):sum(-1)
  return narrowed(reduction == "mean" and losses:sum() / targets.total or reduced(losses, reduction), x:dtype())
end

--- The gradient of each sample's loss, laid out to broadcast against its classes.
---@param grad moth.Tensor
---@param reduction string
---@param targets moth.Targets
---@return moth.Tensor
local function per_sample(grad, reduction, targets)
  return (reduction == "mean" and widened(grad) / targets.total or widened(grad)):unsqueeze(-1)
end

local function cross_entropy_backward(grad, x, target, reduction, weight, ignore_index, label_smoothing)
  infer("cross_entropy_backward", grad, x, target, reduction, weight, ignore_index, label_smoothing)
  local targets = targets_of(x, target, weight, ignore_index, label_smoothing)
  local slopes = widened(classes_last(x)):softmax(-1) * targets.shares:sum(-1, true) - targets.shares
  slopes = slopes * per_sample(grad, reduction, targets)
  if targets.counted then slopes = moth.where(targets.counted, slopes, 0) end
  return narrowed(classes_last(slopes, true):contiguous(), x:dtype())
end

--- The rule of cross_entropy for a target of probabilities.
function loss.target_gradient(grad, _, x, target, reduction, weight, ignore_index, label_smoothing)
  local factor = per_sample(grad, reduction, targets_of(x, target, nil, ignore_index, 0)) * (label_smoothing - 1)
  return classes_last(widened(classes_last(x)):log_softmax(-1) * (weight and factor * weight or factor), true)
end

local function mse_loss(x, target, reduction)
  local difference = x:sub(target)
  check_float(difference)
  return narrowed(reduced(widened(difference):square(), reduction), difference:dtype())
end

--- Past this, softplus is its argument, even in float64.
local LINEAR_FROM = 40

local function binary_cross_entropy_with_logits(x, target, weight, reduction, pos_weight)
  check_float(x)
  check_float(target)
  if shape_of(x) ~= shape_of(target) then
    raise("logits of %s need a target of the same shape, got %s", shape_of(x), shape_of(target))
  end
  local logits, chances = widened(x), widened(target)
  local positive = pos_weight and chances * pos_weight:expand(x:shape()) or chances
  local losses = positive * (-logits):softplus(1, LINEAR_FROM) + (1 - chances) * logits:softplus(1, LINEAR_FROM)
  return narrowed(reduced(weight and losses * weight:expand(x:shape()) or losses, reduction), x:dtype())
end

library.define_builtins({
  { "cross_entropy", cross_entropy },
  { "cross_entropy_backward", cross_entropy_backward },
  { 'mse_loss(Tensor x, Tensor target, *, str reduction="mean") -> Tensor', mse_loss },
  {
    "binary_cross_entropy_with_logits(Tensor x, Tensor target, Tensor? weight=None, *, "
      .. 'str reduction="mean", Tensor? pos_weight=None) -> Tensor',
    binary_cross_entropy_with_logits,
  },
})

return loss
