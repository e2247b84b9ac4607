--- Batches the ops that read or write at the positions in index tensors. Any of their tensors may be batched.
local batch = require("moth.wrappers.batched.batch")
local moth = require("moth")

jit.off(true, true)

--- The batch of a tensor, in which a 0-d example is 1-d.
---@param level moth.BatchingLevel
---@param t moth.Tensor
---@return moth.Tensor
local function rows_of(level, t) return batch.widened(batch.of(level, t), 1) end

--- A 0-d tensor on the CPU may go with another device's, but a batch of them may not.
---@param t moth.Tensor
---@param device string
---@return moth.Tensor
local function on(t, device) return t:device() == device and t or t:to(device) end

--- For gather, scatter and scatter_add.
---@type moth.BatchingRule
local function elementwise(level, call)
  local out = batch.infer(level, call)
  call[1], call[2], call[3] = rows_of(level, call[1]), batch.dim(call[2]), on(rows_of(level, call[3]), out.device)
  if moth.is_tensor(call[4]) then call[4] = on(rows_of(level, call[4]), out.device) end
  return batch.shaped(level, call:forward(), out)
end

--- A batch of lists of positions along `dim`, spread over the other dimensions of a batch of this shape.
---@param index moth.Tensor of the level
---@param dim integer
---@param shape integer[]
---@param device string
---@return moth.Tensor
local function spread(index, dim, shape, device)
  local lined = { shape[1] }
  shape[dim] = index:numel()
  for each = 2, #shape do
    lined[each] = each == dim and shape[dim] or 1
  end
  return on(index.inner, device):view(lined):expand(shape)
end

---@type moth.BatchingRule
local function index_select(level, call)
  local out = batch.infer(level, call)
  local x, dim, index = call[1], batch.resolved(call[1], call[2]), call[3]
  if not level:is(index) then return batch.shaped(level, rows_of(level, x):index_select(dim + 1, index), out) end
  if level:is(x) or x:ndim() == 0 then
    x = rows_of(level, x)
    return batch.shaped(level, x:gather(dim + 1, spread(index, dim + 1, x:shape(), out.device)), out)
  end
  local shape = { unpack(out.shape) }
  table.insert(shape, dim, level.size)
  local selected = x:index_select(dim, on(index.inner, out.device):flatten()):view(shape)
  return batch.moved(selected, dim, 1):contiguous()
end

---@type moth.BatchingRule
local function index_add(level, call)
  local out = batch.infer(level, call)
  local x, dim, index = rows_of(level, call[1]), batch.resolved(call[1], call[2]) + 1, call[3]
  local source, name = rows_of(level, call[4]), call.op.name
  if level:is(index) then
    index, name = spread(index, dim, x:shape(), out.device), (name:gsub("index", "scatter"))
  end
  return batch.shaped(level, x[name](x, dim, index, source), out)
end

