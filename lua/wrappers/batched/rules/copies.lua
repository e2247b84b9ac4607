--- Batches the ops that make, copy and read tensors.
local batch = require("moth.wrappers.batched.batch")
local moth = require("moth")

jit.off(true, true)

---@param position integer of the shape
---@return moth.BatchingRule
local function drawn(position)
  return function(level, call)
    call:infer()
    call[position] = batch.shape(level, call[position])
    return call:forward()
  end
end

--- The order of random keys. Ties, which would bias it, are negligible in float64.
---@type moth.BatchingRule
local function randperm(level, call)
  local out = call:infer()
  local options = { dtype = "float64", device = out.device, generator = call:arg("generator") }
  return moth.rand(batch.shape(level, out.shape), options):argsort(2):to(out.dtype)
end

--- A batch may have gaps between examples that have none in them.
---@type moth.BatchingRule
local function contiguous(_, call)
  local x = call[1].inner
  return call[1]:is_contiguous() and x:view(x:shape()) or x:contiguous()
end

--- An empty 1-d tensor joins with anything, and counts for the dtype.
---@type moth.BatchingRule
local function cat(level, call)
  local out = call:infer()
  local parts, dim = {}, call[2] > 0 and call[2] or call[2] + #out.shape + 1
  local nothing = batch.shape(level, out.shape)
  nothing[dim + 1] = 0
  for i, t in ipairs(call[1]) do
    parts[i] = t:ndim() == #out.shape and batch.of(level, t) or batch.of(level, t):view(nothing)
  end
  return moth.cat(parts, dim + 1)
end

---@type moth.BatchingRule
local function unreadable(_, call)
  call:error("inside vmap, the elements differ by example; return the tensor, or choose with where")
end

---@type moth.BatchingRule
local function ragged(_, call)
  call:error("inside vmap, the size of the result would differ by example; use where or masked_fill")
end

---@type moth.BatchingRule
local function sparse(_, call) call:error("inside vmap, sparse tensors cannot be batched; make one outside it") end

return function(rules)
  for name in ("sparse_coo to_sparse coalesce is_coalesced indices values"):gmatch("%S+") do
    rules[name] = sparse
  end
  for name in ("clone to to_dense detach empty_like zeros_like ones_like full_like one_hot adam_step_"):gmatch("%S+") do
    rules[name] = batch.stacked
  end
  rules.rand, rules.randn, rules.randint, rules.randperm = drawn(1), drawn(1), drawn(3), randperm
  rules.contiguous, rules.cat = contiguous, cat
  rules.item, rules.totable, rules.nonzero = unreadable, unreadable, ragged
end
