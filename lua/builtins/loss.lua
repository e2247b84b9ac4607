--- The losses.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local fusion = require("moth.builtins.support.fusion")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, naming, packed = kits.batch, kits.naming, kits.packed
local check_float, infer, narrowed, shape_of = common.check_float, common.infer, common.narrowed, common.shape_of
local widened = common.widened
local raise, LINEAR_FROM = errors.raise, common.SOFTPLUS_LINEAR

local builtins = {} ---@type table<string, moth.Builtin>

---@param losses moth.Tensor
---@param reduction string
---@return moth.Tensor
local function reduced(losses, reduction)
  if reduction == "mean" then return losses:mean() end
  if reduction == "sum" then return losses:sum() end
  if reduction ~= "none" then raise('reduction must be "mean", "sum" or "none", got %s', errors.show(reduction)) end
  return losses
end

local function reduced_names(call, names) return call:arg("reduction") == "none" and names or {} end

-- Cross entropy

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

--- The target of cross entropy, as weights. Unused terms are dropped by `where`, as 0 times an infinity would be NaN.
---@class moth.Targets
---@field shares moth.Tensor the factor of each log-probability in the loss, with the classes last
---@field counted moth.Tensor? for class targets, the samples that are not ignored, laid out to broadcast
---@field taken moth.Tensor? for class targets, the log-probabilities that take part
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

--- The gradient of each sample's loss, laid out to broadcast against its classes.
---@param grad moth.Tensor
---@param reduction string
---@param targets moth.Targets
---@return moth.Tensor
local function per_sample(grad, reduction, targets)
  return (reduction == "mean" and widened(grad) / targets.total or widened(grad)):unsqueeze(-1)
end

--- The rule of cross_entropy for a target of probabilities.
local function target_gradient(grad, _, x, target, reduction, weight, ignore_index, label_smoothing)
  local factor = per_sample(grad, reduction, targets_of(x, target, nil, ignore_index, 0)) * (label_smoothing - 1)
  return classes_last(widened(classes_last(x)):log_softmax(-1) * (weight and factor * weight or factor), true)
end

--- Merges vmap's examples into the dimension of the samples, or makes them that dimension if the scores are 1-d.
---@param level moth.BatchingLevel
---@param t moth.Tensor
---@param x moth.Tensor the scores
---@return moth.Tensor
local function as_samples(level, t, x) return x:ndim() == 1 and batch.of(level, t) or batch.merged(level, t) end

--- The dtype in which to sum a tensor.
local function wide(t) return t:element_size() == 2 and "float32" or t:dtype() end

--- The divisor of one example's mean loss.
---@return moth.Tensor|number
local function total_weight(x, target, weight, ignore_index)
  if target:is_floating_point() then return x:numel() / x:size(math.min(x:ndim(), 2)) end
  target = narrowed(target, "int64")
  local counted = target:ne(ignore_index)
  if not weight then return counted:sum() end
  return moth.where(counted, weight:index({ moth.where(counted, target, 1) }), 0):sum({ dtype = wide(weight) })
end

