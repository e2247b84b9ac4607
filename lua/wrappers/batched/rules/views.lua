--- Batches the views. The result is a view of the batch just where that of an example would be one.
local batch = require("moth.wrappers.batched.batch")

jit.off(true, true)

---@type moth.BatchingRule
local function viewed(level, call, out) return batch.shaped(level, call[1].inner, out) end

---@type moth.BatchingRule
local function reshape(level, call, out) return call[1].inner:reshape(batch.shape(level, out.shape)) end

---@type moth.BatchingRule
local function expand(level, call, out)
  return batch.widened(call[1].inner, #out.shape):expand(batch.shape(level, out.shape))
end

---@type moth.BatchingRule
local function permute(_, call)
  local order = { 1 }
  for i, dim in ipairs(call[2]) do
    order[i + 1] = batch.dim(dim)
  end
  return call[1].inner:permute(order)
end

--- For the views whose other arguments do not change.
---@type moth.BatchingRule
local function shifted(level, call, out)
  if call[1]:ndim() == 0 then return viewed(level, call, out) end
  for i, arg in ipairs(call.op.args) do
    if arg.type == "dim" then call[i] = batch.dim(call[i]) end
  end
  call[1] = call[1].inner
  return call:forward()
end

return function(rules)
  rules.view, rules.squeeze, rules.unsqueeze = viewed, viewed, viewed
  rules.reshape, rules.expand, rules.permute = reshape, expand, permute
  rules.transpose, rules.select, rules.slice, rules.diagonal = shifted, shifted, shifted, shifted
end
