--- Batches the fused ops of networks, by merging the examples into a dimension that the kernel has already. A rule
--- declines where the op's composite does as well.
local batch = require("moth.wrappers.batched.batch")
local moth = require("moth")

jit.off(true, true)

--- The batch of a tensor, with the examples merged into its first dimension.
---@param level moth.BatchingLevel
---@param t moth.Tensor
---@return moth.Tensor
local function merged(level, t) return batch.of(level, t):flatten(1, 2) end

--- The same for a shape.
---@param level moth.BatchingLevel
---@param shape integer[]
---@return integer[]
local function merged_shape(level, shape) return { level.size * shape[1], unpack(shape, 2) } end

--- Whether any of a call's arguments from `first` on is batched.
---@param level moth.BatchingLevel
---@param call moth.Call
---@param first integer
---@return boolean
local function varies_from(level, call, first)
  for i = first, call.n do
    if level:is(call[i]) then return true end
  end
  return false
end

-- Convolution and pooling

--- Each plane is pooled on its own, so the examples can join the images or the channels.
---@type moth.BatchingRule
local function pooled(level, call)
  local out = batch.infer(level, call)
  for i, arg in ipairs(call.op.args) do
    if arg.type == "Tensor" then call[i] = merged(level, call[i]) end
    if arg.name == "input_shape" then call[i] = merged_shape(level, call[i]) end
  end
  return batch.shaped(level, call:forward(), out)
end

--- With one weight for all, the examples are further images.
---@param level moth.BatchingLevel
---@param images moth.Tensor
---@return moth.Tensor
local function as_images(level, images) return images:ndim() == 3 and images.inner or merged(level, images) end

--- With a weight for each, they are further groups of channels.
---@param level moth.BatchingLevel
---@param images moth.Tensor
---@return moth.Tensor
local function as_groups(level, images)
  if images:ndim() == 3 then return merged(level, images) end
  return batch.of(level, images):transpose(1, 2):flatten(2, 3)
end

--- Undoes that.
---@param level moth.BatchingLevel
---@param images moth.Tensor
---@param out moth.Description
---@return moth.Tensor
local function from_groups(level, images, out)
  if images:ndim() == 3 then return batch.shaped(level, images, out) end
  return images:view({ out.shape[1], level.size, unpack(out.shape, 2) }):transpose(1, 2):contiguous()
end

local GROUPS = 7

---@type moth.BatchingRule
local function conv2d(level, call)
  local out = batch.infer(level, call)
  if not varies_from(level, call, 2) then
    call[1] = as_images(level, call[1])
    return batch.shaped(level, call:forward(), out)
  end
  if level.size == 0 then return nil end
  call[1], call[2], call[3] = as_groups(level, call[1]), merged(level, call[2]), call[3] and merged(level, call[3])
  call[GROUPS] = call[GROUPS] * level.size
  return from_groups(level, call:forward(), out)
end

---@type moth.BatchingRule
local function conv2d_backward_input(level, call)
  local out = batch.infer(level, call)
  local shape = { unpack(call[3]) }
  if not level:is(call[2]) then
    call[1], call[3] = as_images(level, call[1]), (#shape == 3 and batch.shape or merged_shape)(level, shape)
    return batch.shaped(level, call:forward(), out)
  end
  if level.size == 0 then return nil end
  shape[#shape - 2] = shape[#shape - 2] * level.size
  call[1], call[2], call[3] = as_groups(level, call[1]), merged(level, call[2]), shape
  call[GROUPS] = call[GROUPS] * level.size
  return from_groups(level, call:forward(), out)
end

---@type moth.BatchingRule
local function conv2d_backward_weight(level, call)
  local out = batch.infer(level, call)
  if level.size == 0 then return nil end
  call[1], call[2], call[GROUPS] = as_groups(level, call[1]), as_groups(level, call[2]), call[GROUPS] * level.size
  return batch.shaped(level, call:forward(), out)
end

-- Norms

---@type moth.BatchingRule
local function layer_norm(level, call)
  batch.infer(level, call)
  if varies_from(level, call, 2) then return nil end
  call[1] = call[1].inner
  return call:forward()
end

--- The kernel would sum the gradients of the weight and the bias over the examples.
---@type moth.BatchingRule
local function layer_norm_backward(level, call)
  batch.infer(level, call)
  local grad, x, shape, weight, eps = unpack(call, 1, 5)
  if level:is(weight) or x:element_size() == 2 then return nil end
  local rows = {}
  for dim = 2, x:ndim() - #shape + 1 do
    rows[dim - 1] = dim
  end
  grad, x = batch.of(level, grad), batch.of(level, x)
  local function total(t) return rows[1] and t:sum(rows) or t:clone() end
  local of_x = moth.layer_norm_backward(grad, x, shape, weight, eps)
  return { of_x, total(grad * x:layer_norm(shape, nil, nil, eps)), total(grad) }
end

--- Unless it is training, each sample is on its own.
---@type moth.BatchingRule
local function batch_norm(level, call)
  local out = batch.infer(level, call)
  if call:arg("training") or varies_from(level, call, 2) then return nil end
  call[1] = merged(level, call[1])
  return batch.shaped(level, call:forward(), out)
end

-- Attention

--- The mask, which broadcasts, comes after the other tensors.
---@type moth.BatchingRule
local function attention(level, call)
  batch.infer(level, call)
  local ndim = call[1]:ndim()
  for i, arg in ipairs(call.op.args) do
    call[i] = arg.type == "Tensor" and batch.of(level, call[i]) or batch.aligned(level, call[i], ndim)
  end
  return call:forward()
end

-- Cross entropy. The kernel gives the loss of every sample, and each example reduces its own.

--- A batch as samples: the examples join the first dimension, unless that holds the classes.
---@param level moth.BatchingLevel
---@param t moth.Tensor
---@param x moth.Tensor the scores
---@return moth.Tensor
local function as_samples(level, t, x) return x:ndim() == 1 and batch.of(level, t) or merged(level, t) end

--- The dtype in which to sum a tensor.
---@param t moth.Tensor
---@return string
local function wide(t) return t:element_size() == 2 and "float32" or t:dtype() end

--- What the mean of one example divides by.
---@return moth.Tensor|number
local function total_weight(x, target, weight, ignore_index)
  if target:is_floating_point() then return x:numel() / x:size(math.min(x:ndim(), 2)) end
  target = target:dtype() == "int64" and target or target:to("int64")
  local counted = target:ne(ignore_index)
  if not weight then return counted:sum() end
  return moth.where(counted, weight:index({ moth.where(counted, target, 1) }), 0):sum({ dtype = wide(weight) })
end

---@type moth.BatchingRule
local function cross_entropy(level, call)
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

--- A 16-bit float may not hold a sample's share of the gradient, so those take the composite's wider steps.
---@type moth.BatchingRule
local function cross_entropy_backward(level, call)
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

return function(rules)
  for name in ("max_pool2d avg_pool2d adaptive_avg_pool2d"):gmatch("%S+") do
    rules[name], rules[name .. "_backward"] = pooled, pooled
  end
  rules.conv2d, rules.conv2d_backward_input = conv2d, conv2d_backward_input
  rules.conv2d_backward_weight = conv2d_backward_weight
  rules.layer_norm, rules.layer_norm_backward, rules.batch_norm = layer_norm, layer_norm_backward, batch_norm
  rules.attention, rules.attention_backward = attention, attention
  rules.cross_entropy, rules.cross_entropy_backward = cross_entropy, cross_entropy_backward
end
