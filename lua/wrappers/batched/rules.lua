--- The batching rules that follow from an op's tags, and the adapter for a rule that a library gave.
local batch = require("moth.wrappers.batched.batch")
local moth = require("moth")
local pointwise = require("moth.wrappers.batched.pointwise")

local rules = {}

--- All dimensions of a batch but the first. Recursive, as a loop or `unpack` would end a trace.
---@param ndim integer of an example
---@return integer[]
local function every_dim(ndim)
  if ndim <= 1 then return { 2 } end
  local dims = every_dim(ndim - 1)
  dims[ndim] = ndim + 1
  return dims
end

--- A reduction over a list of dimensions. Without one, or with an empty one, all are reduced. A 0-d example is 1-d.
---@type moth.BatchingRule
local function over_dims(level, call)
  local x, dims = call[1], call[2]
  local is_total = not (dims and dims[1])
  local is_usual = x:ndim() > 0
    and not rawequal(x:numel(), 0)
    and (is_total or not dims[2] and batch.is_dim(x, dims[1]))
  local out = not is_usual and call:infer()
  call[1] = batch.widened(x.inner, 1)
  call[2] = is_total and every_dim(x:ndim()) or is_usual and { batch.dim(dims[1]) } or batch.dims(dims)
  if x:ndim() > 0 then return (call:forward()) end
  return batch.shaped(level, call:forward(), out)
end

---@type moth.BatchingRule
local function along_dim(level, call)
  local out = batch.infer(level, call)
  local is_scalar, at = call[1]:ndim() == 0, call.op.dim_args[1]
  for _, i in ipairs(call.op.tensor_args) do
    call[i] = moth.map(call[i], function(t) return batch.widened(batch.of(level, t), 1) end)
  end
  call[at] = batch.dim(call[at])
  return is_scalar and batch.shaped(level, call:forward(), out) or call:forward()
end

--- A reduction over one dimension. Without it, a position is that in the flattened example.
---@type moth.BatchingRule
local function over_one_dim(level, call)
  if call[2] then return along_dim(level, call) end
  local out = call:infer()
  call[1], call[2] = call[1].inner:reshape({ level.size, call[1]:numel() }), 2
  return batch.shaped(level, call:forward(), out)
end

--- The rule of an op that has none of its own. A library's pointwise op or reduction may have arguments of any kind,
--- and an overload that is a composite gains nothing, so those get none.
---@param op moth.Op
---@return moth.BatchingRule?
function rules.default(op)
  local tags = op.tags
  if tags.along_dim then return along_dim end
  if not op.is_builtin or op.overload ~= "" and tags.composite then return nil end
  if tags.pointwise then return pointwise.rule end
  return tags.reduction and op.dim_args[1] == 2 and (op.args[2].list and over_dims or over_one_dim) or nil
end

--- Calls a library's rule, as docs/libraries.md describes it.
---@param fn function
---@param level moth.BatchingLevel
---@param call moth.Call
---@return any
function rules.from_library(fn, level, call)
  batch.check_writes(level, call)
  local batched = {}
  for i, arg in ipairs(call.op.args) do
    local is_list = arg.holds_tensors and arg.list and call[i]
    batched[i] = is_list and moth.map(call[i], function(t) return level:is(t) end) or level:is(call[i])
  end
  local results = moth.map({ fn(batched, unpack(level:unwrap(call), 1, call.n)) }, function(t)
    if t:ndim() > 0 and t:size(1) == level.size then return t end
    call:error("its vmap rule must return the batch of %d first, got {%s}", level.size, table.concat(t:shape(), ", "))
  end)
  if #call.op.returns == 1 then return results[1] end
  return results
end

jit.off(along_dim, true)
jit.off(rules.from_library, true)

return rules