builtins.cross_entropy = {
  vjp = { x = function(grad, _, ...) return moth.cross_entropy_backward(grad, ...) end, target = target_gradient },
  named = function(call, x, of)
    local classes, target = math.min(#x, 2), of(call[2])
    local samples = #target == #x and naming.without(naming.unify(call, x, target), classes)
      or naming.unify(call, naming.without(x, classes), target)
    return reduced_names(call, samples)
  end,
  lacks = "flops",
}

function builtins.cross_entropy.composite(x, target, reduction, weight, ignore_index, label_smoothing)
  infer("cross_entropy", x, target, reduction, weight, ignore_index, label_smoothing)
  local targets, scores = targets_of(x, target, weight, ignore_index, label_smoothing), widened(classes_last(x))
  local logs = (targets.counted and moth.where(targets.counted, scores, 0) or scores):log_softmax(-1)
  local is_taken = targets.shares:ne(0):logical_or(scores:ne(-math.huge))
  if targets.taken then is_taken = is_taken:logical_and(targets.taken) end
  local losses = (moth.where(is_taken, logs, 0) * -targets.shares):sum(-1)
  return narrowed(reduction == "mean" and losses:sum() / targets.total or reduced(losses, reduction), x:dtype())
end

--- The kernel gives the loss of every sample, and each example reduces its own.
function builtins.cross_entropy.vmap(level, call)
  batch.infer(level, call)
  local x, target, reduction, weight, ignore_index = unpack(call, 1, 5)
  if level:is(weight) then return nil end
  call[3] = "none"
  local each = batch.infer(level, call)
  call[1], call[2] = as_samples(level, x, x), as_samples(level, target, x)
  local losses = level:wrap(batch.shaped(level, call:forward(), each))
  if reduction == "none" then return losses.inner end
  local total = losses:sum({ dtype = wide(losses) })
  if reduction == "mean" then total = total / total_weight(x, target, weight, ignore_index) end
  return total.inner:to(losses:dtype())
end

--- The classes are dimension 2, so the packed values can run as a batch of one sample.
function builtins.cross_entropy.nested(call, x)
  local scores, target = call[1], call[2]
  local missing = scores:ndim() - target:ndim()
  if x ~= scores or not packed.is(target) or x._ragged == 2 or target._ragged ~= x._ragged - missing then
    local wanted = "needs nested scores with the classes in dimension 2, as transpose(2, 3) gives, and a nested target"
    call:error("%s; got %s and %s", wanted, packed.show_shape(scores), packed.show_shape(target))
  end
  if packed.is(call:arg("weight")) then packed.refuse(call, "'weight' cannot be nested") end
  packed.check_lengths(call, x, target)
  local losses = moth.map(call, function(t) return packed.is(t) and t.inner:unsqueeze(1) or t end):forward()
  return losses:ndim() == 0 and losses or packed.make(losses:select(1, 1), x._rows, x._ragged - 1)
end

builtins.cross_entropy_backward = { lacks = "named nested flops" }

function builtins.cross_entropy_backward.composite(grad, x, target, reduction, weight, ignore_index, label_smoothing)
  infer("cross_entropy_backward", grad, x, target, reduction, weight, ignore_index, label_smoothing)
  local targets = targets_of(x, target, weight, ignore_index, label_smoothing)
  local slopes = widened(classes_last(x)):softmax(-1) * targets.shares:sum(-1, true) - targets.shares
  slopes = slopes * per_sample(grad, reduction, targets)
  if targets.counted then slopes = moth.where(targets.counted, slopes, 0) end
  return narrowed(classes_last(slopes, true):contiguous(), x:dtype())
end

--- A 16-bit float may not hold a sample's share of the gradient, so those take the composite's wider steps.
function builtins.cross_entropy_backward.vmap(level, call)
  local out = batch.infer(level, call)
  local grad, x, target, reduction, weight, ignore_index = unpack(call, 1, 6)
  if level:is(weight) or x:element_size() == 2 then return nil end
  if reduction == "mean" then grad = grad / total_weight(x, target, weight, ignore_index) end
  local samples = x:shape()
  table.remove(samples, math.min(#samples, 2))
  call[1], call[4] = as_samples(level, grad:expand(samples), x), "none"
  call[2], call[3] = as_samples(level, x, x), as_samples(level, target, x)
  return batch.shaped(level, call:forward(), out)
end

builtins.nll_loss = {
  schema = '(Tensor x, Tensor target, Tensor? weight=None, *, int ignore_index=-100, str reduction="mean") -> Tensor',
  tags = "autocast_float32",
  named = builtins.cross_entropy.named,
  nested = builtins.cross_entropy.nested,
  lacks = "flops",
}

function builtins.nll_loss.composite(x, target, weight, ignore_index, reduction)
  if target:is_floating_point() then raise("the target must hold classes, as integers, got %s", target:dtype()) end
  infer("cross_entropy", x, target, reduction, weight, ignore_index, 0)
  local dim, labels = math.min(x:ndim(), 2), narrowed(target, "int64")
  local counted = labels:ne(ignore_index)
  local classes = moth.where(counted, labels, 1)
  classes:ge(1):assert_all("classes start at 1, got a smaller one; labels that count from 0 need + 1")
  local losses = -widened(x:gather(dim, classes:unsqueeze(dim)):squeeze(dim))
  losses = moth.where(counted, weight and losses * widened(weight:index({ classes })) or losses, 0)
  if reduction ~= "mean" then return narrowed(reduced(losses, reduction), x:dtype()) end
  return narrowed(losses:sum() / total_weight(x, target, weight, ignore_index), x:dtype())
end

-- The losses of each element

--- For named tensors: the loss is pointwise until it is reduced.
---@type moth.NameRule
local function elementwise_names(call, x, of) return reduced_names(call, naming.broadcast(call, x, of)) end

--- The entry of a loss that is computed for each element, and then reduced.
---@param arguments string those after the input and the target
---@param composite function
---@return moth.Builtin
local function elementwise(arguments, composite)
  return {
    schema = ("(Tensor x, Tensor target, %s) -> Tensor"):format(arguments),
    tags = "autocast_float32",
    composite = fusion.where_large(composite),
    named = elementwise_names,
    nested = kits.elementwise,
    lacks = "flops",
  }
end

local REDUCTION = '*, str reduction="mean"'

--- The composite of a loss that is a function of the input less the target.
---@param penalty fun(difference: moth.Tensor, parameter: number): moth.Tensor
---@return function
local function of_difference(penalty)
  return function(x, target, reduction, parameter)
    local difference = x:sub(target)
    check_float(difference)
    return narrowed(reduced(penalty(widened(difference), parameter), reduction), difference:dtype())
  end
end

local function squared(difference) return difference:square() end

local function absolute(difference) return difference:abs() end

local function huber(difference, delta)
  errors.check(delta > 0, "huber_loss", "delta", "above 0", delta)
  local slope = difference:clamp(-delta, delta)
  return slope * difference:sub(slope, { alpha = 0.5 })
end

local function smooth_l1(difference, beta)
  errors.check(beta >= 0, "smooth_l1_loss", "beta", "at least 0", beta)
  return beta == 0 and difference:abs() or huber(difference, beta) / beta
end

-- Autograd decomposes it, and so saves only the difference.
builtins.mse_loss = { named = elementwise_names, nested = kits.elementwise, lacks = "flops" }
builtins.mse_loss.composite = of_difference(squared)

builtins.l1_loss = elementwise(REDUCTION, of_difference(absolute))
builtins.huber_loss = elementwise(REDUCTION .. ", float delta=1", of_difference(huber))
builtins.smooth_l1_loss = elementwise(REDUCTION .. ", float beta=1", of_difference(smooth_l1))

builtins.kl_div = elementwise(REDUCTION .. ", bool log_target=False", function(x, target, reduction, log_target)
  check_float(x)
  check_float(target)
  local _, dtype = infer("mul", x, target)
  local logs, wanted = widened(x), widened(target)
  local losses = log_target and wanted:exp() * (wanted - logs) or wanted:xlogy(wanted) - wanted * logs
  if reduction ~= "batchmean" then return narrowed(reduced(losses, reduction), dtype) end
  return narrowed(losses:sum() / (x:ndim() > 0 and x:size(1) or 1), dtype)
end)

--- The packed values have lost the number of rows, which "batchmean" divides by.
function builtins.kl_div.nested(call, x)
  if call[3] ~= "batchmean" then return kits.elementwise(call, x) end
  call[3] = "sum"
  return kits.elementwise(call, x) / x:size(1)
end

---@param what string what `x` holds
local function check_binary(what, x, target)
  check_float(x)
  check_float(target)
  if not size_math.same_shape(x:shape(), target:shape()) then
    raise("%s of %s need a target of the same shape, got %s", what, shape_of(x), shape_of(target))
  end
end

--- PyTorch's bounds, which keep the loss and its gradient finite at 0 and 1: on a logarithm, and on p * (1 - p).
local LEAST_LOG, LEAST_VARIANCE = -100, 1e-12

--- Where the bound on the gradient applies, the logarithms are constants, and a term of value 0 has that gradient.
local function binary_cross_entropy(x, target, weight, reduction)
  check_binary("probabilities", x, target)
  local p, chances = widened(x), widened(target)
  local fixed = p:detach()
  local variance = fixed * (1 - fixed)
  variance:ge(0):assert_all("each probability must be from 0 to 1; for logits, use binary_cross_entropy_with_logits")
  chances:ge(0):logical_and(chances:le(1)):assert_all("each target must be from 0 to 1")
  local is_bounded = variance:lt(LEAST_VARIANCE)
  local free = moth.where(is_bounded, fixed, p)
  local bounded = moth.where(is_bounded, p - fixed, 0) * (fixed - chances:detach()) / LEAST_VARIANCE
  local losses = bounded - chances * free:log():clamp(LEAST_LOG) - (1 - chances) * (-free):log1p():clamp(LEAST_LOG)
  return narrowed(reduced(weight and losses * weight:expand(x:shape()) or losses, reduction), x:dtype())
end

builtins.binary_cross_entropy = elementwise("Tensor? weight=None, " .. REDUCTION, binary_cross_entropy)

local function binary_cross_entropy_with_logits(x, target, weight, reduction, pos_weight)
  check_binary("logits", x, target)
  local logits, chances = widened(x), widened(target)
  local positive = pos_weight and chances * pos_weight:expand(x:shape()) or chances
  local losses = positive * (-logits):softplus(1, LINEAR_FROM) + (1 - chances) * logits:softplus(1, LINEAR_FROM)
  return narrowed(reduced(weight and losses * weight:expand(x:shape()) or losses, reduction), x:dtype())
end

builtins.binary_cross_entropy_with_logits =
  elementwise("Tensor? weight=None, " .. REDUCTION .. ", Tensor? pos_weight=None", binary_cross_entropy_with_logits)

common.compile(reduced, squared, builtins.mse_loss.composite)

return builtins
