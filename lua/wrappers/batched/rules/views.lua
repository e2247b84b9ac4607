--- Batches the views. The result is a view of the batch just where that of an example would be one.
local batch = require("moth.wrappers.batched.batch")

--- The product of up to 7 sizes. It is written out, as a loop would keep the handler from being compiled.
---@param s integer[]
---@return integer
local function count(s)
  return (s[1] or 1) * (s[2] or 1) * (s[3] or 1) * (s[4] or 1) * (s[5] or 1) * (s[6] or 1) * (s[7] or 1)
end

--- For view and reshape.
---@type moth.BatchingRule
local function rearranged(level, call)
  local x, shape = call[1], call[2]
  local is_whole = not shape[8] and count(shape) == x:numel()
  call[1], call[2] = x.inner, batch.shape(level, is_whole and shape or call:infer().shape)
  return (call:forward())
end

---@type moth.BatchingRule
local function viewed(level, call) return (batch.shaped(level, call[1].inner, call:infer())) end

---@type moth.BatchingRule
local function unsqueeze(level, call)
  if not batch.is_dim(call[1], call[2]) then return (viewed(level, call)) end
  return (call[1].inner:unsqueeze(batch.dim(call[2])))
end

---@type moth.BatchingRule
local function expand(level, call)
  local shape = call:infer().shape
  return (batch.widened(call[1].inner, #shape):expand(batch.shape(level, shape)))
end

---@type moth.BatchingRule
local function permute(_, call)
  call:infer()
  local order = batch.dims(call[2])
  table.insert(order, 1, 1)
  return (call[1].inner:permute(order))
end

---@type moth.BatchingRule
local function transpose(level, call)
  local x, a, b = call[1], call[2], call[3]
  if not (batch.is_dim(x, a) and batch.is_dim(x, b)) then return (viewed(level, call)) end -- it is 0-d, or wrong
  return (x.inner:transpose(batch.dim(a), batch.dim(b)))
end

--- For select and slice.
---@type moth.BatchingRule
local function cut(_, call)
  local x, dim = call[1], call[2]
  if not (batch.is_dim(x, dim) and math.abs(call[3]) <= x:size(dim)) then call:infer() end
  call[1], call[2] = x.inner, batch.dim(dim)
  return (call:forward())
end

---@type moth.BatchingRule
local function diagonal(_, call)
  call:infer()
  return (call[1].inner:diagonal(call[2], batch.dim(call[3]), batch.dim(call[4])))
end

return function(rules)
  rules.view, rules.reshape, rules.squeeze, rules.unsqueeze = rearranged, rearranged, viewed, unsqueeze
  rules.expand, rules.permute, rules.transpose = expand, permute, transpose
  rules.select, rules.slice, rules.diagonal = cut, cut, diagonal
end
