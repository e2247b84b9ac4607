--- Helpers for batching rules. A "batch" is a tensor from outside the level, with the examples along its first
--- dimension.
local moth = require("moth")

local batch = {}

--- The shape of a batch whose examples have `shape`. The list is unrolled, as `unpack` would end a trace.
---@param level moth.BatchingLevel
---@param shape integer[]
---@return integer[]
function batch.shape(level, shape)
  return { level.size, shape[1], shape[2], shape[3], shape[4], shape[5], shape[6], shape[7], shape[8] }
end

---@param t moth.Tensor which has the method `with_inner`
---@return moth.Tensor
function batch.inner_of(t)
  if not t.inner then moth.raise("vmap: a tensor that has with_inner needs an inner one; use wrap") end
  return t.inner
end

--- The batch of any tensor. One that is not of the level is repeated, without a copy.
---@param level moth.BatchingLevel
---@param t moth.Tensor
---@return moth.Tensor
function batch.of(level, t) return level:is(t) and t.inner or t:expand(batch.shape(level, t:shape())) end

--- Recurses, as a loop would end a trace. It counts, as a mode may give `unsqueeze` a result of any rank.
---@param x moth.Tensor
---@param count integer
---@return moth.Tensor
local function unsqueezed(x, count)
  if count < 1 then return x end
  return (unsqueezed(x:unsqueeze(2), count - 1))
end

--- Gives the examples of a batch `ndim` dimensions, by adding some of size 1 before their own.
---@param x moth.Tensor
---@param ndim integer
---@return moth.Tensor
function batch.widened(x, ndim) return (unsqueezed(x, ndim + 1 - x:ndim())) end

--- An argument that is to broadcast against a batch whose examples have `ndim` dimensions.
---@param level moth.BatchingLevel
---@param value any
---@param ndim integer
---@return any
function batch.aligned(level, value, ndim) return level:is(value) and batch.widened(value.inner, ndim) or value end

--- A batch of results, or a list of them, in the shapes that `out` describes.
---@param level moth.BatchingLevel
---@param result any
---@param out any
---@return any
function batch.shaped(level, result, out)
  if not out[1] then return result:view(batch.shape(level, out.shape)) end
  for i, each in ipairs(out) do
    result[i] = batch.shaped(level, result[i], each)
  end
  return result
end

--- The batch of a tensor, with the examples merged into its first dimension.
---@param level moth.BatchingLevel
---@param t moth.Tensor
---@return moth.Tensor
function batch.merged(level, t) return batch.of(level, t):flatten(1, 2) end

--- The shape that `merged` gives.
---@param level moth.BatchingLevel
---@param shape integer[]
---@return integer[]
function batch.merged_shape(level, shape) return { level.size * shape[1], unpack(shape, 2) } end

--- Whether any of a call's arguments from `first` on is batched.
---@param level moth.BatchingLevel
---@param call moth.Call
---@param first integer
---@return boolean
function batch.varies_from(level, call, first)
  for i = first, call.n do
    if level:is(call[i]) then return true end
  end
  return false
end

--- Whether `t` has the dimension `dim`.
---@param t moth.Tensor
---@param dim integer|string
---@return boolean
function batch.is_dim(t, dim) return type(dim) == "number" and dim ~= 0 and math.abs(dim) <= t:ndim() end

--- The dimension of a batch that is `dim` of its examples.
---@param dim integer
---@return integer
function batch.dim(dim) return dim > 0 and dim + 1 or dim end

--- Applies `batch.dim` to each dimension in a list.
---@param dims integer[]
---@return integer[]
function batch.dims(dims)
  local own = {}
  for i, dim in ipairs(dims) do
    own[i] = batch.dim(dim)
  end
  return own
end

--- The dimension `dim` of `t`, counted from 1. A 0-d tensor counts as 1-d.
---@param t moth.Tensor
---@param dim integer
---@return integer
function batch.resolved(t, dim) return dim > 0 and dim or dim + math.max(t:ndim(), 1) + 1 end

--- A view in which `count` dimensions, 1 by default, have moved from starting at `from` to starting at `to`.
---@param x moth.Tensor
---@param from integer
---@param to integer
---@param count integer?
---@return moth.Tensor
function batch.moved(x, from, to, count)
  if from == to or count == 0 then return x end
  local order, last = {}, from + (count or 1) - 1
  for dim = 1, x:ndim() do
    if dim < from or dim > last then order[#order + 1] = dim end
  end
  for dim = last, from, -1 do
    table.insert(order, to, dim)
  end
  return x:permute(order)
end

--- Calls `call:infer()`, and retries with mixed float dtypes as float32. A mode outside the level, such as autocast,
--- may yet convert them, and otherwise the op rejects their batches.
---@param level moth.BatchingLevel
---@param call moth.Call
---@return any
function batch.infer(level, call)
  local ok, out = pcall(call.infer, call)
  if ok then return out end
  local function as_float32(t)
    return t:is_floating_point() and level:new({ shape = t:shape(), dtype = "float32", device = t:device() }) or t
  end
  ok, out = pcall(call.infer, moth.map(call, as_float32))
  return ok and out or call:infer()
end

--- Raises if an argument that the op writes is not batched.
---@param level moth.BatchingLevel
---@param call moth.Call
function batch.check_writes(level, call)
  for i, arg in ipairs(call.op.tags.inplace and call.op.args or {}) do
    moth.map(arg.written and call[i], function(t)
      if level:is(t) then return end
      call:error(
        "vmap cannot write a value for each example into '%s', which they all share; use an op that is not in place, "
          .. "or make the tensor from a batched one, as with zeros_like",
        arg.name
      )
    end)
  end
end

--- The rule of an op that treats a further first dimension like its others, once every tensor has it.
---@type moth.BatchingRule
function batch.stacked(level, call)
  call:infer()
  batch.check_writes(level, call)
  return moth.map(call, function(t) return batch.of(level, t) end):forward()
end

jit.off(batch.dims)
jit.off(batch.varies_from)
jit.off(batch.moved)
jit.off(batch.infer, true)
jit.off(batch.check_writes, true)
jit.off(batch.stacked, true)

return batch
