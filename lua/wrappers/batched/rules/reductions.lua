--- Batches the ops that reduce dimensions, or run along one. To them a 0-d example is 1-d.
local batch = require("moth.wrappers.batched.batch")

--- The dimensions of a batch that are its examples'. It recurs, as a loop or `unpack` would end a trace.
---@param ndim integer of an example
---@return integer[]
local function every_dim(ndim)
  if ndim <= 1 then return { 2 } end
  local dims = every_dim(ndim - 1)
  dims[ndim] = ndim + 1
  return dims
end

--- Without dimensions, or with an empty list, all are reduced.
---@type moth.BatchingRule
local function over_dims(level, call)
  local x, dims = call[1], call[2]
  local is_total = not (dims and dims[1])
  local is_usual = x:ndim() > 0 and x:numel() > 0 and (is_total or not dims[2] and batch.is_dim(x, dims[1]))
  local out = not is_usual and call:infer()
  call[1] = batch.widened(x.inner, 1)
  call[2] = is_total and every_dim(x:ndim()) or is_usual and { batch.dim(dims[1]) } or batch.dims(dims)
  if x:ndim() > 0 then return (call:forward()) end
  return batch.shaped(level, call:forward(), out)
end

---@type moth.BatchingRule
local function along_dim(level, call)
  local out = batch.infer(level, call)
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
local function extreme(level, call)
  if call[2] then return along_dim(level, call) end
  local out = call:infer()
  call[1], call[2] = call[1].inner:reshape({ level.size, call[1]:numel() }), 2
  return batch.shaped(level, call:forward(), out)
end

---@type moth.BatchingRule
local function assert_all(level, call)
  local holds = call[1].inner:reshape({ level.size, call[1]:numel() }):all(2)
  holds:assert_all(call[2])
  return holds
end

jit.off(along_dim)

return function(rules)
  for name in ("sum prod mean amax amin any all"):gmatch("%S+") do
    rules[name] = over_dims
  end
  for name in ("cumsum sort topk softmax log_softmax softmax_backward log_softmax_backward"):gmatch("%S+") do
    rules[name] = along_dim
  end
  rules.max, rules.min, rules.assert_all = extreme, extreme, assert_all
end
