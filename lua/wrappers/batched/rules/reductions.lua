--- Batches the ops that reduce dimensions, or run along one. To them a 0-d example is 1-d.
local batch = require("moth.wrappers.batched.batch")

jit.off(true, true)

--- Without dimensions, or with an empty list, all are reduced.
---@type moth.BatchingRule
local function over_dims(level, call, out)
  local ndim, given, dims = call[1]:ndim(), call[2] or {}, {}
  for i = 1, given[1] and #given or math.max(ndim, 1) do
    dims[i] = batch.dim(given[i] or i)
  end
  call[1], call[2] = ndim > 0 and call[1].inner or call[1].inner:unsqueeze(2), dims
  return ndim > 0 and call:forward() or batch.shaped(level, call:forward(), out)
end

---@type moth.BatchingRule
local function along_dim(level, call, out)
  local is_scalar = call[1]:ndim() == 0
  for i, arg in ipairs(call.op.args) do
    if arg.type == "Tensor" then
      call[i] = batch.widened(batch.of(level, call[i]), 1)
    elseif arg.name == "dim" then
      call[i] = batch.dim(call[i])
    end
  end
  return is_scalar and batch.shaped(level, call:forward(), out) or call:forward()
end

--- Without a dimension, the position is that in the flattened example.
---@type moth.BatchingRule
local function extreme(level, call, out)
  if call[2] then return along_dim(level, call, out) end
  call[1], call[2] = call[1].inner:reshape({ level.size, call[1]:numel() }), 2
  return batch.shaped(level, call:forward(), out)
end

---@type moth.BatchingRule
local function assert_all(level, call)
  local holds = call[1].inner:reshape({ level.size, call[1]:numel() }):all(2)
  holds:assert_all(call[2])
  return holds
end

return function(rules)
  for name in ("sum prod mean amax amin any all"):gmatch("%S+") do
    rules[name] = over_dims
  end
  for name in ("cumsum sort topk softmax log_softmax softmax_backward log_softmax_backward"):gmatch("%S+") do
    rules[name] = along_dim
  end
  rules.max, rules.min, rules.assert_all = extreme, extreme, assert_all
end