--- Replaces each mask among the indices by the positions where it is true, and describes the call's result.
---@param level moth.BatchingLevel
---@param call moth.Call
---@return moth.Description
local function without_masks(level, call)
  local indices, shape = {}, call[1]:shape()
  for _, index in ipairs(call[2]) do
    local is_mask = index and index:dtype() == "bool"
    if is_mask and level:is(index) then
      call:error("inside vmap, a mask would select more for one example than another; use where or masked_fill")
    end
    local covered = is_mask and table.concat({ unpack(shape, #indices + 1, #indices + index:ndim()) }, "x")
    if is_mask and (index:ndim() == 0 or covered ~= table.concat(index:shape(), "x")) then
      local sizes = table.concat(index:shape(), ", ")
      call:error("a mask of {%s} does not match {%s} from dimension %d", sizes, table.concat(shape, ", "), #indices + 1)
    end
    for _, each in ipairs(is_mask and index:nonzero():unbind(2) or { index }) do
      indices[#indices + 1] = each
    end
  end
  call[2] = indices
  return batch.infer(level, call)
end

--- The indices for batches. Also gives how many dimensions an example's share, and where those lie in its result:
--- in place of the indexed ones if they are adjacent, and else first.
---@param level moth.BatchingLevel
---@param indices (moth.Tensor|false)[]
---@param device string
---@return (moth.Tensor|false)[] indices
---@return integer ndim
---@return integer position
local function batched_indices(level, indices, device)
  local aligned, ndim, position, runs = {}, 0, 1, 0
  for dim, index in ipairs(indices) do
    ndim = math.max(ndim, index and index:ndim() or 0)
    if index and not indices[dim - 1] then
      position, runs = runs == 0 and dim or 1, runs + 1
    end
  end
  for dim, index in ipairs(indices) do
    aligned[dim] = index and level:is(index) and on(batch.widened(index.inner, ndim), device) or index
  end
  return aligned, ndim, position
end

--- An index that pairs each example with itself. With it first, a result has the examples first, and then the
--- dimensions that the indices share.
---@param level moth.BatchingLevel
---@param ndim integer
---@param device string
---@return moth.Tensor
local function examples(level, ndim, device)
  local positions = moth.range(1, level.size, { device = device })
  return batch.widened(positions, ndim)
end

---@type moth.BatchingRule
local function index(level, call)
  local out = without_masks(level, call)
  local x, indices, ndim, position = call[1], batched_indices(level, call[2], out.device)
  if level:is(x) then
    table.insert(indices, 1, examples(level, ndim, out.device))
    return batch.moved(x.inner:index(indices), 2, position + 1, ndim):contiguous()
  end
  return batch.moved(x:index(indices), position, 1):contiguous()
end

--- One value, put where one batched mask says.
---@param level moth.BatchingLevel
---@param call moth.Call
---@return moth.Tensor?
local function put_by_mask(level, call)
  local x, mask, value, shape = call[1], call[2][1], call[3], call[1]:shape()
  if #call[2] > 1 or not level:is(mask) or mask:dtype() ~= "bool" then return nil end
  if moth.is_tensor(value) and value:ndim() > 0 or call:arg("accumulate") then return nil end
  local covered = table.concat({ unpack(shape, 1, mask:ndim()) }, "x")
  if mask:ndim() == 0 or covered ~= table.concat(mask:shape(), "x") then return nil end
  call.op:infer(x, {}, value)
  for dim = mask:ndim() + 1, #shape do
    shape[dim] = 1
  end
  return moth[call.op.tags.inplace and "masked_fill_" or "masked_fill"](x, mask:view(shape), value).inner
end

---@type moth.BatchingRule
local function index_put(level, call)
  batch.check_writes(level, call)
  local filled = put_by_mask(level, call)
  if filled then return filled end
  local out = without_masks(level, call)
  local values, indices, ndim, position = call[3], batched_indices(level, call[2], out.device)
  if moth.is_tensor(values) then
    local selected = moth.op("index"):infer(call[1], call[2])
    values = batch.widened(on(batch.of(level, values), out.device), #selected.shape)
    call[3] = batch.moved(values, position + 1, 2, ndim)
  end
  table.insert(indices, 1, examples(level, ndim, out.device))
  call[1], call[2] = batch.of(level, call[1]), indices
  return call:forward()
end

--- The rule of an in-place form. It would write a 0-d example through a view, which has no gradient.
---@param rule moth.BatchingRule
---@return moth.BatchingRule
local function in_place(rule)
  return function(level, call)
    batch.check_writes(level, call)
    if call[1]:ndim() > 0 then return rule(level, call) end
    return call[1]:copy_(moth[call.op.name:sub(1, -2)](unpack(call, 1, call.n))).inner
  end
end

return function(rules)
  rules.gather, rules.scatter, rules.scatter_add = elementwise, elementwise, elementwise
  rules.scatter_, rules.scatter_add_ = in_place(elementwise), in_place(elementwise)
  rules.index_select, rules.index_add, rules.index_add_ = index_select, index_add, in_place(index_add)
  rules.index, rules.index_put, rules.index_put_ = index, index_put, index_put
end
